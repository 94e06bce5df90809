"""The memory that ending a process would free, measured quickly enough to act on.

Exact figures take a walk of its page tables, which lasts longer the larger it is.
"""

import os
import re
import sys
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

_KILOBYTES = re.compile(rb"^Rss(Anon|Shmem):\s+(\d+)", re.MULTILINE)


class Resident(NamedTuple):
    """Without mapped files, which the kernel can drop."""

    anonymous: int = 0
    shared: int = 0


def resident(pid: int) -> Resident:
    with suppress(OSError, psutil.Error):
        if sys.platform == "linux":
            found = _KILOBYTES.findall(Path(f"/proc/{pid}/status").read_bytes())
            return Resident(*(int(size) << 10 for _, size in found))
        return Resident(psutil.Process(pid).memory_info().rss)
    return Resident()


def of_children(leaders: Collection[int]) -> Counter[int]:
    """For each leader of a process group, what its other members hold."""
    sizes = Counter[int]()
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            if (leader := os.getpgid(pid)) != pid and leader in leaders:
                sizes[leader] += _held_by_child(pid, leader)
    return sizes


def is_in_memory(folder: Path) -> bool:
    device = folder.stat().st_dev
    for mount in psutil.disk_partitions(all=True):
        with suppress(OSError):
            if (
                mount.fstype in ("tmpfs", "ramfs")
                and Path(mount.mountpoint).stat().st_dev == device
            ):
                return True
    return False


def of_files(folder: Path) -> int:
    """A file with several names counts once."""
    blocks = {}
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):
                found = Path(parent, name).lstat()
                blocks[found.st_ino] = found.st_blocks
    return 512 * sum(blocks.values())


def _held_by_child(pid: int, leader: int) -> int:
    """Such processes are rare, and a fork may share nearly all with its parent."""
    child = psutil.Process(pid)
    if child.name() == psutil.Process(leader).name():
        return int(child.memory_full_info().uss)
    return sum(resident(pid))
