"""Jobs of any format open, and go on. ``stored/jobs`` has a store of each.

Run this module to write that of a new format. Those that are there are never written again.
"""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest

import outboard
from outboard_workers.jobs.front.storage import FORMAT, Storage
from outboard_workers.store import records
from outboard_workers.store.objects import open_store
from tests.jobs.training import ENDLESS, STEPS_IN_EPOCH, Training, when

STORES = Path(__file__).parent / "stored/jobs"


def write(folder):
    """One job has its result, and one was handed over in the middle."""
    import torch.fx.config

    torch.fx.config.do_not_emit_stack_traces = True  # They name the paths of a machine.
    with tempfile.TemporaryDirectory() as inputs:
        training = Training(Path(inputs))
        with outboard.local("pytorch", store=folder / "store") as ob:
            (done := training.submit(ob.pytorch, "done", validation=0.2)).wait()
            done.save(bundle := Path(inputs, "done.bundle"))
            (logits,) = ob.pytorch.load(bundle).run(x := training.x[:4]).values()
            np.savez(folder / "expected.npz", x=x, logits=logits)
            given = {"epochs": ENDLESS, "validation": 0.2, "publish": "tuned"}
            when(training.submit(ob.pytorch, "paused", **given), lambda s: s.step > STEPS_IN_EPOCH)
    records._KEEP_SECONDS = 0
    Storage(open_store(str(folder / "store")), "pytorch").sweep()


@pytest.mark.large
@pytest.mark.parametrize("folder", sorted(STORES.iterdir()), ids=lambda folder: folder.name)
def test_a_result_is_whole_and_an_unfinished_job_goes_on(folder, tmp_path):
    store = shutil.copytree(folder / "store", tmp_path / "store")
    before = Storage(open_store(str(store)), "pytorch").record("paused").poll().status
    with outboard.local("pytorch", store=store) as ob, np.load(folder / "expected.npz") as expected:
        (done := ob.pytorch.job("done")).save(tmp_path / "done.bundle")
        (logits,) = ob.pytorch.load(tmp_path / "done.bundle").run(expected["x"]).values()
        assert logits == pytest.approx(expected["logits"], abs=1e-5)
        assert [each.epoch for each in done.status().history] == [1, 2, 3]

        paused = ob.pytorch.job("paused")
        resumed = when(paused, lambda status: status.step > before.checkpoint_step > 0)
        assert resumed.history[0].loss == before.history[0].loss
        paused.stop()
        assert (paused.wait().published_version, paused.status().crashes) == (1, 0)


def test_the_format_that_is_written_today_has_a_store():
    assert (STORES / str(FORMAT)).is_dir()


if __name__ == "__main__":
    (target := STORES / str(FORMAT)).mkdir()
    write(target)
