"""The members of one generation of a job, and what they send each other: only ever tensors."""

import logging
import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import numpy as np
import torch
from torch import distributed

from outboard.errors import OutboardError, OutOfSpaceError
from outboard_workers.core.common.link import pack_error, unpack_error
from outboard_workers.core.runtime.objects import StoredFile
from outboard_workers.jobs.member_pb2 import Orders
from outboard_workers.jobs.runtime.member import Member
from outboard_workers.pytorch.base.devices import GPUS
from outboard_workers.pytorch.jobs import rendezvous
from outboard_workers.pytorch.jobs.job import Job
from outboard_workers.pytorch.jobs.packing import Packed
from outboard_workers.pytorch.training.team import Sum, Team, fold, subtrees

log = logging.getLogger(__name__)

#: Another member's step, validation or checkpoint may take any time. Heartbeats find a lost one.
_NO_TIMEOUT = timedelta(days=7)
_POLL = timedelta(seconds=0.05)
_HEARTBEAT_SECONDS = 0.5
_FILE_CHUNK_BYTES = 16 << 20
#: Every message starts with these: whether its sender has failed, stop, lr_changes and lr.
_SIGNALS = 4


class Interrupted(BaseException):
    """This generation's work cannot go on. No handler of a model's errors may catch it."""

    def __init__(self, cause: str = "") -> None:
        #: Empty: the front has ended the generation, or this member has to leave.
        self.cause = cause


class Generation(Team):
    """A member that has the job to itself."""

    def __init__(self, member: Member, orders: Orders) -> None:
        self._member, self.number = member, orders.generation

    @property
    def agreed(self) -> Orders:
        """Its stop and rate are the same for all members, at the same point of their work."""
        return self._member.orders

    def check(self) -> None:
        if self._has_ended(self._member.orders):
            raise Interrupted

    def wait_for_end(self) -> None:
        self._member.wait_for(self._has_ended)

    def close(self) -> None:
        pass

    def _has_ended(self, orders: Orders) -> bool:
        return orders.generation != self.number or orders.leave


