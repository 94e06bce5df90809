import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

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
    started = {}
    for process in worker.descendants():
        with suppress(psutil.NoSuchProcess):  # It may end at any moment.
            if process.ppid() != worker.process.pid and process.status() != "zombie":
                started[process] = process.create_time()
    return sorted(started, key=started.get)


def states(worker_client):
    return {(m.name, m.version): (m.state, m.reason) for m in worker_client.published_models()}


def descriptors(worker):
    return len(os.listdir(f"/proc/{worker.process.pid}/fd"))  # noqa: PTH208
