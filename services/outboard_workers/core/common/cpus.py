"""How many threads the frameworks should run.

Each would start one for every core of the machine, and be throttled under a CPU limit.
"""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from outboard_workers.core.common import cgroups

_THREADS = "OMP_NUM_THREADS"


def thread_variables(root: Path = Path("/")) -> dict[str, str]:
    """Defaults for runtime processes. There are none if the worker may use every core."""
    limits = list(_quotas(root))
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    if not limits or min(limits) >= (os.cpu_count() or 1):
        return {}
    count = min(*limits, psutil.cpu_count(logical=False) or math.inf)
    return dict.fromkeys((_THREADS, "TF_NUM_INTRAOP_THREADS"), str(count))


def default_threads() -> int:
    """For a framework that reads neither variable. 0 leaves the choice to it."""
    with suppress(ValueError):  # OpenMP takes a list, with a count for each level of nesting.
        return max(0, min(int(os.getenv(_THREADS, "").partition(",")[0]), os.cpu_count() or 1))
    return 0


def _quotas(root: Path) -> Iterator[int]:
    """In cores, rounded up: those of this process's cgroup and of its ancestors."""
    for folder in cgroups.folders("cpu", root):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # "max" is no limit, and so is -1.
                text = " ".join((folder / name).read_text() for name in names)
                quota, period = map(int, text.split())
                if quota > 0:
                    yield math.ceil(quota / period)
