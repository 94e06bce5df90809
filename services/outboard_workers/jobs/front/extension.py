"""Joins jobs to a worker's front."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import Message

from outboard import wire
from outboard.errors import StoreUnavailableError
from outboard.pytorch.v1 import jobs_pb2
from outboard.wire.methods import Method, methods_in
from outboard_workers.core.front.calls import (
    Caller,
    ConcurrencyLimit,
    Responder,
    concerning,
    named_after,
)
from outboard_workers.core.front.metrics import Reading
from outboard_workers.core.front.server import Front
from outboard_workers.jobs.front.facilities import Facilities
from outboard_workers.jobs.front.rpc import Service
from outboard_workers.jobs.front.scheduler import Scheduler
from outboard_workers.jobs.front.storage import Storage
from outboard_workers.serving.front.extension import Serving

MAX_JOB_CALLS = 128  # Limit: Calls about jobs at once, and as many watchers (WORKER_BUSY)
#: For a worker that stops with no drain, as on Ctrl-C, or whose drain has run out.
_LAST_HAND_OVER_SECONDS = 5.0


class Jobs:
    problem = ""

    def __init__(self, front: Front) -> None:
        self.descriptors = DescriptorPool()
        self.limit = ConcurrencyLimit(MAX_JOB_CALLS)
        # A watcher holds a thread, but is not work that a drain should wait for.
        self._watchers = ConcurrencyLimit(MAX_JOB_CALLS)
        self._storage = Storage(front.extension(Serving).store, front.spec.name)
        facilities = Facilities(front)
        facilities.data_sets.is_unfinished = self._is_unfinished
        self._scheduler = Scheduler(self._storage, facilities)
        front.hand_overs.append(self._scheduler.hand_over)
        service = Service(self._storage, self._scheduler, facilities, front.relay)
        for method in methods_in(jobs_pb2.DESCRIPTOR):
            front.router.add(method, self._responder(service, method))

    def start(self) -> None:
        self._scheduler.start()

    def close(self) -> None:
        give_up_at = time.monotonic() + _LAST_HAND_OVER_SECONDS
        while not self._scheduler.hand_over() and time.monotonic() < give_up_at:
            time.sleep(0.02)
        self._scheduler.close()

    def readings(self) -> Iterator[Reading]:
        return self._scheduler.readings()

    def _is_unfinished(self, name: str) -> bool | None:
        status = self._storage.record(name).poll().status
        return not status.state if status.id else None

    def _responder(self, service: Service, method: Method) -> Responder:
        respond = named_after(method, service)
        limit = self._watchers if method.request is jobs_pb2.WatchJobRequest else self.limit

        def respond_once(request: bytes, caller: Caller) -> bytes:
            parsed = method.request.FromString(request)
            with concerning(job=getattr(parsed, "name", "")), limit, _inviting_retries():
                response: Message = respond(parsed, caller)
            return response.SerializeToString()

        def respond_in_stream(request: bytes, caller: Caller) -> Iterator[bytes]:
            parsed = method.request.FromString(request)
            with concerning(job=getattr(parsed, "name", "")), limit, _inviting_retries():
                yield from respond(parsed, caller)

        return respond_in_stream if method.server_streaming else respond_once


@contextmanager
def _inviting_retries() -> Iterator[None]:
    """Every method is safe to repeat, so clients may wait out a store that is briefly down."""
    try:
        yield
    except StoreUnavailableError as error:
        raise StoreUnavailableError(error.message, wire.TRANSIENT) from None
