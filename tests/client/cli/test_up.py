import json
import os
import re
import signal
import socket
import subprocess
from contextlib import contextmanager, suppress
from urllib.request import urlopen

import psutil
import pytest

import outboard
from outboard._client.launch.discovery import locate, state_folder
from tests.support import COMMAND, cli, eventually, fails, is_gone
from tests.teams import write_tokens


@pytest.fixture(autouse=True)
def _own_state(monkeypatch, tmp_path):
    monkeypatch.setenv("OUTBOARD_STATE_DIR", str(tmp_path / "state"))


def as_json(*arguments):
    return json.loads(cli(*arguments, "--json").stdout)


@contextmanager
def running_up(log, *flags):
    with (
        log.open("w") as output,
        subprocess.Popen(
            [*COMMAND, "up", "tflite", "--port=0", *flags], stdout=output, stderr=output
        ) as up,
    ):
        try:
            yield eventually(lambda: locate("tflite"), 120)
        finally:
            up.send_signal(signal.SIGINT)
    assert up.returncode == 0


@pytest.mark.large
def test_a_dead_worker_comes_back_where_it_was_and_the_token_outlasts_up(tmp_path, monkeypatch):
    @contextmanager
    def front_killed():
        """It is not restarted until the block ends."""
        front = psutil.Process(as_json("status")["workers"]["tflite"]["front_pid"])
        (up := front.parent()).suspend()
        try:
            front.kill()
            eventually(lambda: is_gone(front.pid))
            yield
        finally:
            up.resume()

    def take_port():
        with suppress(OSError):
            return socket.create_server(("127.0.0.1", int(first.address.rpartition(":")[2])))

    with running_up(log := tmp_path / "log") as first:
        with front_killed():
            assert "not answering" in cli("status", status=1).stdout
        eventually(lambda: "is back" in log.read_text(), 120)
        assert locate("tflite") == first
        with outboard.connect(tflite=first.address, token=first.token) as ob:
            assert ob.tflite.tensor([1]).numpy() == [1]
        (url,) = set(re.findall(r"HTTP is at (\S+)", log.read_text()))
        with urlopen(f"{url}/v2/health/ready") as reply:
            assert reply.status == 200

        with front_killed():
            squatter = eventually(take_port)
        with squatter:  # Whoever has the port now must not be sent the token.
            eventually(lambda: "is tried again" in log.read_text(), 120)
            assert locate("tflite") is None
            assert "crashed" in cli("status", status=1).stdout
        assert eventually(lambda: locate("tflite"), 120) == first
    with running_up(log, "--tokens", write_tokens(tmp_path / "tokens", ads={})) as second:
        assert second.token == first.token
        monkeypatch.setenv("OUTBOARD_TOKEN", "key-of-ads")
        with outboard.connect() as ob, fails("PERMISSION_DENIED", "'ads-'"):
            ob.tflite.published("search-router").run([1])


@pytest.mark.large
def test_up_insists_on_its_token_and_gives_each_worker_its_own_ports(tmp_path):
    def free_pair():
        with suppress(OSError), socket.create_server(("127.0.0.1", 0)) as first:
            port = first.getsockname()[1]
            socket.create_server(("127.0.0.1", port + 1)).close()
            return port

    metrics, health, http = (eventually(free_pair) for _ in range(3))
    command = [
        *COMMAND,
        "up",
        "caffe",
        "tflite",
        "--port=0",
        f"--metrics-listen=127.0.0.1:{metrics}",
        f"--http-listen=127.0.0.1:{http}",
    ]
    variables = {"OUTBOARD_NO_TOKEN": "1", "OUTBOARD_HEALTH_LISTEN": f"127.0.0.1:{health}"}
    with (
        (log := tmp_path / "log").open("w") as output,
        subprocess.Popen(command, stdout=output, stderr=output, env=os.environ | variables) as up,
    ):
        try:
            eventually(lambda: up.poll() is not None or (locate("caffe") and locate("tflite")), 120)
            for offset, name in enumerate(("caffe", "tflite")):
                assert (
                    f"{name}: metrics are at http://127.0.0.1:{metrics + offset}/"
                    in log.read_text()
                )
                assert (
                    f"{name}: health checks are at 127.0.0.1:{health + offset}" in log.read_text()
                )
                assert f"{name}: HTTP is at http://127.0.0.1:{http + offset}" in log.read_text()
                with outboard.connect(token="guess") as ob, fails("UNAUTHENTICATED"):
                    ob.worker(name).info()
        finally:
            up.terminate()


@pytest.mark.parametrize("blow", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.large
def test_up_is_found_by_the_same_user_until_it_stops(blow):
    command = [*COMMAND, "up", "caffe", "tflite", "--port", "0", "--max-leases", "7"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as up:
        try:
            found = eventually(lambda: locate("caffe") and locate("tflite"))
            assert found.address.startswith("127.0.0.1:")
            assert cli("token").stdout.strip() == found.token
            assert all(path.stat().st_mode & 0o077 == 0 for path in state_folder().iterdir())
            for addresses in ({}, {"tflite": found.address.replace("127.0.0.1", "localhost")}):
                with outboard.connect(**addresses) as ob:
                    assert ob.tflite.info().lease_pid
            with outboard.connect(token="guess") as ob, fails("UNAUTHENTICATED"):
                ob.tflite.info()
            assert locate("tflite", "127.0.0.1:1").token is None
            assert "0 of 7" in cli("status").stdout
            report = as_json("status")["workers"]
            assert (report["caffe"]["state"], report["pytorch"]["state"]) == (
                "ready",
                "not running",
            )
        finally:
            up.send_signal(blow)
    assert up.returncode == (0 if blow == signal.SIGINT else -blow)
    eventually(lambda: is_gone(report["caffe"]["front_pid"]))
    assert locate("caffe") is None
    if blow == signal.SIGKILL:
        assert "'outboard up' has died" in cli("status", status=1).stderr
    else:
        assert cli("status").stdout.count("not running") == 4
        assert "no caffe worker is running" in cli("status", "caffe", status=1).stderr
