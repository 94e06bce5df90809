"""Timing, and the processes that benchmarks talk to."""

import importlib
import os
import secrets
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import grpc
import psutil

from outboard._client.launch import launcher
from outboard._client.transport.connection import Endpoint
from outboard.wire.methods import method_for
from outboard.wire.tensors import Array


@dataclass(frozen=True)
class Row:
    work: str
    #: The measurements that the value comes from.
    detail: str
    value: float
    bound: Literal["at most", "at least", ""] = ""
    target: float = 0

    @property
    def met(self) -> bool:
        return self.value <= self.target if self.bound == "at most" else self.value >= self.target


def measure(module: str, group: str) -> list[Row]:
    return list(getattr(importlib.import_module(f"benchmarks.{module}"), group)())


def race(*contenders: Callable[[], object], rounds: int, calls: int = 1) -> list[float]:
    """Each contender's median seconds a call. They take turns, so that noise falls on all alike."""
    samples: list[list[float]] = [[] for _ in contenders]
    for warmed_up in range(rounds + 1):
        for contender, times in zip(contenders, samples, strict=True):
            for _ in range(calls):
                start = time.perf_counter()
                contender()
                if warmed_up:
                    times.append(time.perf_counter() - start)
    return [statistics.median(times) for times in samples]


def proportional_bytes(leader: psutil.Process) -> int:
    """The memory of a process and its descendants. Pages that they share are counted once."""
    return sum(each.memory_full_info().pss for each in [leader, *leader.children(recursive=True)])


def in_proportion(work: str, detail: str, small: float, large: float) -> Row:
    """From the cost of some work, and that of ten times as much."""
    return Row(work, detail, large / small / 10, "at most", 1.5)


def growth(work: str, small: Array, large: Array) -> Iterator[Row]:
    """From the seconds and the bytes of some work, and those of ten times as much."""
    details = {
        "time": f"{duration(large[0])} against {duration(small[0])}",
        "memory": f"{large[1] / 1e6:.0f} against {small[1] / 1e6:.0f} MB",
    }
    for at, (what, detail) in enumerate(details.items()):
        yield in_proportion(f"{work}, {what} for each", detail, small[at], large[at])


def duration(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{seconds * 1e6:.0f} us"
    return f"{seconds * 1e3:.3g} ms" if seconds < 1 else f"{seconds:.2f} s"


@contextmanager
def tcp_worker(name: str, *flags: str) -> Iterator[Endpoint]:
    """A worker as it is deployed: on TCP, with a token."""
    token = secrets.token_hex(16)
    with open(os.devnull, "wb") as log:  # noqa: PTH123
        process = launcher.WorkerProcess(
            name,
            ["--listen=127.0.0.1:0", "--debuggable", *flags],
            {**os.environ, "OUTBOARD_TOKEN": token},
            log,
        )
    try:
        yield Endpoint(process.await_address(), token)
    finally:
        launcher.stop_all([process])


@contextmanager
def peer(kind: str, *arguments: str) -> Iterator[int]:
    """The port of one of the servers in ``peers``."""
    command = [sys.executable, "-m", "benchmarks.peers", kind, *arguments]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout
        yield int(process.stdout.readline())


def stub(channel: grpc.Channel, request: Any) -> Any:
    method = method_for(request)
    return channel.unary_unary(method.path, request.SerializeToString, method.response.FromString)
