"""Keeps a runtime of a worker that runs as root from reading the front's memory."""

import ctypes
import os
import sys

_PR_SET_NO_NEW_PRIVS = 38
_VERSION_3 = 0x20080522
#: CHOWN, DAC_OVERRIDE, DAC_READ_SEARCH and FOWNER, for a models folder that is another user's;
#: IPC_LOCK and SYS_NICE, for a GPU's libraries.
_KEPT = sum(1 << number for number in (0, 1, 2, 3, 14, 23))


def drop_capabilities() -> None:
    """For this thread and what it forks. No program that they run, even sudo, can gain any."""
    if sys.platform != "linux":
        return
    libc = ctypes.CDLL(None, use_errno=True)
    header = (ctypes.c_uint32 * 2)(_VERSION_3, 0)
    # Effective, permitted and inheritable: the low halves, and then the high ones.
    sets = (ctypes.c_uint32 * 6)()
    _check(libc.capget(header, sets))
    sets[:] = [*(each & _KEPT for each in sets[:3]), 0, 0, 0]
    _check(libc.capset(header, sets))
    _check(libc.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0))))


def _check(status: int) -> None:
    if status:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
