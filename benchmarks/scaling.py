"""Whether time and memory grow in proportion: the cost of each unit at ten times the size."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack

import numpy as np
import psutil

import outboard
from benchmarks.harness import Row, duration, growth, proportional_bytes, tcp_worker

#: Makes that many of something, which last as long as the stack.
Grow = Callable[[outboard.Client, ExitStack, int], object]


def _payload(ob: outboard.Client, stack: ExitStack, mebibytes: int) -> None:
    stack.enter_context(ob.tflite.tensor(_ONES[: mebibytes << 20]))


def _handles(ob: outboard.Client, stack: ExitStack, count: int) -> None:
    with ob.tflite.batch() as batch:
        steps = [batch.add(ob.tflite.zeros, 16) for _ in range(count)]
    stack.callback(steps.clear)


def _leases(ob: outboard.Client, stack: ExitStack, count: int) -> None:
    for _ in range(count):
        stack.enter_context(ob.new_client()).tflite.zeros(16)


_ONES = np.ones(640 << 20, np.uint8)


def scaling() -> Iterator[Row]:
    cases: list[tuple[str, Grow, int]] = [
        ("MiB uploaded", _payload, 64),
        ("handles", _handles, 10_000),
        ("leases", _leases, 6),
    ]
    for unit, grow, few in cases:
        small, large = (np.median([_cost(grow, n) for _ in range(3)], 0) for n in (few, 10 * few))
        work = f"{10 * few:,} {unit} over {few:,}"
        yield from growth(work, small, large)
    small, large = (np.median([_fill(n) for _ in range(3)]) for n in (64, 640))
    detail = f"{duration(large)} against {duration(small)}"
    yield Row(
        "Floor: 640 MiB of new memory filled over 64, time for each", detail, large / small / 10
    )


def _fill(mebibytes: int) -> float:
    """Seconds, with no transfer, after a pause like a new worker's start."""
    time.sleep(1)
    start = time.perf_counter()
    np.ones(mebibytes << 20, np.uint8)
    return time.perf_counter() - start


def _cost(grow: Grow, count: int) -> tuple[float, int]:
    """Seconds, and the bytes that a new worker gained."""
    with (
        tcp_worker("tflite") as worker,
        outboard.connect(tflite=worker.address, token=worker.token) as ob,
        ExitStack() as stack,
    ):
        _payload(ob, stack, 8)  # Its buffers are then as large as they get.
        front = psutil.Process(ob.tflite.status().front_pid)
        before, start = proportional_bytes(front), time.perf_counter()
        grow(ob, stack, count)
        return time.perf_counter() - start, proportional_bytes(front) - before
