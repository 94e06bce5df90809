import pytest

from tests.hub.server import TOKEN, HubServer
from tests.support import Served


@pytest.fixture(scope="session")
def hub_server():
    yield (server := HubServer())
    server.close()


@pytest.fixture
def hub(hub_server):
    yield hub_server
    hub_server.down = False
    hub_server.flowing.set()


def hub_variables(server, home):
    return {
        "HF_ENDPOINT": server.endpoint,
        "HF_HOME": str(home),
        "HF_HUB_CACHE": str(home / "hub"),
        "HF_TOKEN": TOKEN,
        "HF_HUB_OFFLINE": "0",
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }


@pytest.fixture(scope="session")
def worker(hub_server, tmp_path_factory):
    """A PyTorch worker whose hub is the tests' own."""
    home = tmp_path_factory.mktemp("huggingface")
    models, store = tmp_path_factory.mktemp("models"), tmp_path_factory.mktemp("store")
    flags = ("--hub", "--models", models, "--models-poll", 0, "--store", store)
    variables = hub_variables(hub_server, home) | {"HF_TOKEN_PATH": str(home / "token")}
    served = Served("pytorch", *flags, env=variables)
    served.home, served.models, served.store = home, models, store
    yield served
    served.stop()


@pytest.fixture
def pytorch(worker):
    with worker.connect() as client:
        yield client.pytorch
