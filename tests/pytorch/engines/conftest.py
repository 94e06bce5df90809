import pytest

from tests.support import Served


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="module")
def worker(folder):
    """It reads its folder only when a test asks it to load a model."""
    served = Served("pytorch", "--models", folder, "--models-poll", "0")
    yield served
    served.stop()


@pytest.fixture
def load(worker, folder):
    """Writes a model's files into the folder, and returns the model once it is served."""

    def load(name, files):
        for relative, content in files.items():
            (path := folder / relative).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        (model := ob.pytorch.published(name)).load()
        return model

    with worker.connect() as ob:
        yield load
