"""A job that any release left half done goes on as it would have.

Run this module to write the checkpoint of a new format. Those that are there stay as they are.
"""

import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from outboard.pytorch.v1.jobs_pb2 import EpochReport, JobSpec
from outboard.v1.data_set_pb2 import DataSetOptions
from outboard_workers.datasets.runtime.output import Output
from outboard_workers.datasets.runtime.parsing import parse
from outboard_workers.jobs.member_pb2 import Assignment
from outboard_workers.pytorch.jobs import state
from outboard_workers.pytorch.jobs.job import Job
from tests.promises.storing import X
from tests.pytorch.jobs.eager import one_thread

CHECKPOINTS = Path(__file__).parent / "stored/job-checkpoints"
SPEC = JobSpec(
    optimizer={"adamw": {"lr": 0.1}},
    recipe={"scheduler": {"exponential": {"gamma": 0.9}}, "accumulate": 2},
    batch_size=8,
    shards=2,
    threads=1,
    seed=3,
    validation_fraction=0.25,
)
#: All that a job asks of its process.
CONTEXT = SimpleNamespace(
    limits=SimpleNamespace(memory_limit=0),
    handles=SimpleNamespace(make_room=lambda _: None),
    check_cancelled=lambda: None,
)


def new_job(folder):
    x = np.sin(np.arange(32 * X[0].size, dtype=np.float32)).reshape(32, *X.shape[1:])
    np.savez(folder / "data.npz", x=x, y=np.arange(32) % 2)
    (data := folder / "data").mkdir()
    parse(folder / "data.npz", DataSetOptions(), Output(data))
    model = CHECKPOINTS.with_name("0.1.0") / "model.bundle"
    return Job(Assignment(spec=SPEC, model=str(model), data=str(data)), CONTEXT)


def finish_epoch(job):
    """Its training loss and its validation loss."""
    while job.done < job.batches:
        job.step()
    return [job.loss.value, job.end_epoch().metrics.loss]


@pytest.mark.parametrize("folder", sorted(CHECKPOINTS.glob("*")), ids=lambda folder: folder.name)
def test_a_job_goes_on_from_inside_its_epoch(folder, tmp_path):
    with one_thread():
        restored = state.State(job := new_job(tmp_path))
        restored.restore({name: folder / name for name in state.FILES})
        assert (job.epoch, job.done, restored.best.epoch) == (1, 2, 1)
        assert finish_epoch(job) == pytest.approx(np.load(folder / "losses.npy"), rel=1e-3)
        restored.return_to_best()
        assert job.validate().metrics.loss == pytest.approx(restored.best.validation.loss, rel=1e-4)


def test_the_format_that_is_written_today_has_a_checkpoint():
    assert (CHECKPOINTS / str(state.VERSION)).is_dir()


def write(folder, job):
    saved = state.State(job)
    _, loss = finish_epoch(job)
    saved.keep_if_best(EpochReport(epoch=1, step=job.steps, validation={"loss": loss}))
    job.step()
    job.step()
    for name, file in saved.save().items():
        shutil.copyfile(file.path, folder / name)
    np.save(folder / "losses.npy", finish_epoch(job))


if __name__ == "__main__":
    (target := CHECKPOINTS / str(state.VERSION)).mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch:
        write(target, new_job(Path(scratch)))
