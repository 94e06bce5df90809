import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support import shared


class Shelf:
    """A folder of TFLite models, which load in a moment."""

    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()

    def put(self, relative, model="hello_world_float"):
        (path := self.folder / relative).parent.mkdir(parents=True, exist_ok=True)
        staged = self.folder / ".staged"
        if isinstance(model, bytes):
            staged.write_bytes(model)
        else:
            shutil.copyfile(shared(f"tflite/models/{model}.tflite"), staged)
        staged.replace(path)


@pytest.fixture
def shelf(tmp_path):
    return Shelf(tmp_path / "models")


@pytest.fixture
def threads():
    with ThreadPoolExecutor(16) as pool:
        yield pool


@pytest.fixture
def name(ob, request):
    """A name to publish under, which is removed afterwards from the shared workers."""
    yield request.node.name
    for worker in (ob.pytorch, ob.tensorflow, ob.tflite, ob.caffe):
        if any(each.name == request.node.name for each in worker.published_models()):
            worker.published(request.node.name).remove()


def instances(worker):
    """The runtime processes of a worker, oldest first."""
    family = [p for p in worker.descendants() if p.ppid() != worker.process.pid]
    return [p for p in sorted(family, key=psutil.Process.create_time) if p.status() != "zombie"]


def states(worker_client):
    return {(m.name, m.version): (m.state, m.reason) for m in worker_client.published_models()}


def descriptors(worker):
    return len(os.listdir(f"/proc/{worker.process.pid}/fd"))  # noqa: PTH208
