import pytest

from tests.jobs.training import Training
from tests.store.conftest import place, s3  # noqa: F401


@pytest.fixture(scope="session")
def training(tmp_path_factory):
    return Training(tmp_path_factory.mktemp("training"))


@pytest.fixture
def name(request, ob):
    """For a job, or as the prefix of several. None stays to take a shared worker's slots."""
    yield (name := request.node.name[:100])
    for status in ob.pytorch.jobs(name):
        ob.pytorch.job(status.name).cancel()
