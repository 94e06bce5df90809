"""The open leases: admission, renewal, expiry, and why the recent ones ended."""

import logging
import os
import secrets
import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

import psutil

from outboard.errors import (
    InvalidArgumentError,
    LeaseClosedError,
    LeaseExpiredError,
    LeaseLostError,
    LeaseUnknownError,
    TooManyLeasesError,
    WorkerBusyError,
    WorkerDrainingError,
    WrongReplicaError,
)
from outboard.v1.lease_pb2 import OpenLeaseRequest, OpenLeaseResponse, Quota
from outboard.wire.sizes import parse_size
from outboard.wire.uploads import staging_path
from outboard_workers.core.front.budget import MemoryBudget
from outboard_workers.core.front.identity import Identity, Role
from outboard_workers.core.front.process import Host, RuntimeProcess
from outboard_workers.core.front.reply_cache import Replies
from outboard_workers.core.front.streams import Stream
from outboard_workers.core.settings import MIN_TTL_SECONDS, Settings

log = logging.getLogger(__name__)

#: Each holds a thread, so a stuck lease must not be able to gather them all.
MAX_CALLS_PER_LEASE = 32  # Limit: Calls running or waiting in a lease (WORKER_BUSY)
_REMEMBERED_ENDS = 10_000
_MIN_HEARTBEAT_SECONDS = 0.5
_KEY_LENGTHS = range(16, 65)
_GPU_DEVICES = ("/dev/nvidiactl", "/dev/dxg")


def default_quota(settings: Settings, budget: MemoryBudget) -> Quota:
    # Handles count what is on a GPU too, which the budget does not.
    has_gpu = any(map(os.path.exists, _GPU_DEVICES))
    return Quota(
        max_bytes=settings.max_bytes
        or (psutil.virtual_memory().total if has_gpu else budget.bytes),
        max_physical_bytes=settings.max_physical_bytes,
        max_handles=settings.max_handles,
    )


class Lease:
    """A context manager for each call. The lease cannot expire while the worker works on one."""

    def __init__(self, process: RuntimeProcess, ttl: float, owner: Identity, client: str) -> None:
        self.process = process
        self.label = process.name
        self.owner = owner
        self.client = client
        self.opened_at = time.monotonic()
        self.replies = Replies()
        self._ttl = ttl
        self._lock = threading.Lock()
        self._calls = 0
        self.streams: set[Stream] = set()
        self.renew()

    def renew(self) -> None:
        self._expires_at = time.monotonic() + self._ttl

    def check(self) -> None:
        self.process.check()
        with self._lock:
            stalled = [stream for stream in self.streams if stream.waiting]
            is_busy = self._calls > len(stalled) and not any(each.exclusive for each in stalled)
            if is_busy or time.monotonic() <= self._expires_at:
                return
            self.streams.difference_update(stalled)
            self.process.end(
                LeaseExpiredError(
                    f"no call or heartbeat came for {self._ttl:g} s, so the lease's handles "
                    "were freed; open a new lease"
                )
            )
        for stream in stalled:
            stream.abandon()

    @contextmanager
    def streaming(self, exclusive: bool, cancel: Callable[[], object]) -> Iterator[Stream]:
        """Within a call. Each message renews the lease, and a wait for the next does not."""
        with self._lock:
            self.streams.add(stream := Stream(exclusive, self.renew, cancel))
        try:
            yield stream
        finally:
            with self._lock:
                self.streams.discard(stream)

    def __enter__(self) -> None:
        with self._lock:
            if self._calls >= MAX_CALLS_PER_LEASE:
                raise WorkerBusyError(f"{self._calls} calls are already waiting on this lease")
            self._calls += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._calls -= 1
            self.renew()


