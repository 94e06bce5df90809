"""Closes a process that holds secrets to the others of its user, such as those that run models."""

import ctypes
import os
import sys

_PR_SET_DUMPABLE = 4


def make_undumpable() -> None:
    """Reading its environment, memory or descriptors then takes CAP_SYS_PTRACE. Linux only.

    It also leaves no core dump. The programs that it starts are as usual.
    """
    if sys.platform == "linux":
        libc = ctypes.CDLL(None, use_errno=True)
        if libc.prctl(_PR_SET_DUMPABLE, *[ctypes.c_ulong(0)] * 4):
            raise OSError(number := ctypes.get_errno(), os.strerror(number))
