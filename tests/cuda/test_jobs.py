"""Jobs."""

from contextlib import suppress

import numpy as np
import psutil
import pytest
import safetensors.numpy
import torch
from torch.nn import functional

import outboard
from outboard.pytorch import SGD, AdamW
from tests.cuda.conftest import (
    DEVICE,
    ON_GPU,
    Asserting,
    assert_close_weights,
    mlp,
    needs_gpu,
    rows,
)
from tests.jobs.training import ENDLESS, when
from tests.pytorch.conftest import exported
from tests.pytorch.jobs import eager
from tests.pytorch.tasks import tiny
from tests.support import eventually

pytestmark = [pytest.mark.large, pytest.mark.filterwarnings("ignore:the job ")]
ON = str(DEVICE)
X, Y = rows(32)


@pytest.fixture
def submit(fragile, tmp_path):
    outboard.pytorch.export(mlp(), X, bundle := tmp_path / "net.bundle")

    def submit(name, x=X, y=Y, model=None, **given):
        np.savez(tmp_path / "data.npz", x=x, y=y)
        data = fragile.pytorch.dataset(tmp_path / "data.npz")
        given = {"optimizer": SGD(lr=0.001), "batch_size": 8, "threads": 1, **given}
        return fragile.pytorch.submit(
            name, model=model or fragile.pytorch.load(bundle, device=ON), data=data, **given
        )

    return submit


def weights_of(job, folder):
    assert (status := job.wait()).state == "succeeded", status.error
    job.save_weights(path := folder / "weights.safetensors")
    return safetensors.numpy.load_file(path)


def test_a_leases_model_trains_and_is_served_where_it_was(fragile, submit, tmp_path):
    job, twin = submit("plain", epochs=2, publish="trained"), mlp().to(DEVICE)
    optimizer = torch.optim.SGD(twin.parameters(), 0.001)
    for batch in (batch for epoch in range(2) for batch in eager.batches(32, 8, epoch)):
        functional.cross_entropy(twin(X[batch].to(DEVICE)), Y[batch].to(DEVICE)).backward()
        optimizer.step(), optimizer.zero_grad()
    assert_close_weights(weights_of(job, tmp_path), twin)
    device = fragile.pytorch.published("trained").info().properties["device"]
    assert device == job.status().spec.options.device == (ON if ON_GPU else "auto")


def test_the_loss_scale_survives_a_restart(fragile_worker, submit, tmp_path):
    """A scale that began again would leave out more updates, and the weights would differ."""
    options = {"y": 40 * X[:, :3], "loss": "mse", "autocast": "float16", "shards": 2}
    options |= {"optimizer": SGD(lr=1e-5), "batch_size": len(X)}  # An epoch is then a step.
    job = submit("killed", epochs=ENDLESS, checkpoint_seconds=0.01, **options)
    when(job, lambda status: status.checkpoint_step > 20)
    pid = fragile_worker.logged(r"the job 'killed' runs in process (\d+)")
    psutil.Process(int(pid)).kill()
    eventually(lambda: fragile_worker.log.count("the job 'killed' runs in") == 2, 120)
    resumed = job.status().checkpoint_step
    when(job, lambda status: status.checkpoint_step > resumed + 20)
    job.stop()
    got = weights_of(job, tmp_path)
    wanted = weights_of(submit("calm", epochs=job.status().step, **options), tmp_path)
    torch.testing.assert_close(got, wanted, rtol=0, atol=1e-4 if ON_GPU else 0)
    assert not np.array_equal(got["0.weight"], mlp()[0].weight.detach())


def test_a_device_side_assert_is_a_crash_that_names_its_cause(submit):
    x = torch.cat([X, X - 1000])  # Past the rows that are tried before it is queued.
    options = {"model": exported(Asserting(), X), "device": ON, "shuffle": False}
    job = submit("asserting", x, torch.cat([Y, Y]), **options)
    error = eventually(lambda: job.status().error, 120)
    assert (error.reason, "device-side assert" in error.message) == ("RUNTIME_CRASHED", True)
    with suppress(outboard.OutboardError):  # It may have failed for good by now.
        job.cancel()


def tickets(worker, folder):
    lines = (f"{'refund' if n % 2 else 'late parcel'} {n},c{n % 2}\n" for n in range(64))
    data = worker.dataset(("text,label\n" + "".join(lines)).encode(), text="text")
    return data, tiny.text_model(folder / "base"), ["late parcel 3", "refund 4"]


def pictures(worker, folder):
    files = [tiny.picture(seed=n) for n in range(2)]
    for n in range(32):
        (path := folder / f"pictures/c{n % 2}/{n}.png").parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(files[n % 2])
    return worker.dataset(folder / "pictures"), tiny.image_classifier(folder / "base"), files


@pytest.mark.cuda
@needs_gpu
@pytest.mark.parametrize(
    ("make", "given"),
    [(tickets, {"autocast": "bfloat16", "lora": 2}), (pictures, {"autocast": "float16"})],
)
def test_a_pretrained_model_is_tuned_and_served_from_raw_input(fragile, tmp_path, make, given):
    (data, base, examples), name = make(fragile.pytorch, tmp_path), make.__name__
    given = given | {"device": ON, "optimizer": AdamW(lr=0.01), "epochs": 30, "patience": 0}
    status = fragile.pytorch.submit(name, model=base, data=data, publish=name, **given).wait()
    assert (status.state, status.error) == ("succeeded", None)
    served = fragile.pytorch.published(name)
    assert served.info().properties["device"] == ON
    assert served.run(examples)["scores"].argmax(axis=1).tolist() == [0, 1]
