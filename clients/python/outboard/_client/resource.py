"""Reference counts and scopes over a worker's handles."""

from collections.abc import Iterable
from contextlib import suppress
from contextvars import ContextVar, Token
from typing import Any, Self, TypeVar

from outboard._client import forks
from outboard._client.operation import Block, Driver, M, Steps, leaving, operation, require_form
from outboard.errors import HandleUnknownError, InvalidArgumentError, LeaseLostError
from outboard.v1 import handle_pb2

ResourceT = TypeVar("ResourceT", bound="Resource[Any]")

_counting = forks.lock()
_innermost_scope: ContextVar["Scope | None"] = ContextVar("outboard_scope", default=None)


class Resource(Block[M]):
    """An object in a worker. It starts with one reference, which a ``with`` block, the enclosing
    scope or ``release`` gives up. One that is garbage collected is released soon after.
    """

    def __init__(self, driver: Driver, handle: handle_pb2.Handle) -> None:
        super().__init__(driver)
        # Rebuilt, because a part of a response would keep the whole response in memory.
        self._own_handle = handle_pb2.Handle(id=handle.id)
        self._generation = forks.generation
        self._references = 1
        self._scope: Scope | None = None
        if scope := _innermost_scope.get():
            scope._adopt(self)

    @property
    def _handle(self) -> handle_pb2.Handle:
        if self._is_inherited:
            raise HandleUnknownError(
                f"this {type(self).__name__} belongs to the process that this one was forked "
                "from; make it after the fork, or publish the model and call that"
            )
        return self._own_handle

    @property
    def _is_inherited(self) -> bool:
        return self._generation != forks.generation

    @property
    def id(self) -> int:
        """The handle's id, for calls made with the generated messages."""
        return self._own_handle.id

    @property
    def reference_count(self) -> int:
        return self._references

    def retain(self) -> Self:
        """Add a reference, which takes one more ``release``. Makes no call."""
        with _counting:
            if self._references:
                self._references += 1
        return self

    @operation
    def release(self) -> Steps[None]:
        """Give up a reference, and with the last one the handle. Does nothing after that."""
        return self._release()

    @operation
    def deallocate(self) -> Steps[None]:
        """Free the object now, whatever still refers to it, with all that depends on it."""
        with suppress(LeaseLostError):
            yield handle_pb2.DeallocateRequest(handle=self._handle)
        self._references = 0

    def _finish(self, failed: bool) -> Steps[None]:
        return self._release()

    def _release(self) -> Steps[None]:
        if not self._drop_reference() or self._is_inherited:
            return
        try:
            yield handle_pb2.ReleaseRequest(handles=[self._handle])
        except LeaseLostError:
            pass
        except BaseException:
            self._discard()
            raise

    def _drop_reference(self) -> bool:
        """Whether that was the last reference."""
        with _counting:
            was_last = self._references == 1
            self._references = max(self._references - 1, 0)
        if was_last and self._scope:
            self._scope._members.pop(self, None)
        return was_last

    def _discard(self) -> None:
        if self._own_handle.id and not self._is_inherited:
            self._driver.lease.garbage.append(self._own_handle.id)

    def __del__(self) -> None:
        if getattr(self, "_references", 0):
            self._discard()

    def __reduce__(self) -> Any:
        # A copy would release the handle from under the original.
        raise InvalidArgumentError(f"a {type(self).__name__} cannot be copied or pickled")

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id}{'' if self._references else ', released'}>"


class Scope:
    """Releases, when its block ends, every object made in the block by this thread or task.

    Scopes nest. An object outlives its scope if it was retained, or passed to ``keep``.
    """

    def __init__(self, asynchronous: bool) -> None:
        self._asynchronous = asynchronous
        self._members: dict[Resource[Any], None] = {}
        self._outer: Scope | None = None
        self._token: Token[Scope | None] | None = None

    def keep(self, resource: ResourceT) -> ResourceT:
        """Hand an object to the enclosing scope, or to the caller if there is none."""
        if resource in self._members:
            del self._members[resource]
            resource._scope = None
            if self._outer:
                self._outer._adopt(resource)
        return resource

    def __enter__(self) -> Self:
        return self._open(used_async=False)

    def __exit__(self, failure: object, *_: object) -> None:
        for driver in self._close():
            with leaving(failure):
                driver.run(_nothing())

    async def __aenter__(self) -> Self:
        return self._open(used_async=True)

    async def __aexit__(self, failure: object, *_: object) -> None:
        for driver in self._close():
            with leaving(failure):
                await driver.run_async(_nothing())

    def _adopt(self, resource: Resource[Any]) -> None:
        # A task started in the block inherits the scope, and may outlast it.
        if self._token:
            self._members[resource] = None
            resource._scope = self

    def _open(self, used_async: bool) -> Self:
        require_form(self._asynchronous, used_async=used_async)
        self._outer = _innermost_scope.get()
        self._token = _innermost_scope.set(self)
        return self

    def _close(self) -> Iterable[Driver]:
        """Drop the members' references, newest first. Returns the drivers that have garbage."""
        assert self._token
        _innermost_scope.reset(self._token)
        self._token = None
        members, self._members = list(reversed(self._members)), {}
        for member in members:
            if member._drop_reference():
                member._discard()
        return {member._driver for member in members}


def _nothing() -> Steps[None]:
    """Any operation collects its lease's garbage, in one call."""
    yield from ()
