"""Jobs, against the plain loop in this process and against DDP under torchrun."""

import itertools
import os
import secrets
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
import torch

import outboard
from benchmarks import plain_training, torch_rpc
from benchmarks.harness import Row, duration
from outboard._client.launch import launcher
from outboard.pytorch import Job, JobStatus

_MODELS = ("MLP", "ResNet-18")
_ROUNDS, _SECONDS = 3, 6
_ENDLESS = 10_000_000


class _Replicas(ExitStack):
    def __init__(self, count: int) -> None:
        super().__init__()
        self._folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self._numbers = itertools.count()
        token = secrets.token_hex(16)
        flags = ["--listen=127.0.0.1:0", f"--store={self._folder / 'store'}"]
        log = self.enter_context((self._folder / "log").open("wb"))
        environment = {**os.environ, "OUTBOARD_TOKEN": token}
        self.processes = [
            launcher.WorkerProcess("pytorch", flags, environment, log) for _ in range(count)
        ]
        self.callback(launcher.stop_all, self.processes)
        self.workers = [
            self.enter_context(outboard.connect(pytorch=each.await_address(), token=token)).pytorch
            for each in self.processes
        ]

    def prepare(self, name: str) -> None:
        module, x, y = plain_training.work(name)
        outboard.pytorch.export(module, x[:2], self._folder / "model.bundle")
        np.savez(self._folder / "data.npz", x=x.numpy(), y=y.numpy())
        self._data = self.workers[0].dataset(self._folder / "data.npz").id

    @contextmanager
    def training(self) -> Iterator[Job]:
        """A job that every replica has joined."""
        size = len(self.workers)
        job = self.workers[0].submit(
            f"job-{next(self._numbers)}",
            model=self._folder / "model.bundle",
            data=self._data,
            optimizer=outboard.pytorch.SGD(lr=torch_rpc.RATE, momentum=0.9),
            epochs=_ENDLESS,
            batch_size=plain_training.BATCH_SIZE,
            replicas=size,
            threads=1,
        )
        try:
            _await_steps(job, size)
            yield job
        finally:
            self.workers[0].job(job.name).cancel()
            time.sleep(2)  # Until every replica has ended its process.


class _SeenError(Exception):
    pass


def _watch_until(job: Job, condition: Callable[[JobStatus], object]) -> None:
    def look(status: JobStatus) -> None:
        assert not status.ended, status
        if condition(status):
            raise _SeenError

    with suppress(_SeenError):
        job.watch(look)


def _await_steps(job: Job, replicas: int) -> None:
    """Until this many have trained together. One report may be of a step from before."""
    steps: set[int] = set()

    def has_trained(status: JobStatus) -> bool:
        if status.replicas == replicas:
            steps.add(status.step)
        return len(steps) > 2

    _watch_until(job, has_trained)


def _pace(replicas: _Replicas) -> float:
    """Steps a second, with the checkpoints and reports of a job that is being watched."""
    seen: dict[int, float] = {}

    def is_enough(status: JobStatus) -> bool:
        seen.setdefault(status.step, time.perf_counter())
        return len(seen) > 3 and seen[status.step] - min(seen.values()) > _SECONDS

    with replicas.training() as job:
        _watch_until(job, is_enough)
    del seen[min(seen)]  # That one was not new.
    return statistics.linear_regression(list(seen.values()), list(seen)).slope


def _ddp_pace(name: str) -> float:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    meeting = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    done = subprocess.run(
        [*torchrun, *meeting, "-m", "benchmarks.plain_training", name, str(_SECONDS)],
        env={**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        check=True,
    )
    return float(done.stdout)


def _in_turns(*contenders: Callable[[], float]) -> list[float]:
    rounds = [[each() for each in contenders] for _ in range(_ROUNDS)]
    return [statistics.median(paces) for paces in zip(*rounds, strict=True)]


def job() -> Iterator[Row]:
    torch.set_num_threads(1)
    with _Replicas(1) as replicas:
        for name in _MODELS:
            replicas.prepare(name)
            next(loop := plain_training.steps(*plain_training.work(name)))
            ours, plain = _in_turns(
                lambda: _pace(replicas),
                lambda: plain_training.pace(loop, _SECONDS),
            )
            detail = f"{duration(1 / ours)} a step against {duration(1 / plain)}"
            work = f"{name} job on one replica, time over the plain loop"
            yield Row(work, detail, plain / ours, "at most", 1.05)


def replicas() -> Iterator[Row]:
    with _Replicas(2) as two:
        for name in _MODELS:
            two.prepare(name)
            ours, ddp = _in_turns(lambda: _pace(two), lambda: _ddp_pace(name))  # noqa: B023
            detail = f"{duration(1 / ours)} a step against {duration(1 / ddp)}"
            work = f"{name} job on two replicas, throughput over DDP under torchrun"
            yield Row(work, detail, ours / ddp, "at least", 0.9)


def recovery() -> Iterator[Row]:
    with _Replicas(3) as three:
        three.prepare("MLP")
        with three.training() as job:
            fronts = [psutil.Process(each.process.pid) for each in three.processes]
            trees = [[each, *each.children(recursive=True)] for each in fronts]
            # Rank 0 has the TCPStore, and so the most connections.
            counts = [max(len(each.net_connections()) for each in tree[1:]) for tree in trees]
            victim = counts.index(max(counts))
            start = time.perf_counter()
            for process in trees[victim]:
                process.kill()
            del three.workers[victim]
            _await_steps(three.workers[0].job(job.name), 2)
            seconds = time.perf_counter() - start
    detail = "its whole replica, of three"
    yield Row("Seconds to train again after rank 0 is killed", detail, seconds, "at most", 10)
