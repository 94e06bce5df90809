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
import threading
import weakref
from collections.abc import Callable, Coroutine, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from types import MethodType
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeAlias, overload

from google.protobuf.message import Message
from typing_extensions import TypeVar

from outboard._client import forks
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

# Operations of an asyncio client that are at work on one lease, which lets 32 calls wait. The rest
# wait here, or sleep between polls.
_SLOTS = 24
# For the lease, and for each published model, whose queue holds as many by default.
_THREADS = 128

_loop: contextvars.ContextVar[asyncio.AbstractEventLoop] = contextvars.ContextVar("outboard_loop")


class Driver:
    """Runs operations on one lease, in one of the two forms."""

    def __init__(self, lease: Lease, asynchronous: bool) -> None:
        self.lease = lease
        self.asynchronous = asynchronous
        self._reset()
        forks.in_child(self, Driver._reset)

    def _reset(self) -> None:
        self._slots = threading.Semaphore(_SLOTS)
        self._lease_threads = ThreadPoolExecutor(_THREADS, "outboard")
        self._other_threads = weakref.WeakValueDictionary[str, ThreadPoolExecutor]()

    def run(self, steps: Steps[R], out_of_band: bool = False) -> R:
        forks.check()
        with self._timeout():
            if self.lease.has_garbage and not out_of_band:
                self.lease.collect_garbage()
            result = self._exchange(steps)
            if self.lease.garbage and not out_of_band:
                self.lease.collect_garbage()
            return result

    async def run_async(self, steps: Steps[R], out_of_band: "Remote[Any] | None" = None) -> R:
        forks.check()
        slots = None if out_of_band else self._slots
        threads = self._threads_of(out_of_band) if out_of_band else self._lease_threads
        if deadlines.cancellation.get():  # From a callback, whose operation may wait for this one.
            slots, threads = None, ThreadPoolExecutor(1, "outboard")
        cancellation, loop = deadlines.Cancellation(slots), asyncio.get_running_loop()

        def work() -> R:
            deadlines.cancellation.set(cancellation)
            _loop.set(loop)
            with slots or nullcontext():
                cancellation.check()
                return self.run(steps, bool(out_of_band))

        with self._timeout():  # It counts the wait for a thread too.
            context, seconds = contextvars.copy_context(), deadlines.time_left()
        try:
            async with asyncio.timeout(seconds) as timeout:
                return await asyncio.wrap_future(threads.submit(context.run, work))
        except TimeoutError:
            if not timeout.expired():  # It is a callback's own.
                raise
            raise DeadlineExceededError("the worker did not answer before the deadline") from None
        finally:
            cancellation.cancel()

    def _threads_of(self, owner: "Remote[Any]") -> ThreadPoolExecutor:
        """They end when no object or call needs them any more."""
        threads = self._other_threads.get(owner._queue)
        if not threads:
            threads = self._other_threads[owner._queue] = ThreadPoolExecutor(_THREADS, "outboard")
        owner._threads = threads
        return threads

    def _timeout(self) -> AbstractContextManager[None]:
        timeout = self.lease.options.timeout
        return nullcontext() if timeout is None else deadlines.deadline(timeout)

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

    #: Objects with the same name here share the threads for their ``out_of_band`` operations.
    _queue = ""
    _threads: ThreadPoolExecutor | None = None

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


class out_of_band(operation[P, R]):  # noqa: N801
    """An operation that never waits behind the lease's calls, such as one that needs no lease."""

    def __call__(self, owner: Remote[Any], /, *args: P.args, **kwargs: P.kwargs) -> Any:
        driver = owner._driver
        steps = self.steps(owner, *args, **kwargs)
        return driver.run_async(steps, owner) if driver.asynchronous else driver.run(steps, True)


def call_back(callback: Callable[[R], object], report: R) -> None:
    """From within an operation. In an asyncio client, it may be a coroutine function."""
    if asyncio.iscoroutine(result := callback(report)):
        if not (loop := _loop.get(None)):
            result.close()
            raise InvalidArgumentError("only an asyncio client can await a callback")
        asyncio.run_coroutine_threadsafe(result, loop).result()
    if cancellation := deadlines.cancellation.get():
        cancellation.check()  # Or the next request would go out first.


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
