"""What the client does when its process forks.

A child shares nothing with its parent: it drops the connections, leases and pipes that it inherits,
without closing any, and opens its own. gRPC survives a fork only between calls, so a fork waits a
moment for those that are running.
"""

import ctypes
import os
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any, TypeVar

from outboard.errors import UnsupportedError

T = TypeVar("T")

# A fork does not wait for a call that is older than this.
_SHORT_CALL_SECONDS = 1.0


#: How many forks lie between the first process and this one.
generation = 0

_pid = os.getpid()
_resets: weakref.WeakKeyDictionary[Any, Callable[[Any], object]] = weakref.WeakKeyDictionary()
_gate = threading.RLock()
_running: set["Call"] = set()
_grpc_used = False
_why_grpc_is_broken = ""


def in_child(owner: T, reset: Callable[[T], object]) -> T:
    """Run ``reset(owner)`` in each child that is forked while ``owner`` lives."""
    _resets[owner] = reset
    return owner


def lock() -> threading.Lock:
    """One that is free in a child, where the thread that held it does not exist."""
    return in_child(threading.Lock(), lambda held: held.release() if held.locked() else None)


def keep_from_children(file: IO[bytes]) -> None:
    """For a pipe or socket that must close when this process ends."""
    in_child(file, _detach)


def never_finalize_in_child(channel: object) -> None:
    """Finalizing it, even as the child exits, could shut the socket that the parent is using."""
    in_child(channel, lambda kept: ctypes.pythonapi.Py_IncRef(ctypes.py_object(kept)))


def check() -> None:
    """Notice a fork by native code, such as uWSGI's, which runs no hooks."""
    if os.getpid() != _pid:
        _after_fork_in_child()


class Call:
    """A block that uses gRPC."""

    __slots__ = ("started", "thread")

    def __enter__(self) -> None:
        global _grpc_used
        if _why_grpc_is_broken:
            raise UnsupportedError(
                f"gRPC cannot be used in this process, which was forked {_why_grpc_is_broken}; "
                "fork before the first call, or use multiprocessing's 'spawn' start method"
            )
        with _gate:
            _grpc_used = True
            self.started, self.thread = time.monotonic(), threading.get_ident()
            _running.add(self)

    def __exit__(self, *_: object) -> None:
        _running.discard(self)


def _detach(file: IO[bytes]) -> None:
    # The descriptor stays open, on nothing, because its object will close it.
    with suppress(OSError, ValueError), open(os.devnull, "r+b") as nothing:  # noqa: PTH123
        os.dup2(nothing.fileno(), file.fileno(), inheritable=False)


def _before_fork() -> None:
    _gate.acquire()
    while any(
        call.thread != threading.get_ident()
        and time.monotonic() < call.started + _SHORT_CALL_SECONDS
        for call in _running.copy()
    ):
        time.sleep(0.001)


def _after_fork_in_child() -> None:
    global generation, _pid, _gate, _why_grpc_is_broken
    generation, _pid, _gate = generation + 1, os.getpid(), threading.RLock()
    support = os.getenv("GRPC_ENABLE_FORK_SUPPORT", "")
    if _running:
        _why_grpc_is_broken = "while a call was running"
    elif _grpc_used and support.lower() in ("0", "f", "false", "n", "no"):
        _why_grpc_is_broken = f"with GRPC_ENABLE_FORK_SUPPORT={support}"
    _running.clear()
    for owner, reset in list(_resets.items()):
        reset(owner)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=lambda: _gate.release(),
        after_in_child=_after_fork_in_child,
    )
