"""Caps on a process's CPU time and memory: far above honest work, and far below a blow-up."""

import math
import os
import resource
import signal
from contextlib import ExitStack, contextmanager, suppress

import psutil

CPU_SECONDS = 30
MEMORY_BYTES = 1 << 30


@contextmanager
def capped(pid=None):
    """Past the first cap a lease crashes with SIGXCPU, and past the second it is OUT_OF_SPACE.

    With no ``pid`` it caps this process, where those are TimeoutError and MemoryError.
    """
    process = psutil.Process(pid or os.getpid())
    caps = {
        resource.RLIMIT_CPU: math.ceil(sum(process.cpu_times()[:2])) + CPU_SECONDS,
        resource.RLIMIT_DATA: process.memory_info().data + MEMORY_BYTES,
        resource.RLIMIT_CORE: 0,
    }
    with ExitStack() as undo:
        if not pid:
            undo.callback(signal.signal, signal.SIGXCPU, signal.signal(signal.SIGXCPU, _time_is_up))
        for kind, cap in caps.items():
            before = process.rlimit(kind)
            process.rlimit(kind, (cap, before[1]))
            undo.callback(_restore, process, kind, before)
        yield


def _restore(process, kind, limits):
    with suppress(psutil.NoSuchProcess):
        process.rlimit(kind, limits)


def _time_is_up(*_):
    raise TimeoutError(f"it took more than {CPU_SECONDS} s of CPU time")
