"""The methods that the front answers itself, however busy its runtimes are."""

import os
import time
from collections.abc import Callable, Iterator
from datetime import timedelta

import psutil
from google.protobuf.message import Message

from outboard import __version__
from outboard.errors import LeaseClosedError, LeaseNotFoundError
from outboard.v1 import lease_pb2, worker_pb2
from outboard.wire.methods import Method
from outboard_workers.core.front import audit, lease_listing
from outboard_workers.core.front.auth import Access
from outboard_workers.core.front.calls import (
    Caller,
    ConcurrencyLimit,
    Responder,
    named_after,
    peer_of,
)
from outboard_workers.core.front.leases import Leases
from outboard_workers.core.front.metrics import Reading
from outboard_workers.core.front.relay import lease_id
from outboard_workers.core.spec import FRONT_REQUESTS, WorkerSpec

_LISTINGS_AT_ONCE = 8


class Control:
    def __init__(
        self,
        spec: WorkerSpec,
        leases: Leases,
        access: Access,
        readiness: Callable[[], tuple[bool, str]],
    ) -> None:
        """``readiness`` says whether the worker is ready, and what is wrong with it."""
        self._identify = access.identify
        self._spec = spec
        # Each waits, on a thread that heartbeats must not have to do without.
        self._listings = ConcurrencyLimit(_LISTINGS_AT_ONCE)
        self._leases = leases
        self._readiness = readiness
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
        yield from leases.host.budget.readings()
        yield Reading("draining", "1 after SIGTERM.", int(leases.seconds_left is not None))

    def open_lease(
        self, request: lease_pb2.OpenLeaseRequest, _: str, caller: Caller
    ) -> lease_pb2.OpenLeaseResponse:
        owner = self._identify(caller)
        if grant := self._leases.granted(request.idempotency_key, owner):
            return grant
        grant = self._leases.open(request, owner, peer_of(caller))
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

    def list_leases(self, _: object, __: str, caller: Caller) -> lease_pb2.ListLeasesResponse:
        with self._listings:
            leases = self._leases.overseen_by(self._identify(caller))
            described = lease_listing.describe(leases, self._spec.methods)
            return lease_pb2.ListLeasesResponse(leases=described)

    def end_lease(
        self, request: lease_pb2.EndLeaseRequest, _: str, caller: Caller
    ) -> lease_pb2.EndLeaseResponse:
        identity = self._identify(caller)
        for lease in self._leases.overseen_by(identity):
            if lease.label == request.label:
                cause = f"an operator ended the lease, with the token {identity.name!r}"
                lease.process.end(LeaseClosedError(f"{cause}; its handles are gone"))
                audit.record(identity, "end-lease", lease=lease.label, owner=lease.owner.name)
                return lease_pb2.EndLeaseResponse()
        raise LeaseNotFoundError(
            f"no open lease has the label {request.label[:64]!r} on this replica; list them again"
        )

    def get_status(self, *_: object) -> worker_pb2.GetStatusResponse:
        ready, problem = self._readiness()
        status = worker_pb2.GetStatusResponse(
            worker=self._spec.name,
            version=__version__,
            instance=self._leases.instance,
            ready=ready,
            draining=self._leases.seconds_left is not None,
            problem=problem,
            leases=len(self._leases),
            max_leases=self._leases.capacity,
            crashes=self._leases.host.crashes,
            front_pid=os.getpid(),
            front_physical_bytes=psutil.Process().memory_info().rss,
        )
        status.uptime.FromTimedelta(timedelta(seconds=time.monotonic() - self._started_at))
        return status
