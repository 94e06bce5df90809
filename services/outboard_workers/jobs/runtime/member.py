"""A job, as its process sees it.

A worker that runs jobs has a module ``jobs`` with these functions:

``check(assignment: Assignment, context: Context) -> Plan``
    In a new process, before the job is queued. It raises an OutboardError for any mistake.
``save_base_model(model: Handle, path: Path, context: Context) -> str``
    In a lease. It writes a model for ``check`` and ``run`` to open, and returns its digest.
``run(member: Member, context: Context) -> None``
    It loads the model, calls ``join``, and trains. It returns after ``commit_result``, or after
    a checkpoint when it has been ordered to leave. A member that leaves the result to another waits
    for orders, since that one may die first. An OutboardError fails the job, unless its cause may
    lie with this replica, as a lack of memory does. That costs the job a try, as a crash does.

The front watches over the members, and no clock or heartbeat is needed here. When one joins, leaves
or goes silent, the orders bring a new generation. A member that has lost its place is killed, and
so is every member of a job that has ended, so no call here fails: each waits out a store that is
down. Any thread may call.
"""

import itertools
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from outboard.pytorch.v1.jobs_pb2 import EpochReport
from outboard_workers.jobs import member_pb2 as pb
from outboard_workers.jobs.pipes import Pipes

_REPORT_SECONDS = 0.1


class Member:
    def __init__(self, start: pb.Start, pipes: Pipes) -> None:
        self.assignment = start.assignment
        #: Its name in ``orders.members``.
        self.id = start.member
        #: The advertised address, and the only one to listen on. Empty if the job has one replica.
        self.host = start.host
        #: The latest, which is replaced and never changed. Reading it costs nothing.
        self.orders = start.orders
        self._pipes = pipes
        self._ids = itertools.count(1)
        self._replies: dict[int, pb.Reply] = {}
        self._received = threading.Condition()
        self._reported_at = 0.0
        self._losses: list[float] = []
        threading.Thread(target=self._receive, name="front", daemon=True).start()

    def join(self) -> pb.Orders:
        """Enter a new generation. The others train on until then, so load everything first."""
        return self._ask(pb.Request(join=pb.Nothing())).orders

    def wait_for(self, wanted: Callable[[pb.Orders], bool], timeout: float | None = None) -> bool:
        with self._received:
            return self._received.wait_for(lambda: wanted(self.orders), timeout)

    def regroup(self, generation: int, cause: str) -> pb.Orders:
        """End a generation whose group has failed, or could not be formed, unless it has ended.

        If a whole generation passed with no step, every member but the oldest gives up its place
        for a while. So the job goes on across a cut link.
        """
        regroup = pb.Regroup(generation=generation, cause=cause)
        return self._ask(pb.Request(regroup=regroup)).orders

    def rendezvous(self, generation: int) -> pb.Rendezvous:
        """The state, whose signature the front has checked. It starts empty, at version 0.

        If the generation has ended, the answer names a later one.
        """
        return self._ask(pb.Request(get_rendezvous=pb.Rendezvous(generation=generation))).rendezvous

    def swap_rendezvous(
        self, generation: int, version: int, state: bytes
    ) -> tuple[pb.Rendezvous, bool]:
        """Replace the state if it is still at that version. Returns it, and whether this did."""
        wanted = pb.Rendezvous(generation=generation, version=version, state=state)
        reply = self._ask(pb.Request(set_rendezvous=wanted))
        return reply.rendezvous, reply.swapped

    def report(self, step: int, epoch: int, loss: float, lr: float) -> None:
        """Every member calls it after every step. It sends the mean loss a few times a second."""
        self._losses.append(loss)
        if (now := time.monotonic()) >= self._reported_at + _REPORT_SECONDS:
            mean = sum(self._losses) / len(self._losses)
            self._reported_at, self._losses = now, []
            progress = pb.Progress(step=step, epoch=epoch, loss=mean, lr=lr)
            self._pipes.send(pb.Request(progress=progress))

    def report_epoch(self, report: EpochReport, best: bool) -> None:
        """Every member calls it, with the confusion matrix. The front keeps the history."""
        self._pipes.send(pb.Request(epoch=pb.Epoch(report=report, best=best)))

    def fetch_checkpoint(self) -> Path | None:
        """A folder with the files of the last checkpoint, which is the caller's to delete."""
        folder = self._ask(pb.Request(fetch_checkpoint=pb.Nothing())).folder
        return Path(folder) if folder else None

    def commit_checkpoint(self, progress: pb.Progress, files: Mapping[str, Path]) -> None:
        """Returns when it is durable, or a later one is. Call it on a thread to train meanwhile.

        A file that the last checkpoint has too, such as the best weights, is not sent again.
        """
        paths = {name: str(path) for name, path in files.items()}
        self._ask(pb.Request(checkpoint=pb.Commit(progress=progress, files=paths)))

    def commit_result(self, progress: pb.Progress, bundle: Path, weights: Path) -> None:
        """The first to be committed is the job's, and the front publishes it."""
        paths = {"bundle": str(bundle), "safetensors": str(weights)}
        self._ask(pb.Request(result=pb.Commit(progress=progress, files=paths)))

    def _ask(self, request: pb.Request) -> pb.Reply:
        request.id = next(self._ids)
        self._pipes.send(request)
        with self._received:
            self._received.wait_for(lambda: request.id in self._replies)
            return self._replies.pop(request.id)

    def _receive(self) -> None:
        while True:
            reply = pb.Reply.FromString(self._pipes.receive())
            with self._received:
                self.orders = reply.orders
                if reply.id:
                    self._replies[reply.id] = reply
                self._received.notify_all()
