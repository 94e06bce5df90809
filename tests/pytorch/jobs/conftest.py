import numpy as np
import pytest

from tests.jobs.conftest import name  # noqa: F401


@pytest.fixture
def arrays(ob, tmp_path):
    """Makes a data set of them."""

    def upload(**named):
        np.savez(path := tmp_path / "data.npz", **{n: np.asarray(a) for n, a in named.items()})
        return ob.pytorch.dataset(path)

    return upload


@pytest.fixture
def train(ob, name):  # noqa: F811
    """Runs a job to its end, on one thread."""

    def run(**given):
        job = ob.pytorch.submit(f"{name}-{len(ob.pytorch.jobs(name))}", threads=1, **given)
        assert (status := job.wait()).state == "succeeded", status.error
        return job

    return run
