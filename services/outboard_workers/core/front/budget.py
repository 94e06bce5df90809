"""One memory budget for all that a worker runs, kept by ending its largest runtime process.

The kernel would act only at the limit itself, and under Kubernetes it then kills the whole
container. So the budget stops short of the limit, by a reserve.
"""

import logging
import os
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, get_args

from outboard.errors import LeaseLostError, OutOfSpaceError
from outboard.wire.sizes import format_size
from outboard_workers.core.common import allocator
from outboard_workers.core.common.link import ProcessKind
from outboard_workers.core.front import footprints
from outboard_workers.core.front.memory_limits import Limits, Usage, budget_within
from outboard_workers.core.front.metrics import Reading

log = logging.getLogger(__name__)

#: The next check comes before allocations at this rate could use up what is spare.
_BYTES_PER_SECOND = 20 << 30
_SHORTEST_POLL_SECONDS, _LONGEST_POLL_SECONDS = 0.005, 0.2
#: A limit can be changed while a container runs.
_REREAD_SECONDS = 2.0
#: Less than a job's process may be frozen for.
_LONGEST_PAUSE_SECONDS = 2.0


class Process(Protocol):
    """What the budget needs of a runtime process."""

    pid: int
    failure: LeaseLostError | None

    @property
    def kind(self) -> str: ...
    def end_for_memory(self, cause: str) -> None: ...


@dataclass
class _Account:
    scratch: Path
    #: The fork server's pages. It shares them with all the others, and frees none when it ends.
    inherited: int
    #: The kernel's count when the process started.
    oom_kills: int


