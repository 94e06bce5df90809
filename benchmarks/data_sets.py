"""Whether a data set's rows cost in proportion: each one's share at ten times as many."""

import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np
import psutil

import outboard
from benchmarks.harness import Row, growth, tcp_worker

_FEW = 100_000


def rows() -> Iterator[Row]:
    with (
        tempfile.TemporaryDirectory() as folder,
        tcp_worker("pytorch", "--store", f"{folder}/store") as worker,
        outboard.connect(pytorch=worker.address, token=worker.token) as ob,
    ):
        files = [_table(Path(folder, f"{count}.csv"), count) for count in (_FEW, 10 * _FEW)]
        small, large = (np.median([_cost(ob, file) for _ in range(3)], 0) for file in files)
    work = f"{10 * _FEW:,} rows of a data set over {_FEW:,}"
    yield from growth(work, small, large)


def _table(path: Path, count: int) -> Path:
    """Eight numbers, a category and a label."""
    values = np.random.default_rng(0).normal(size=(count, 10))
    formats = ["%.4f"] * 8 + ["plan%d", "class%d"]
    np.savetxt(path, values, formats, ",", header=",".join([*"abcdefghi", "label"]), comments="")
    return path


def _cost(client: outboard.Client, file: Path) -> tuple[float, int]:
    """The seconds to send, parse and store it, and the most that a new lease gained meanwhile."""
    with client.new_client() as ob, ThreadPoolExecutor(1) as thread:
        ob.pytorch.dataset(b"a,label\n1,x\n")  # Its imports are then done.
        lease = psutil.Process(ob.pytorch.info().lease_pid)
        peak = before = lease.memory_info().rss
        start, sending = time.perf_counter(), thread.submit(ob.pytorch.dataset, file)
        while not wait([sending], 0.02).done:
            peak = max(peak, lease.memory_info().rss)
        seconds = time.perf_counter() - start
        sending.result().delete()
        return seconds, peak - before
