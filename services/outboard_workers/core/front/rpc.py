"""The methods that the front answers itself, however busy its runtimes are."""

import os
import time
from collections.abc import Callable, Iterator
from datetime import timedelta

import psutil
from google.protobuf.message import Message

from outboard import __version__
from outboard.v1 import lease_pb2, worker_pb2
from outboard.wire.methods import Method
from outboard_workers.core.front.auth import Access
from outboard_workers.core.front.calls import Caller, Responder, named_after
from outboard_workers.core.front.leases import Leases
from outboard_workers.core.front.metrics import Reading
from outboard_workers.core.front.relay import lease_id
from outboard_workers.core.spec import FRONT_REQUESTS


class Control:
    def __init__(
        self, worker: str, leases: Leases, access: Access, is_ready: Callable[[], bool]
    ) -> None:
        self._identify = access.identify
        self._worker = worker
        self._leases = leases
        self._is_ready = is_ready
        self._started_at = time.monotonic()

    def responder(self, method: Method) -> Responder | None:
        if method.request not in FRONT_REQUESTS:
            return None
        operation = named_after(method, self)

        def respond(payload: bytes, caller: Caller) -> bytes:
            lease = lease_id(method, caller.invocation_metadata())
            reply: Message = operation(method.request.FromString(payload), lease, caller)
            return reply.SerializeToString()

        return respond

    def readings(self) -> Iterator[Reading]:
        leases = self._leases
        yield Reading("leases", "Open leases.", len(leases))
        yield Reading("max_leases", "The most leases that may be open.", leases.capacity)
        yield Reading("lease_physical_bytes", "The leases' resident sets.", leases.physical_bytes())
        yield Reading("crashes", "Runtime processes that died.", leases.host.crashes, "counter")
        yield Reading("draining", "1 after SIGTERM.", int(leases.seconds_left is not None))

    def open_lease(
        self, request: lease_pb2.OpenLeaseRequest, _: str, caller: Caller
    ) -> lease_pb2.OpenLeaseResponse:
        owner = self._identify(caller)
        if grant := self._leases.granted(request.idempotency_key, owner):
            return grant
        grant = self._leases.open(request, owner)
        if caller.is_active():
            self._leases.remember(request.idempotency_key, owner, grant)
        else:  # Or it would take a slot for all of its time to live.
            self._leases.close(grant.lease_id, owner)
        return grant

    def heartbeat(self, _: object, lease_id: str, caller: Caller) -> lease_pb2.HeartbeatResponse:
        lease = self._leases.find(lease_id, self._identify(caller))
        lease.renew()
        lease.process.check()
        self._leases.find(lease_id, lease.owner)  # Raises what the check found.
        reply = lease_pb2.HeartbeatResponse()
        if (left := self._leases.seconds_left) is not None:
            reply.draining.FromTimedelta(timedelta(seconds=left))
        return reply

    def close_lease(self, _: object, lease_id: str, caller: Caller) -> lease_pb2.CloseLeaseResponse:
        self._leases.close(lease_id, self._identify(caller))
        return lease_pb2.CloseLeaseResponse()

    def get_status(self, *_: object) -> worker_pb2.GetStatusResponse:
        status = worker_pb2.GetStatusResponse(
            worker=self._worker,
            version=__version__,
            instance=self._leases.instance,
            ready=self._is_ready(),
            leases=len(self._leases),
            max_leases=self._leases.capacity,
            crashes=self._leases.host.crashes,
            front_pid=os.getpid(),
            front_physical_bytes=psutil.Process().memory_info().rss,
        )
        status.uptime.FromTimedelta(timedelta(seconds=time.monotonic() - self._started_at))
        return status
