import pytest

import outboard
from outboard.v1 import worker_pb2
from tests.languages.conftest import TOKEN
from tests.languages.messages import LARGE
from tests.languages.puppet import Puppet, fails
from tests.network import free_port, issue_certificate
from tests.support import Served

INFO = worker_pb2.GetInfoRequest()


class Secured:
    """Two replicas with mutual TLS, whose certificate is for "localhost" and not their address.

    Both advertise the second, so a client that opens a lease on the first is sent astray.
    """

    def __init__(self, folder):
        self.ca, key = issue_certificate(folder, "localhost", "localhost")
        self.cert, self.key = issue_certificate(folder, "client")
        self.stranger, _ = issue_certificate(folder, "stranger", "localhost")
        self.files = {"ca": self.ca, "cert": self.cert, "key": self.key}
        home = f"127.0.0.1:{free_port()}"
        flags = ["--tls-cert", self.ca, "--tls-key", key, "--tls-client-ca", self.cert]
        flags += ["--advertise", home]
        self.workers = [
            Served("tflite", *flags, *more, token=TOKEN) for more in (["--listen", home], [])
        ]
        self.name, self.astray = (w.address.replace("127.0.0.1", "localhost") for w in self.workers)


@pytest.fixture(scope="session")
def secured(tmp_path_factory):
    secured = Secured(tmp_path_factory.mktemp("tls"))
    yield secured
    for worker in secured.workers:
        worker.stop()


@pytest.fixture(scope="session")
def socket_worker():
    with outboard.local("tflite") as ob:
        ob.tflite.info()
        yield ob.addresses["tflite"]


def test_a_wrong_token_is_refused_and_a_broken_one_never_sent(puppet, served):
    address = served["tflite"].address
    with fails("UNAUTHENTICATED"):
        puppet.open(address, token="sesam")
    with fails("UNAUTHENTICATED"):
        puppet.call(INFO, "unleased")
    with fails("INVALID_ARGUMENT", "ASCII"):
        puppet.connect(address, token="sésame")


@pytest.mark.parametrize("address", ["", "localhost", "http://localhost:7703"])
def test_an_address_needs_a_host_and_a_port(puppet, address):
    with fails("INVALID_ARGUMENT", "HOST:PORT"):
        puppet.connect(address)


@pytest.mark.parametrize("name", ["node", "go"])
def test_a_unix_socket_is_an_address(name, socket_worker):
    with Puppet(name) as puppet:
        assert puppet.open(socket_worker).lease_pid


def test_a_lease_moves_to_its_replica_and_checks_the_first_name(puppet, secured):
    puppet.open(secured.name, **secured.files)
    assert puppet.tensor("read", puppet.hold("upload", LARGE)) == LARGE
    with fails("WRONG_REPLICA"):
        puppet.open(secured.astray, **secured.files).call(INFO)


def test_tls_refuses_the_wrong_name_or_authority_and_its_absence(puppet, secured):
    for address, files in [
        (secured.workers[0].address, secured.files),
        (secured.name, secured.files | {"ca": secured.stranger}),
        (secured.name, {"ca": secured.ca}),
        (secured.name, {}),
    ]:
        with fails("WORKER_UNAVAILABLE", "TLS"):
            puppet.open(address, retry_for=1, **files)


def test_unusable_tls_files_are_named_as_the_cause(puppet, secured, tmp_path):
    (tmp_path / "junk").write_text("not a certificate")
    for files in [
        {"ca": tmp_path / "absent"},
        {"ca": tmp_path / "junk"},
        {"ca": secured.ca, "cert": secured.cert},
        secured.files | {"key": tmp_path / "junk"},
    ]:
        with fails("INVALID_ARGUMENT"):
            puppet.open(secured.name, **files)


def test_the_environment_gives_tls_and_a_token_as_windows_saves_them(language, secured, tmp_path):
    variables = {}
    for name, text in {
        "TOKEN_FILE": TOKEN + "\n",
        "TLS_CA": secured.ca.read_text(),
        "TLS_CLIENT_CERT": secured.cert.read_text(),
        "TLS_CLIENT_KEY": secured.key.read_text(),
    }.items():
        variables[f"OUTBOARD_{name}"] = path = tmp_path / name
        path.write_text(text, "utf-8-sig", newline="\r\n")
    with Puppet(language, **variables) as puppet:
        assert puppet.open(secured.name, ttl=5000).lease_pid


def test_only_a_clear_no_turns_tls_off(language, served):
    with Puppet(language, OUTBOARD_TLS="require") as puppet, fails("WORKER_UNAVAILABLE", "TLS"):
        puppet.open(served["tflite"].address, retry_for=1)
