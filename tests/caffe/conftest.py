import pytest


@pytest.fixture(scope="module")
def caffe(workers):
    """One lease for a whole module, whose tests leave nothing in it that another could see."""
    with workers.new_client() as client:
        yield client.caffe
