"""A cluster on each kind of store, and a job whose undisturbed result is known."""

import pytest

from tests.jobs.cluster import Cluster
from tests.jobs.training import Training, weights_of
from tests.store.conftest import Bucket, Folder, s3  # noqa: F401


@pytest.fixture(scope="module", params=["folder", "s3"])
def cluster(request, tmp_path_factory):
    if request.param == "folder":
        place = Folder(tmp_path_factory.mktemp("cluster") / "store")
    else:
        place = Bucket(request.getfixturevalue("s3"))
    with Cluster(place) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def training(tmp_path_factory):
    return Training(tmp_path_factory.mktemp("training"))


@pytest.fixture(scope="session")
def undisturbed(training, tmp_path_factory):
    """The weights of a job with these arguments that ran alone, and to which nothing happened."""
    known = {}

    def weights(client, **arguments):
        if (key := repr(sorted(arguments.items()))) not in known:
            job = training.submit(client, f"undisturbed-{len(known)}", **arguments)
            assert job.wait().state == "succeeded"
            known[key] = weights_of(job)
        return known[key]

    return weights
