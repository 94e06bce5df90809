"""Takes a call to its lease's process, or to the pool, without parsing it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, TypeAlias, cast

from outboard import wire
from outboard.errors import InvalidArgumentError, LeaseRequiredError
from outboard.wire.methods import Method
from outboard_workers.core.front.auth import Access
from outboard_workers.core.front.calls import (
    Caller,
    ConcurrencyLimit,
    Responder,
    StreamingCaller,
    Waiters,
    header,
)
from outboard_workers.core.front.leases import Lease, Leases
from outboard_workers.core.front.pool import Pool
from outboard_workers.core.front.process import RuntimeProcess

#: Part of the limit, so that a stuck pool leaves the rest to leases.
MAX_POOLED_CALLS = 128  # Limit: Calls running or waiting with no lease (WORKER_BUSY)

#: Gives the request that a lease's process gets in place of the caller's, for the call's length.
Rewriter: TypeAlias = Callable[[bytes, RuntimeProcess, Waiters], AbstractContextManager[bytes]]


class Relay:
    def __init__(self, leases: Leases, pool: Pool, access: Access) -> None:
        self.limit = ConcurrencyLimit()
        self.rewriters: dict[Method, Rewriter] = {}
        self._pooled = ConcurrencyLimit(MAX_POOLED_CALLS)
        self._leases = leases
        self._pool = pool
        self._identify = access.identify

    def responder(self, index: int, method: Method) -> Responder:
        return partial(self._stream if method.server_streaming else self._call, index, method)

    def on_lease(
        self, method: Method, caller: Caller, run: Callable[[RuntimeProcess, Waiters], bytes]
    ) -> bytes:
        """The result of ``run`` on the caller's lease, or of the call that this one repeats."""
        lease = self._lease(method, caller)
        with self.limit, lease:
            if sequence := header(caller.invocation_metadata(), wire.SEQUENCE_HEADER):
                number = _sequence_number(sequence)
                return lease.replies.once(number, method, caller, partial(run, lease.process))
            return run(lease.process, Waiters([caller]))

    def _lease(self, method: Method, caller: Caller) -> Lease:
        given = lease_id(method, caller.invocation_metadata())
        return self._leases.find(given, self._identify(caller))

    def _call(self, index: int, method: Method, request: Any, caller: Caller) -> bytes:
        if method.lease_optional and not lease_id(method, caller.invocation_metadata()):
            with self._pooled, self.limit:
                return self._pool.call(index, request, Waiters([caller]))

        def run(process: RuntimeProcess, waiters: Waiters) -> bytes:
            if method.client_streaming:
                lease = self._lease(method, caller)
                with lease.streaming(True, cast(StreamingCaller, caller).cancel) as stream:
                    (reply,) = process.stream(index, stream.requests(request), waiters)
                return reply
            call = process.call_out_of_band if method.out_of_band else process.call
            if rewrite := self.rewriters.get(method):
                with rewrite(request, process, waiters) as rewritten:
                    return call(index, rewritten, waiters)
            return call(index, request, waiters)

        return self.on_lease(method, caller, run)

    def _stream(self, index: int, method: Method, request: Any, caller: Caller) -> Iterator[bytes]:
        lease = self._lease(method, caller)
        waiters = Waiters([caller])
        process, cancel = lease.process, cast(StreamingCaller, caller).cancel
        with self.limit, lease, lease.streaming(not method.one_to_one, cancel) as stream:
            if method.one_to_one:  # The lease is free for other calls between messages.
                responses = (process.call(index, r, waiters) for r in stream.requests(request))
            else:
                responses = process.stream(index, iter([request]), waiters)
            yield from stream.responses(responses)


def lease_id(method: Method, headers: Any) -> str:
    """Empty only for a method that needs none."""
    given = header(headers, wire.LEASE_HEADER)
    if not (given or method.lease_optional):
        raise LeaseRequiredError(
            f"{method.name} needs a lease; call OpenLease, and send its lease_id in the "
            f"{wire.LEASE_HEADER} header"
        )
    return given


def _sequence_number(text: str) -> int:
    if not (text.isdecimal() and len(text) <= 20 and int(text) < 1 << 64):
        raise InvalidArgumentError(
            f"{wire.SEQUENCE_HEADER} must be a whole number below 2^64, not {text!r}"
        )
    return int(text)
