import gc
import os
import random
import sys
from contextlib import suppress

import pytest

import outboard
from outboard import wire
from outboard.errors import WorkerNotInstalledError
from outboard_workers.core.spec import WorkerSpec
from tests.support import TEST_DEVICE, Raw, Served

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Some tests import onnxruntime themselves.


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keeps the garbage collector from walking the frameworks' modules again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="session", autouse=True)
def _isolated_environment(tmp_path_factory):
    """Keeps the developer's own settings, and running workers, out of the tests."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith("OUTBOARD_") and name != "OUTBOARD_LOCAL_LOG":
                patch.delenv(name)
        patch.setenv("OUTBOARD_STATE_DIR", str(tmp_path_factory.mktemp("state")))
        if os.geteuid():  # Tests count a front's descriptors, which only root could otherwise.
            patch.setenv("OUTBOARD_DEBUGGABLE", "1")
        yield


@pytest.fixture(autouse=True)
def _seeded():
    """Gives new models the same weights in each run. Keras takes its seeds from ``random``."""
    random.seed(0)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)


def _is_installed(worker):
    with suppress(WorkerNotInstalledError):
        WorkerSpec.named(worker).check_installed()
        return True
    return False


@pytest.fixture(scope="session")
def workers():
    """All four, or for ``make test-cuda`` those whose frameworks the machine has."""
    names = [
        name for name in wire.WORKERS if not TEST_DEVICE or name == "pytorch" or _is_installed(name)
    ]
    with outboard.local(*names) as client:
        yield client


@pytest.fixture
def ob(workers):
    """Fresh leases on the four shared workers."""
    with workers.new_client() as client:
        yield client


@pytest.fixture
def serve():
    """Starts a worker of the test's own, given the arguments of ``outboard serve``."""
    started = []

    def start(*arguments, **options):
        started.append(Served(*arguments, **options))
        return started[-1]

    yield start
    for each in started:
        each.stop()


@pytest.fixture
def cli_workers(workers, monkeypatch):
    """Points the command line at the shared workers, which spares starting new ones."""
    for name, address in workers.addresses.items():
        monkeypatch.setenv(f"OUTBOARD_{name.upper()}", address)


@pytest.fixture
def raw(workers):
    with Raw(workers.addresses["tflite"]).open() as client:
        yield client


@pytest.fixture(params=["pytorch", "tensorflow", "tflite", "caffe"])
def any_worker(request, ob):
    return getattr(ob, request.param)
