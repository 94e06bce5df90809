"""Whether jobs in the store cost in proportion: each one's share at ten times as many."""

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import outboard
from benchmarks.harness import Row, duration, in_proportion, tcp_worker
from outboard.pytorch import SGD, layers

_FEW = 10


def jobs() -> Iterator[Row]:
    small, large = _cost(_FEW), _cost(10 * _FEW)
    work = f"{10 * _FEW} jobs in the store over {_FEW}"
    for what, few, many in zip(("to submit and run", "to list"), small, large, strict=True):
        detail = f"{duration(many)} against {duration(few)}"
        yield in_proportion(f"{work}, time {what} each", detail, few, many)


def _cost(count: int) -> tuple[float, float]:
    """The seconds to submit them and see them end, and for a new replica to list them."""
    with tempfile.TemporaryDirectory() as folder:
        flags = ("--store", f"{folder}/store")
        np.savez(arrays := Path(folder, "data.npz"), x=np.eye(2, dtype=np.float32), y=np.arange(2))
        with (
            tcp_worker("pytorch", *flags) as worker,
            outboard.connect(pytorch=worker.address, token=worker.token) as ob,
        ):
            ob.pytorch.build(2, [layers.Linear(out_features=2)]).save(model := f"{folder}/m.bundle")
            data, start = ob.pytorch.dataset(arrays), time.perf_counter()
            submitted = [
                ob.pytorch.submit(str(n), model=model, data=data, optimizer=SGD(lr=0.1), epochs=1)
                for n in range(count)
            ]
            assert all(job.wait().state == "succeeded" for job in submitted)
            seconds = time.perf_counter() - start
        with (
            tcp_worker("pytorch", *flags) as worker,
            outboard.connect(pytorch=worker.address, token=worker.token) as ob,
        ):
            start = time.perf_counter()
            assert len(ob.pytorch.jobs()) == count
            return seconds, time.perf_counter() - start
