"""HubService, and the requests on a lease that name a model on the hub."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from google.protobuf.message import Message

from outboard.v1 import hub_pb2
from outboard.v1.batch_pb2 import RunBatchRequest
from outboard.wire.methods import method_for
from outboard_workers.core.common.pretrained import HUB_FOLDER_PREFIX
from outboard_workers.core.front.calls import Caller, ConcurrencyLimit, Waiters
from outboard_workers.core.front.process import RuntimeProcess
from outboard_workers.core.front.server import Front
from outboard_workers.hub import Hub


class HubService:
    """It adds itself to the front."""

    def __init__(
        self, front: Front, hub: Hub, limit: ConcurrencyLimit, load_request: type[Message]
    ) -> None:
        self._hub = hub
        self._limit = limit
        self._load = method_for(load_request)
        front.router.add(method_for(hub_pb2.FetchModelRequest), self._fetch_model)
        front.relay.rewriters[self._load] = self._rewrite_load
        front.relay.rewriters[method_for(RunBatchRequest)] = self._rewrite_batch

    def _fetch_model(self, message: bytes, caller: Caller) -> Iterator[bytes]:
        name = hub_pb2.FetchModelRequest.FromString(message).name
        with self._limit:
            for progress in self._hub.watch(name, caller.is_active):
                yield hub_pb2.FetchModelResponse(**progress._asdict()).SerializeToString()

    @contextmanager
    def _rewrite_load(
        self, message: bytes, lease: RuntimeProcess, waiters: Waiters
    ) -> Iterator[bytes]:
        """The runtime gets a folder of its own for this call, whose name replaces the model's."""
        request: Any = self._load.request.FromString(message)
        if not request.file.HasField("hub"):
            yield message
            return
        snapshot = self._hub.fetch(
            request.file.hub, lambda: waiters.present() and not lease.failure
        )
        with tempfile.TemporaryDirectory(
            prefix=HUB_FOLDER_PREFIX, dir=lease.scratch, ignore_cleanup_errors=True
        ) as folder:
            snapshot.copy_to(Path(folder))
            request.file.hub = Path(folder).name
            yield request.SerializeToString()

    @contextmanager
    def _rewrite_batch(
        self, message: bytes, lease: RuntimeProcess, waiters: Waiters
    ) -> Iterator[bytes]:
        kind = self._load.request.DESCRIPTOR.full_name
        if kind.encode() not in message:  # Most batches need not be parsed.
            yield message
            return
        request = RunBatchRequest.FromString(message)
        with ExitStack() as folders:
            for step in request.steps:
                if step.type_url.rpartition("/")[2] == kind:
                    loading = self._rewrite_load(step.value, lease, waiters)
                    step.value = folders.enter_context(loading)
            yield request.SerializeToString()
