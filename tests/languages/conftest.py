from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from outboard.wire import WORKERS
from tests.faults.relay import Relay
from tests.hub.conftest import hub_variables
from tests.hub.server import HubServer
from tests.languages.puppet import LANGUAGES, Puppet
from tests.languages.scenarios.files import make_files
from tests.support import Served

pytest.register_assert_rewrite("tests.languages.scenarios.python")

TOKEN = "sesame"


@pytest.fixture(scope="session")
def hub():
    with closing(HubServer()) as server:
        yield server


@pytest.fixture(scope="session")
def served(hub, tmp_path_factory):
    """The four workers, on TCP with a token. A long drain makes their heartbeats rare."""

    home = tmp_path_factory.mktemp("huggingface")
    environment = hub_variables(hub, home) | {"HF_TOKEN_PATH": str(home / "token")}

    def start(name):
        flags = ["--drain-seconds", 9000, "--lease-ttl", 3000, *["--hub"] * (name == "pytorch")]
        return Served(name, *flags, env=environment, token=TOKEN)

    with ThreadPoolExecutor() as threads:
        workers = dict(zip(WORKERS, threads.map(start, WORKERS), strict=True))
        yield workers
        list(threads.map(Served.stop, workers.values()))


@pytest.fixture(scope="session")
def variables(served):
    addresses = {f"OUTBOARD_{name.upper()}": worker.address for name, worker in served.items()}
    return {**addresses, "OUTBOARD_TOKEN": TOKEN}


@pytest.fixture(scope="session")
def files(served, tmp_path_factory):
    make_files(served, folder := tmp_path_factory.mktemp("files"))
    return folder


@pytest.fixture(scope="session", params=LANGUAGES)
def language(request):
    return request.param


@pytest.fixture(scope="session")
def _running(language):
    with Puppet(language, OUTBOARD_TOKEN=TOKEN) as puppet:
        yield puppet


@pytest.fixture
def puppet(_running):
    yield _running
    _running.disconnect()


@pytest.fixture
def leased(puppet, served):
    """A puppet with a lease on a light worker."""
    return puppet.open(served["tflite"].address)


@pytest.fixture
def torch(puppet, served):
    return puppet.open(served["pytorch"].address)


@pytest.fixture
def relay_to():
    relays = []

    def start(worker):
        relays.append(Relay(worker.address))
        return relays[-1]

    yield start
    for each in relays:
        each.close()


@pytest.fixture
def relay(relay_to, served, puppet):
    """The network under ``puppet``, which has a lease on a light worker."""
    relay = relay_to(served["tflite"])
    puppet.open(relay.address)
    yield relay
    puppet.disconnect()
