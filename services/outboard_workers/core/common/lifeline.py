"""Ties a process's life to a pipe whose other end the front holds.

When that end closes, because the front closed it or died, the kernel signals the process. Unlike a
watching thread, this works while native code holds the GIL. Unlike PR_SET_PDEATHSIG, it follows the
front and not the parent, so leases survive the fork server. Unlike a pid, it cannot be reused.
"""

import fcntl
import os
import select
import signal
import sys
from collections.abc import Callable


def die_with(pipe: int) -> None:
    """Kill this process's whole group when the pipe closes."""
    os.setsid()
    if sys.platform == "linux":
        fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
    _watch(pipe, -os.getpid(), lambda: os.killpg(0, signal.SIGKILL))


def call_on_close(pipe: int, farewell: Callable[[], None]) -> None:
    """Run ``farewell`` on the main thread when the pipe closes."""
    _watch(pipe, os.getpid(), farewell)


def _watch(pipe: int, owner: int, react: Callable[[], None]) -> None:
    signal.signal(signal.SIGIO, lambda *_: react())
    fcntl.fcntl(pipe, fcntl.F_SETOWN, owner)
    fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)
    poller = select.poll()
    poller.register(pipe, select.POLLIN)
    if poller.poll(0):  # It closed before the signal was armed.
        react()