class Group(Generation):
    def __init__(self, member: Member, orders: Orders, job: Job) -> None:
        super().__init__(member, orders)
        self._device = job.model.device
        self._agreed = Orders()
        self._error: OutboardError | None = None
        self._lost = ""
        self._closed = threading.Event()
        meeting = rendezvous.Meeting(member, orders, self._device)
        try:
            while not (links := meeting.result(_POLL.total_seconds())):
                self.check()
        except rendezvous.MeetingError as failure:
            GPUS.check(failure)  # Or it would regroup for ever.
            self.check()
            raise Interrupted(f"the members could not connect: {failure}") from None
        self._links = links
        self.rank, self.size = links.rank, links.size
        log.info("process %d is connected to the other members by %s", os.getpid(), links.backend)
        threading.Thread(target=self._beat, name="heartbeat", daemon=True).start()
        self._templates = job.contribution.templates()
        numbers = _SIGNALS + 1 + len(self._templates)
        self._own, self._total = (
            Packed(numbers, self._templates, self.size, self._device) for _ in range(2)
        )

    @property
    def agreed(self) -> Orders:
        return self._agreed

    def check(self) -> None:
        super().check()
        if self._lost:
            raise Interrupted(self._lost)

    def close(self) -> None:
        self._closed.set()

    def fail(self, error: OutboardError) -> None:
        GPUS.check(error)
        if isinstance(error, OutOfSpaceError):
            raise error  # The others may well have room.
        self._error = error

    def gather(self, numbers: Sequence[float]) -> Sequence[Sequence[float]]:
        return self._agree(self._all_gather([*self._signals(), *numbers]))

    def total(self, own: Sum | None, shards: int) -> Sum:
        """As in a ring all-reduce, each sends 2 (n - 1) / n of the tensors, in two rounds.

        Each member is sent one slice of every subtree's sum, and adds those along the rest of the
        tree. Then all gather the slices. Two members just swap their sums, which is as much.
        """
        mine, total, parts = self._own, self._total, subtrees(shards, self.size)
        loss, tensors = own or (0.0, [None] * len(self._templates))
        numbers = [*self._signals(), loss, *(each is not None for each in tensors)]
        mine.fill(tensors)
        if self.size == 2:
            mine.numbers.copy_(torch.tensor(numbers, dtype=torch.float64))
            sizes = [len(mine.memory) * (rank != self.rank) for rank in range(2)]
            self._run(self._all_to_all, total.memory, mine.memory, sizes)
            rows = [numbers, total.numbers.tolist()][:: -1 if self.rank else 1]
            for theirs, ours in zip(total.regions, mine.regions, strict=True):
                theirs.add_(ours)
        else:
            rows = self._all_gather(numbers)
            for result, ours in zip(total.regions, mine.regions, strict=True):
                self._run(self._all_to_all, result, ours, [])
                slices = result.chunk(self.size)
                known = {part: slices[rank].detach for rank, part in enumerate(parts)}
                summed = fold(range(shards), known, torch.Tensor.add_).clone()
                self._run(self._gather_into, list(slices), summed)
        sums = self._agree(rows)
        losses = {part: sums[rank][0].__float__ for rank, part in enumerate(parts)}
        present = list(map(any, zip(*sums, strict=True)))[1:]
        return Sum(
            fold(range(shards), losses, float.__add__),
            [slot if has else None for slot, has in zip(total.slots, present, strict=True)],
        )

    def share_file(self, file: StoredFile | None, source: int) -> StoredFile | None:
        """The source's file, if it gives one."""
        size = int(self.gather([file.nbytes() if file else 0])[source][0])
        counts = [min(_FILE_CHUNK_BYTES, size - at) for at in range(0, size, _FILE_CHUNK_BYTES)]
        if not file:
            return StoredFile(self._share(None, n, source) for n in counts) if size else None
        with file.open() as content:
            for count in counts:
                self._share(content.read(count), count, source)
        return file

    def _signals(self) -> list[float]:
        orders = self._member.orders
        return [self._error is not None, orders.stop, orders.lr_changes, orders.lr]

    def _agree(self, rows: Sequence[Sequence[float]]) -> list[Sequence[float]]:
        """Act on every member's signals, and return what follows them."""
        for rank, row in enumerate(rows):
            if row[0]:
                packed = pack_error(self._error) if self._error else b""
                count = int(self._all_gather([len(packed)])[rank][0])
                raise unpack_error(self._share(packed if rank == self.rank else None, count, rank))
        stop, (changes, rate) = any(row[1] for row in rows), max((r[2], r[3]) for r in rows)
        if (stop, changes) != (self._agreed.stop, self._agreed.lr_changes):
            self._agreed = Orders(stop=stop, lr_changes=int(changes), lr=rate)
        return [row[_SIGNALS:] for row in rows]

    def _all_gather(self, numbers: Sequence[float]) -> list[list[float]]:
        own = torch.tensor([numbers] * self.size, dtype=torch.float64, device=self._device)
        self._run(self._all_to_all, rows := torch.empty_like(own), own, [])
        return rows.tolist()

    def _share(self, content: bytes | None, count: int, source: int) -> memoryview:
        array = np.empty(count, np.uint8) if content is None else np.frombuffer(content, np.uint8)
        tensor = torch.tensor(array, device=self._device)
        self._run(self._links.work.broadcast, tensor, source, _NO_TIMEOUT)
        return tensor.cpu().numpy().data

    def _all_to_all(self, into: torch.Tensor, own: torch.Tensor, sizes: list[int]) -> Any:
        return self._links.work.alltoall_base(into, own, sizes, sizes, _NO_TIMEOUT)

    def _gather_into(self, slices: list[torch.Tensor], own: torch.Tensor) -> Any:
        return self._links.work.allgather(slices, own, _NO_TIMEOUT)

    def _run(self, collective: Callable[..., distributed.Work], *arguments: Any) -> None:
        try:
            work = collective(*arguments)
            while not work.is_completed():
                if self._links.backend == rendezvous.GLOO:
                    with suppress(RuntimeError):  # Its time is up, or it has failed.
                        work.wait(_POLL)
                else:
                    time.sleep(0)  # NCCL would take a timeout for a failure.
                if not work.is_completed():
                    self.check()
            work.wait()
        except RuntimeError as error:
            raise Interrupted(f"a member was lost: {rendezvous.summary(error)}") from None
        if self._lost:  # An aborted NCCL kernel ends as if it were done.
            raise Interrupted(self._lost)

    def _beat(self) -> None:
        """The front sees a member die or freeze, but not a link between two that is cut."""
        beat = torch.zeros(1)
        try:
            while not self._closed.wait(_HEARTBEAT_SECONDS):
                self._links.heartbeats.allreduce([beat]).wait()
        except RuntimeError as error:
            self._lost = f"a member did not answer: {rendezvous.summary(error)}"
            if self._links.backend == rendezvous.NCCL:
                self._links.work.abort()  # Its launch blocks until the peer has connected.
        self._closed.wait()
        self._links.abort()
