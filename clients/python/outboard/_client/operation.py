"""One definition of each operation, from which its blocking, asyncio and batched forms follow.

An operation is a generator that yields a request and is sent the response::

    @operation
    def get_lr(self) -> Steps[float]:
        reply = yield GetLearningRateRequest(optimizer=self._handle)
        return reply.lr

A blocking client drives it on the caller's thread and an asyncio client on a helper thread, which
keeps file reads and checksums off the event loop too. A batch collects the requests of many.
"""

import asyncio
import contextvars
import functools
from collections.abc import Callable, Coroutine, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from types import MethodType
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeAlias, overload

from google.protobuf.message import Message
from typing_extensions import TypeVar

from outboard._client.transport import deadlines
from outboard._client.transport.lease import Lease
from outboard.errors import DeadlineExceededError, InvalidArgumentError, OutboardError


class Blocking:
    """Type argument for an object whose operations return their results."""


class Async:
    """Type argument for an object whose operations are awaited."""


M = TypeVar("M", bound=Blocking | Async, default=Blocking)
R = TypeVar("R")
P = ParamSpec("P")
Steps: TypeAlias = Generator[Message, Any, R]

# A lease runs one call at a time, so more threads would only wait in the worker.
_THREADS_PER_LEASE = 8


class Driver:
    """Runs operations on one lease, in one of the two forms."""

    def __init__(self, lease: Lease, asynchronous: bool) -> None:
        self.lease = lease
        self.asynchronous = asynchronous
        self._threads = ThreadPoolExecutor(_THREADS_PER_LEASE, "outboard")

    def run(self, steps: Steps[R]) -> R:
        timeout = self.lease.options.timeout
        with nullcontext() if timeout is None else deadlines.deadline(timeout):
            if self.lease.garbage:
                self.lease.collect_garbage()
            result = self._exchange(steps)
            if self.lease.garbage:
                self.lease.collect_garbage()
            return result

    async def run_async(self, steps: Steps[R]) -> R:
        context = contextvars.copy_context()
        cancellation = deadlines.Cancellation()
        context.run(deadlines.cancellation.set, cancellation)
        try:
            async with asyncio.timeout(deadlines.time_left()):
                return await asyncio.wrap_future(self._threads.submit(context.run, self.run, steps))
        except TimeoutError:
            raise DeadlineExceededError("the worker did not answer before the deadline") from None
        finally:
            cancellation.cancel()

    def _exchange(self, steps: Steps[R]) -> R:
        try:
            request = next(steps)
            while True:
                try:
                    reply = self.lease.call(request)
                except BaseException as error:
                    request = steps.throw(error)
                else:
                    request = steps.send(reply)
        except StopIteration as finished:
            result: R = finished.value
            return result


class Remote(Generic[M]):
    """An object that has operations."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver


class operation(Generic[P, R]):  # noqa: N801 - a decorator, like property
    def __init__(self, steps: Callable[Concatenate[Any, P], Steps[R]]) -> None:
        self.steps = steps
        functools.update_wrapper(self, steps)

    @overload
    def __get__(self, owner: None, owner_type: type) -> Self: ...
    @overload
    def __get__(self, owner: Remote[Blocking], owner_type: type) -> Callable[P, R]: ...
    @overload
    def __get__(
        self, owner: Remote[Async], owner_type: type
    ) -> Callable[P, Coroutine[Any, Any, R]]: ...
    def __get__(self, owner: Remote[Any] | None, owner_type: type) -> Any:
        return self if owner is None else MethodType(self, owner)

    def __call__(self, owner: Remote[Any], /, *args: P.args, **kwargs: P.kwargs) -> Any:
        driver = owner._driver
        steps = self.steps(owner, *args, **kwargs)
        return driver.run_async(steps) if driver.asynchronous else driver.run(steps)


def require_form(is_async: bool, *, used_async: bool) -> None:
    if is_async != used_async:
        form, block = ("an asyncio", "async with") if is_async else ("a blocking", "with")
        raise InvalidArgumentError(f"this belongs to {form} client; use '{block}'")


@contextmanager
def leaving(failure: object, seconds: float | None = deadlines.CLEANUP_SECONDS) -> Iterator[None]:
    """After a failure, cleaning up must not hide it, nor wait long behind a call that is stuck.

    A handle that could not be released meanwhile goes with a later call.
    """
    if not failure:
        yield
        return
    with suppress(OutboardError), deadlines.cleaning_up(seconds):
        yield


class Block(Remote[M]):
    """Usable in ``with`` or ``async with``, whichever matches its client."""

    _cleanup_seconds: float | None = deadlines.CLEANUP_SECONDS

    def _finish(self, failed: bool) -> Steps[None]:
        """What leaving the block does."""
        yield from ()

    def __enter__(self) -> Self:
        require_form(self._driver.asynchronous, used_async=False)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with leaving(kind, self._cleanup_seconds):
            self._driver.run(self._finish(kind is not None))

    async def __aenter__(self) -> Self:
        require_form(self._driver.asynchronous, used_async=True)
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with leaving(kind, self._cleanup_seconds):
            await self._driver.run_async(self._finish(kind is not None))