class MemoryBudget:
    def __init__(self, scratch: Path, limit: int = 0) -> None:
        """``limit`` is one of the worker's own, beside those of its cgroups or its machine."""
        #: Each is called with the bytes that are lacking, and frees what it can at no loss.
        self.reclaimers: list[Callable[[int], None]] = []
        #: Processes ended by the budget, and by the kernel's OOM killer, for each kind.
        self.kills, self.kernel_kills = Counter[str](), Counter[str]()
        #: Processes that were not started.
        self.refusals = 0
        self._own_limit = limit
        self._scratch = scratch if footprints.is_in_memory(scratch) else None
        self._limits = Limits()
        self._accounts: dict[Process, _Account] = {}
        self._inherited = 0
        self._oom_kills_explained = 0
        self._full = False
        #: What was spare, if the budget has been passed and no process had to end.
        self._tolerated: int | None = None
        self._closed = threading.Event()
        #: Of the limit with the least to spare, as last read.
        self.usage = self._read()

    @property
    def assigned(self) -> int:
        """The limit that was set for the worker or its container, or 0."""
        return min(filter(None, (self._own_limit, self._limits.container)), default=0)

    @property
    def bytes(self) -> int:
        return budget_within(self.assigned or self.usage.limit)

    def readings(self) -> Iterator[Reading]:
        killers = (("budget", self.kills), ("kernel", self.kernel_kills))
        kills = [
            ({"by": by, "kind": k}, counts[k])
            for by, counts in killers
            for k in get_args(ProcessKind)
        ]
        yield Reading("memory_used_bytes", "What counts against the budget.", self.usage.used)
        yield Reading("memory_budget_bytes", "The budget.", self.usage.budget)
        yield Reading("memory_kills", "Processes killed for their memory.", kills, "counter")
        yield Reading("memory_refusals", "Processes not started for it.", self.refusals, "counter")

    def start(self) -> None:
        log.info("the memory budget is %s", _describe(self.usage))
        threading.Thread(target=self._watch, name="memory", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def admit(self) -> None:
        """Call this before a process is forked."""
        if self._full:
            self.refusals += 1
            raise OutOfSpaceError(
                f"the worker has used up its memory budget, {_describe(self.usage)}, so it starts "
                "no process; close some leases, try another replica, or give it more memory"
            )

    def add(self, process: Process, scratch: Path) -> None:
        """It has just been forked, and has run nothing."""
        self._inherited = footprints.resident(process.pid).anonymous
        self._accounts[process] = _Account(scratch, self._inherited, self._limits.oom_kills())

    def remove(self, process: Process) -> None:
        """It has exited, and its files are deleted."""
        self._accounts.pop(process, None)

    def was_oom_killed(self, process: Process) -> bool:
        """For one that died of a SIGKILL which the front did not send."""
        if not (account := self._accounts.get(process)):
            return False
        explained = max(account.oom_kills, self._oom_kills_explained)
        if is_the_cause := self._limits.oom_kills() > explained:
            self._oom_kills_explained = explained + 1
            self.kernel_kills[process.kind] += 1
        return is_the_cause

    def _watch(self) -> None:
        reread_at = pause = 0.0
        while not self._closed.wait(pause):
            try:
                if time.monotonic() > reread_at:
                    self._limits, reread_at = Limits(), time.monotonic() + _REREAD_SECONDS
                pause = self._check()
            except Exception:  # If this thread ended, nothing would keep the budget again.
                log.exception("the memory budget was not checked")
                pause = _REREAD_SECONDS

    def _check(self) -> float:
        """Returns the seconds until the next check."""
        started = time.thread_time()
        self.usage = usage = self._read()
        is_steady = self._tolerated and usage.spare > self._tolerated - usage.reserve // 8
        if usage.spare >= 0:
            self._full, self._tolerated = False, None
        elif not is_steady or self._offenders():
            with self._paused():  # Before they are measured, which takes time.
                self._relieve()
            return _SHORTEST_POLL_SECONDS
        # With many processes to measure, checking keeps to a fifth of a core.
        least = max(_SHORTEST_POLL_SECONDS, 4 * (time.thread_time() - started))
        return min(max(usage.spare / _BYTES_PER_SECOND, least), _LONGEST_POLL_SECONDS)

    def _relieve(self) -> None:
        if not self._offenders():
            self._tolerated = min(self.usage.spare, 0)
            return
        self._tolerated = None
        deadline = time.monotonic() + _LONGEST_PAUSE_SECONDS
        # Whatever is ending has yet to give its memory back.
        ending = [each for each in list(self._accounts) if each.failure]
        reclaiming = threading.Thread(target=self._reclaim, name="reclaim", daemon=True)
        reclaiming.start()
        self._await_room(ending, deadline - _LONGEST_PAUSE_SECONDS / 2, reclaiming)
        for process, size in (offenders := self._offenders()).items():
            self.kills[process.kind] += 1
            process.end_for_memory(
                f"the worker passed its memory budget, {_describe(self.usage)}, and killed its "
                f"largest process, this one, which held {format_size(size)}"
            )
        self._await_room(list(offenders), deadline)

    def _offenders(self) -> dict[Process, int]:
        """The largest processes, as many as have to end now, with their sizes."""
        self.usage = usage = self._read()
        sizes = self._sizes() if usage.spare < 0 else {}
        # Others may share the limit, as four workers do a machine. The less of it that this one
        # holds, the later it acts, so the one that is to blame goes first.
        share = self._own_bytes(sizes) / max(usage.anonymous, 1)
        excess = -usage.spare - usage.reserve * max(1 - 2 * share, 0)
        # If they hold little between them, ending them gains little. Starting no more may do.
        is_full = excess > 0 and sum(sizes.values()) < usage.reserve / 4
        was_full, self._full = self._full, is_full
        if is_full:
            excess = min(excess, -usage.spare - usage.reserve / 2)
            if not was_full:
                log.warning("no process starts, as the memory budget is used: %s", _describe(usage))
        offenders = {}
        for process, size in sorted(sizes.items(), key=lambda each: -each[1]):
            if excess > 0:
                offenders[process] = size
                excess -= size
        return offenders

    def _read(self) -> Usage:
        usages = self._limits.read()
        if self._own_limit:
            used = self._own_bytes(self._sizes(files=False))
            files = footprints.of_files(self._scratch) if self._scratch else 0
            usages.append(Usage("--memory-limit", self._own_limit, used + files, used))
        return min(usages, key=lambda each: each.spare)

    def _sizes(self, files: bool = True) -> dict[Process, int]:
        """What ending each process would free."""
        alive = {each: held for each, held in self._accounts.copy().items() if not each.failure}
        children = footprints.of_children({each.pid for each in alive})
        sizes = {}
        for process, account in alive.items():
            anonymous, shared = footprints.resident(process.pid)
            sizes[process] = max(anonymous - account.inherited, 0) + shared + children[process.pid]
            if files and self._scratch:
                sizes[process] += footprints.of_files(account.scratch)
        return sizes

    def _own_bytes(self, sizes: dict[Process, int]) -> int:
        """The front, the fork server and the runtime processes."""
        return footprints.resident(os.getpid()).anonymous + self._inherited + sum(sizes.values())

    def _reclaim(self) -> None:
        allocator.trim()
        for reclaim in self.reclaimers:
            if (lacking := -self._read().spare) > 0:
                reclaim(lacking)

    def _await_room(
        self, ending: list[Process], deadline: float, reclaiming: threading.Thread | None = None
    ) -> None:
        """Or until nothing more is about to be freed."""
        while time.monotonic() < deadline and self._read().spare < 0:
            if not (self._accounts.keys() & ending or (reclaiming and reclaiming.is_alive())):
                return
            time.sleep(_SHORTEST_POLL_SECONDS)

    @contextmanager
    def _paused(self) -> Iterator[None]:
        """Freeing memory takes time, in which the others could use up the reserve."""
        processes = list(self._accounts)
        try:
            _signal(processes, signal.SIGSTOP)
            yield
        finally:
            _signal(processes, signal.SIGCONT)


def _signal(processes: list[Process], number: int) -> None:
    for process in processes:
        if not process.failure:
            with suppress(OSError):
                os.killpg(process.pid, number)


def _describe(usage: Usage) -> str:
    return f"{format_size(usage.budget)} ({usage.source} is {format_size(usage.limit)})"
