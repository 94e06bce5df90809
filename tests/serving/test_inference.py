"""The way in to published models, with no server and no transport."""

from types import SimpleNamespace

import pytest

from outboard.v1.lease_pb2 import Quota
from outboard.v1.tensor_pb2 import DATA_TYPE_FLOAT32
from outboard.wire import tensors
from outboard_workers.core.front.auth import Access
from outboard_workers.core.front.budget import MemoryBudget
from outboard_workers.core.front.process import Host
from outboard_workers.core.front.spawner import Spawner
from outboard_workers.core.settings import Settings
from outboard_workers.hub import Hub
from outboard_workers.serving.front.folder import Folder
from outboard_workers.serving.front.inference import Inference
from outboard_workers.serving.front.messages import Header, Input, Request
from outboard_workers.serving.front.repository import Repository
from outboard_workers.serving.front.stored import Stored
from outboard_workers.serving.shared_memory import Regions
from outboard_workers.store.objects import temporary_store
from outboard_workers.tflite import SPEC
from tests.serving.test_repository import X, direct
from tests.support import fails


@pytest.fixture
def inference(shelf, tmp_path):
    shelf.put("sine/3/model.tflite")
    (scratch := tmp_path / "scratch").mkdir()
    settings = Settings(no_token=True)
    spawner = Spawner(SPEC, settings.runtime_variables(), scratch, lambda: None)
    spawner.start()
    host = Host(spawner, scratch, call_grace=30, shares_memory=False, budget=MemoryBudget(scratch))
    stored = Stored(temporary_store(scratch), SPEC.name)
    repository = Repository(
        Folder(shelf.folder, SPEC, Hub(False)), stored, 0, SPEC, host, Quota(), lambda: None
    )
    repository.start(0, 1)
    yield Inference(repository, Regions(False, set), Access(settings))
    repository.close()
    spawner.stop()


def test_a_request_and_a_caller_give_outputs(inference):
    def infer(x, read, waiting=True):
        header = Header("sine", "", (Input("", DATA_TYPE_FLOAT32, x.shape, None),), (), ())
        caller = SimpleNamespace(is_active=lambda: waiting)
        return inference.infer(Request(header, [x.tobytes()]), caller, read)

    def arrays(response):
        assert (response.model, response.version) == ("sine", 3)
        return [
            tensors.decode(each.dtype, each.shape, response.memory[each.start : each.end]).copy()
            for each in response.outputs
        ]

    with fails("INVALID_ARGUMENT", "must have shape"):
        infer(X.ravel(), arrays)
    with fails("CANCELLED"):
        infer(X, arrays, waiting=False)
    with fails("INTERNAL", "ZeroDivisionError"):
        infer(X, lambda _: 1 / 0)
    for x in (X, 2 * X):
        assert infer(x, arrays) == [direct("hello_world_float", x)]