class Leases:
    def __init__(self, host: Host, settings: Settings) -> None:
        self.instance = secrets.token_hex(6)
        self.host = host
        self.capacity = settings.max_leases
        self._closes_at: float | None = None
        self._settings = settings
        self._lock = threading.Lock()
        self._open: dict[str, Lease] = {}
        self._opening: Counter[str] = Counter()
        self._grants: dict[tuple[str, bytes], OpenLeaseResponse] = {}
        #: By the owner's name and the lease's id.
        self._ended: OrderedDict[tuple[str, str], LeaseLostError] = OrderedDict()

    def __len__(self) -> int:
        return sum(not lease.process.failure for lease in list(self._open.values()))

    @property
    def seconds_left(self) -> float | None:
        """Until a draining worker ends its leases."""
        return None if self._closes_at is None else max(self._closes_at - time.monotonic(), 0)

    def drain(self) -> None:
        with self._lock:
            self._closes_at = time.monotonic() + self._settings.drain_seconds

    def physical_bytes(self) -> int:
        return sum(lease.process.physical_bytes() for lease in list(self._open.values()))

    def open(self, request: OpenLeaseRequest, owner: Identity, client: str) -> OpenLeaseResponse:
        ttl, quota = self._grant_ttl(request), self._grant_quota(request)
        with self._lock:
            if self._closes_at is not None:
                raise WorkerDrainingError("this replica is shutting down; connect to another")
            if owner.max_leases is not None and self._held_by(owner) >= owner.max_leases:
                raise TooManyLeasesError(
                    f"the token {owner.name!r} may hold {owner.max_leases} leases on a replica; "
                    "close one, or ask for a higher max_leases"
                )
            if len(self) + self._opening.total() >= self.capacity:
                raise TooManyLeasesError(
                    f"the worker already holds its {self.capacity} leases; close one, "
                    "try another replica, or raise --max-leases"
                )
            self._opening[owner.name] += 1
        lease_id = f"{self.instance}-{secrets.token_hex(16)}"
        try:
            process = RuntimeProcess(self.host, quota, "lease", secrets.token_hex(4))
            self._open[lease_id] = Lease(process, ttl, owner, client)
        finally:
            with self._lock:
                self._opening[owner.name] -= 1
        grant = OpenLeaseResponse(lease_id=lease_id, address=self._settings.advertise, quota=quota)
        grant.label = process.name
        grant.ttl.FromTimedelta(timedelta(seconds=ttl))
        # Often enough that a client hears of a drain with most of its time left.
        interval = min(ttl / 3, max(self._settings.drain_seconds / 10, _MIN_HEARTBEAT_SECONDS))
        grant.heartbeat_interval.FromTimedelta(timedelta(seconds=interval))
        return grant

    def granted(self, key: bytes, owner: Identity) -> OpenLeaseResponse | None:
        """The lease that an earlier request with this idempotency key opened, while it lives."""
        if key and len(key) not in _KEY_LENGTHS:  # Two clients must never choose the same.
            raise InvalidArgumentError(f"an idempotency key is 16 to 64 bytes, not {len(key)}")
        if grant := self._grants.get((owner.name, key)):
            with suppress(LeaseLostError):
                self.find(grant.lease_id, owner).renew()
                return grant
        return None

    def remember(self, key: bytes, owner: Identity, grant: OpenLeaseResponse) -> None:
        with self._lock:
            self._grants = {k: g for k, g in self._grants.items() if g.lease_id in self._open}
            if key:
                self._grants[owner.name, key] = grant

    def find(self, lease_id: str, owner: Identity) -> Lease:
        """To any other token, a lease is one that was never opened."""
        if (lease := self._open.get(lease_id)) and lease.owner.name == owner.name:
            if lease.process.failure:
                raise lease.process.failure.copy()
            return lease
        if cause := self._ended.get((owner.name, lease_id)):
            raise cause.copy()
        if lease_id.startswith(f"{self.instance}-"):
            raise LeaseUnknownError("this worker has no record of the lease; open a new one")
        raise WrongReplicaError(
            f"the lease was not opened by this replica ({self.instance}), or the replica has "
            "restarted since; dial the address that came with the lease, or open a new one"
        )

    def overseen_by(self, identity: Identity) -> list[Lease]:
        """Oldest first."""
        live = (each for each in list(self._open.values()) if not each.process.failure)
        return [each for each in live if identity.oversees(each.owner)]

    def label_of(self, lease_id: str) -> str:
        return lease.label if (lease := self._open.get(lease_id)) else ""

    def close(self, lease_id: str, owner: Identity) -> None:
        try:
            lease = self.find(lease_id, owner)
        except WrongReplicaError:
            raise
        except LeaseLostError:
            return
        lease.process.end(LeaseClosedError("the lease was closed; open a new one"))

    def close_all(self, cause: LeaseLostError) -> None:
        for lease_id, lease in list(self._open.items()):
            lease.process.end(cause)
            _remove_staging(lease_id)

    def end_revoked(self, current: Callable[[Identity], Identity]) -> None:
        """``current`` gives what has become of a token."""
        for lease in list(self._open.values()):
            if (owner := current(lease.owner)).role >= Role.USER:
                lease.owner = owner
            elif not lease.process.failure:
                log.info("%s is ended, as %r was revoked", lease.process, lease.owner.name)
                lease.process.end(LeaseClosedError("the token that opened the lease was revoked"))

    def sweep(self) -> None:
        """End the leases that have expired or outgrown their quota, and forget the ended."""
        for lease_id, lease in list(self._open.items()):
            lease.check()
            if lease.process.failure and not lease.streams:
                self._ended[lease.owner.name, lease_id] = lease.process.failure
                del self._open[lease_id]
                _remove_staging(lease_id)
        Replies.share_out(lease.replies for lease in list(self._open.values()))
        while len(self._ended) > _REMEMBERED_ENDS:
            self._ended.popitem(last=False)

    def _held_by(self, owner: Identity) -> int:
        held = sum(each.owner.name == owner.name for each in self.overseen_by(owner))
        return self._opening[owner.name] + held

    def _grant_ttl(self, request: OpenLeaseRequest) -> float:
        asked = request.ttl.seconds + request.ttl.nanos / 1e9
        if asked < 0:
            raise InvalidArgumentError(f"a lease's ttl cannot be negative, and {asked:g} s is")
        ttl = asked or self._settings.lease_ttl
        return max(MIN_TTL_SECONDS, min(ttl, self._settings.max_lease_ttl))

    def _grant_quota(self, request: OpenLeaseRequest) -> Quota:
        def lower(ours: int, asked: int) -> int:
            return min(filter(None, (ours, asked)), default=0)

        ours = default_quota(self._settings, self.host.budget)
        return Quota(
            max_bytes=lower(ours.max_bytes, parse_size(request.max_bytes or "0")),
            max_physical_bytes=lower(
                ours.max_physical_bytes, parse_size(request.max_physical_bytes or "0")
            ),
            max_handles=lower(ours.max_handles, request.max_handles),
        )


def _remove_staging(lease_id: str) -> None:
    """A client that was killed while it attached its shared memory has left the name."""
    with suppress(OSError):
        staging_path(lease_id).unlink()
