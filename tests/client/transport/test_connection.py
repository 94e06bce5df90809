"""Finding a worker, and staying in touch with it."""

import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import pytest

import outboard
from outboard.v1 import lease_pb2
from tests.faults.relay import Relay
from tests.support import Raw, fails, refused


@pytest.fixture
def relay(workers):
    with Relay(workers.addresses["tflite"]) as relay:
        yield relay


def serve_names(server, address):
    """Answers every query for an IPv4 address with ``address[0]``."""
    with suppress(OSError):
        while len((received := server.recvfrom(512))[0]) > 12:
            query, peer = received
            question = query[12 : query.index(0, 12) + 5]
            count = question.endswith(b"\0\1\0\1")
            answer = struct.pack(">3HIH4s", 0xC00C, 1, 1, 0, 4, socket.inet_aton(address[0]))
            counts = struct.pack(">5H", 0x8180, 1, count, 0, 0)
            server.sendto(query[:2] + counts + question + answer * count, peer)


def test_a_name_is_looked_up_again_within_the_retries(relay, monkeypatch):
    monkeypatch.setenv("no_grpc_proxy", "models.test")
    address = ["127.0.0.2"]
    with socket.socket(type=socket.SOCK_DGRAM) as names, socket.socket() as gone:
        names.bind(("127.0.0.1", 0))
        gone.bind((address[0], relay.port))
        threading.Thread(target=serve_names, args=(names, address), daemon=True).start()
        target = f"dns://127.0.0.1:{names.getsockname()[1]}/models.test:{relay.port}"
        with outboard.connect(tflite=target, options=outboard.Options(retry_for=20)) as ob:
            with fails("WORKER_UNAVAILABLE"), outboard.deadline(1):
                ob.tflite.status()
            address[0] = "127.0.0.1"
            assert ob.tflite.status().ready


def test_a_lease_whose_grant_was_lost_is_not_opened_twice(serve):
    worker = serve("tflite", "--max-leases", 1)
    with Relay(worker.address) as relay, outboard.connect(tflite=relay.address) as ob:
        relay.lose_reply()
        assert ob.tflite.tensor([1]).numpy() == [1]
        assert relay.faults == 1
    with Raw(worker.address) as raw, refused("INVALID_ARGUMENT", "16 to 64 bytes"):
        raw.call(lease_pb2.OpenLeaseRequest(idempotency_key=b"1"))


@pytest.mark.large
def test_a_short_lease_outlives_a_connection_that_goes_silent(relay):
    with outboard.connect(tflite=relay.address, options=outboard.Options(ttl=3)) as ob:
        tensor = ob.tflite.tensor([7])
        relay.go_silent()
        time.sleep(5)
        relay.cut_all()  # As gRPC's keepalive would, much later.
        assert tensor.numpy() == [7]


@pytest.mark.parametrize(("value", "on"), [("require", True), ("true\r", True), (" Off", False)])
def test_only_a_clear_no_turns_tls_off(monkeypatch, value, on):
    monkeypatch.setenv("OUTBOARD_TLS", value)
    assert bool(outboard.Tls.from_environment()) == on


@pytest.mark.usefixtures("cli_workers")
def test_a_propagator_that_is_not_installed_fails_no_call(monkeypatch):
    monkeypatch.setenv("OTEL_PROPAGATORS", "absent")
    program = "import opentelemetry.trace, outboard; outboard.connect().tflite.status()"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_workers_start_whatever_the_temporary_folder_is_called(monkeypatch):
    with tempfile.TemporaryDirectory("a%2Fb#c?d,e f", dir="/tmp") as folder:
        monkeypatch.setenv("TMPDIR", folder)
        monkeypatch.setattr(tempfile, "tempdir", folder)
        with outboard.local("tflite") as ob:
            assert ob.tflite.tensor([1]).numpy() == [1]
        assert not list(Path(folder).iterdir())
