import pytest

from tests.support import Raw


@pytest.fixture
def raw(workers):
    with Raw(workers.addresses["tflite"]).open() as client:
        yield client


@pytest.fixture(params=["pytorch", "tensorflow", "tflite", "caffe"])
def any_worker(request, ob):
    return getattr(ob, request.param)
