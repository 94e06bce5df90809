import pytest


@pytest.fixture
def pt(_lease):
    _lease.seed(0)
    return _lease


@pytest.fixture(scope="session")
def _lease(workers):
    """One lease for all these tests, since each new one takes seconds to import transformers."""
    with workers.new_client() as client:
        yield client.pytorch
