"""The memory limits over this worker, and how much of each is in use.

Page cache is not use, since the kernel drops it before it kills. Files in tmpfs and shared memory
are, as nothing can drop them.
"""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from outboard_workers.core.common import cgroups

_LEAST_RESERVE, _MOST_RESERVE = 256 << 20, 4 << 30
# In memory.stat. The lists of anonymous pages hold tmpfs too. Only v2 tells the kernel's apart.
_PAGES = ("active_anon", "inactive_anon", "unevictable")
_KERNEL = ("slab_unreclaimable", "pagetables", "kernel_stack", "sock")


def budget_within(limit: int) -> int:
    """The reserve is for what is allocated before the worker can react, and for programs' code."""
    return limit - min(max(limit // 10, _LEAST_RESERVE), _MOST_RESERVE, limit // 4)


@dataclass(frozen=True)
class Usage:
    #: Whose limit it is, as a message names it.
    source: str
    limit: int
    used: int
    #: The part of that which processes hold privately, this worker's or not.
    anonymous: int

    @property
    def reserve(self) -> int:
        return self.limit - self.budget

    @property
    def budget(self) -> int:
        return budget_within(self.limit)

    @property
    def spare(self) -> int:
        return self.budget - self.used


class Limits:
    """Those that apply now. A group further out may be fuller, since others share it."""

    def __init__(self, root: Path = Path("/")) -> None:
        machine = psutil.virtual_memory().total
        self._folders = list(cgroups.folders("memory", root))
        # Of groups with the same limit, the outermost is the first to fill.
        by_limit = {_limit_of(folder): folder for folder in self._folders}
        self._groups = {limit: each for limit, each in by_limit.items() if 0 < limit < machine}
        #: The lowest limit of a cgroup, or 0.
        self.container = min(self._groups, default=0)

    def read(self) -> list[Usage]:
        return [_group_usage(*each) for each in self._groups.items()] or [_machine_usage()]

    def oom_kills(self) -> int:
        """The processes of this cgroup that the kernel has killed for lack of memory."""
        for folder in self._folders:
            if events := _table(folder / "memory.events") or _table(folder / "memory.oom_control"):
                return events.get("oom_kill", 0)
        return 0


def _limit_of(folder: Path) -> int:
    # In v1 this also tells of ancestors that a container cannot see.
    limits = [_table(folder / "memory.stat").get("hierarchical_memory_limit", 0)]
    # Past memory.high the kernel kills nothing, but throttles the whole group.
    for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
        with suppress(OSError, ValueError):  # "max" is no limit.
            limits.append(int((folder / name).read_text()))
    return min(filter(None, limits), default=0)


def _group_usage(limit: int, folder: Path) -> Usage:
    stat = _table(folder / "memory.stat")
    # In v1, the plain names leave out the groups below.
    stat |= {name.removeprefix("total_"): n for name, n in stat.items() if "total_" in name}
    used = sum(stat.get(name, 0) for name in (*_PAGES, *_KERNEL))
    return Usage("the container's limit", limit, used, stat.get("anon", stat.get("rss", 0)))


def _machine_usage() -> Usage:
    memory = psutil.virtual_memory()
    used = memory.total - memory.available
    anonymous = used - getattr(memory, "shared", 0)
    if used > memory.total // 2:  # The kernel kills only when swap is full too.
        used = max(used - psutil.swap_memory().free, memory.total // 2)
    return Usage("the machine's memory", memory.total, used, anonymous)


def _table(path: Path) -> dict[str, int]:
    with suppress(OSError, ValueError):
        # In few system calls, after each of which a busy front may be slow to give the GIL back.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            lines = os.read(descriptor, 1 << 16).decode().splitlines()
        finally:
            os.close(descriptor)
        return {name: int(number) for name, number in map(str.split, lines)}
    return {}
