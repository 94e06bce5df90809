"""``outboard up --docker`` and ``outboard.local(docker=True)``."""

import asyncio
import os
import shutil
import signal
import socket
import subprocess
from urllib.request import urlopen

import numpy as np
import pytest

import outboard
from outboard._client.launch.containers import Docker
from outboard._client.launch.discovery import default_store, locate
from tests.store.conftest import answer, times
from tests.support import COMMAND, cli, eventually, fails
from tests.tflite.corpus import model_path

VERSION = outboard.__version__


@pytest.fixture
def launched(engine):
    """The containers that Outboard has started. Neither they nor their volumes may be left."""

    def containers():
        return engine.api.containers(all=True, filters={"label": "outboard.worker"})

    volumes = engine.volumes.list()
    yield containers
    eventually(lambda: not containers() and set(engine.volumes.list()) <= set(volumes), 60)


def test_local_starts_containers_and_removes_them(launched, engine, monkeypatch, tmp_path):
    monkeypatch.setenv("OUTBOARD_MAX_LEASES", "5")
    monkeypatch.setenv("OUTBOARD_NO_TOKEN", "1")
    monkeypatch.setenv("OUTBOARD_LOCAL_LOG", str(tmp_path / "log"))
    with outboard.local("tflite", "caffe", docker=Docker(memory="1G")) as ob:
        assert ob.tflite.tensor(np.arange(3)).numpy().tolist() == [0, 1, 2]
        assert ob.caffe.status().max_leases == 5
        assert [port["IP"] for each in launched() for port in each["Ports"]] == ["127.0.0.1"] * 2
        host = engine.api.inspect_container(launched()[0])["HostConfig"]
        assert (host["Memory"], host["ReadonlyRootfs"]) == (1 << 30, True)
        with outboard.connect(**ob.addresses) as stranger, fails("UNAUTHENTICATED"):
            stranger.caffe.info()
    assert not launched()
    assert "listening on" in (tmp_path / "log").read_text()


@pytest.mark.parametrize("form", ["--models {}", "--models={}", "variable"])
def test_a_folder_of_models_is_mounted(launched, tmp_path, monkeypatch, form):
    (folder := tmp_path / "my models:1").mkdir()
    shutil.copyfile(model_path("hello_world_float"), folder / "sine.tflite")
    monkeypatch.chdir(tmp_path)
    flags = [word.format(folder.name) for word in form.split()]
    if form == "variable":
        flags = []
        monkeypatch.setenv("OUTBOARD_MODELS", folder.name)
    with outboard.local("tflite", docker=True, flags=flags) as ob:
        assert [model.name for model in ob.tflite.published_models()] == ["sine"]


def test_up_keeps_models_in_a_folder_that_stays_its_owners(launched, tmp_path, monkeypatch):
    monkeypatch.setenv("OUTBOARD_STATE_DIR", str(tmp_path))
    os.chown(store := default_store(), 1234, 1234)
    (path := tmp_path / "m.tflite").write_bytes(times(7))
    command = [*COMMAND, "up", "--docker", "tflite", "--port=0"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as up:
        try:
            eventually(lambda: locate("tflite"), 120)
            cli("models", "publish", path)
        finally:
            up.terminate()
    assert {each.stat().st_uid for each in store.rglob("*")} == {1234}
    with outboard.local("tflite", docker=True, store=store) as ob:
        assert answer(ob.tflite.published("m")) == 7


def test_credentials_go_only_to_a_container_with_a_bucket(
    launched, engine, bucket_variables, monkeypatch
):
    for name, value in {**bucket_variables, "AZURE_STORAGE_ACCESS_KEY": "another's"}.items():
        monkeypatch.setenv(name, value)

    def clouds():
        variables = engine.api.inspect_container(launched()[0])["Config"]["Env"]
        return {each.partition("_")[0] for each in variables} & {"AWS", "AZURE"}

    with outboard.local("tflite", docker=True):
        assert not clouds()
    with outboard.local("tflite", docker=True, store="s3://models/launched") as ob:
        assert clouds() == {"AWS"}
        assert answer(ob.tflite.load(times(7)).publish("m")) == 7
        assert ob.tflite.list_models().store == "s3://models/launched"


def test_the_asyncio_form(launched):
    async def use():
        async with outboard.aio.local("caffe", docker=True, flags=["--max-leases=3"]) as ob:
            assert len(launched()) == 1
            return (await ob.caffe.status()).max_leases

    assert asyncio.run(use()) == 3


@pytest.mark.parametrize("blow", [signal.SIGINT, signal.SIGKILL])
def test_up_is_found_by_the_same_user_and_leaves_nothing(launched, blow):
    command = [*COMMAND, "up", "--docker", "caffe", "--port", "7801", "--max-leases", "7"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as up:
        try:
            assert eventually(lambda: locate("caffe"), 120).address == "127.0.0.1:7804"
            assert "0 of 7" in cli("status").stdout
            with urlopen("http://127.0.0.1:8804/v2/health/live") as reply:
                assert reply.status == 200
            assert len(launched()) == 1
        finally:
            up.send_signal(blow)
    assert up.returncode == (0 if blow == signal.SIGINT else -blow)


def test_up_replaces_a_container_that_dies(launched, engine, tmp_path):
    command = [*COMMAND, "up", "--docker", "tflite", "--port", "0"]
    with (
        (log := tmp_path / "log").open("w") as output,
        subprocess.Popen(command, stdout=output, stderr=output) as up,
    ):
        try:
            before = eventually(lambda: locate("tflite"), 120)
            engine.api.kill(launched()[0])
            eventually(lambda: "is back" in log.read_text(), 120)
            assert locate("tflite") == before
            with outboard.connect() as ob:
                assert ob.tflite.tensor([1]).numpy() == [1]
        finally:
            up.terminate()


@pytest.mark.parametrize(
    ("options", "reason", "message"),
    [
        ({"flags": ["--max-leases", "none"]}, "INVALID_ARGUMENT", "max-leases"),
        ({"flags": ["--models", "absent"]}, "INVALID_ARGUMENT", "absent, which does not exist"),
        ({"docker": Docker(memory="plenty")}, "INVALID_ARGUMENT", "not a size"),
        ({"docker": Docker(image=f"outboard-tflite:{VERSION}")}, "INVALID_ARGUMENT", "port 7704"),
        ({"docker": Docker(image="127.0.0.1:1/{worker}")}, "WORKER_UNAVAILABLE", "pull .*/caffe"),
    ],
)
def test_a_failure_names_its_cause(launched, options, reason, message):
    with fails(reason, message):
        outboard.local("caffe", **{"docker": True, **options})


def test_gpus_are_asked_of_the_engine(launched):
    with fails("WORKER_NOT_INSTALLED", f"{VERSION}-cuda; .* docker-compose.gpu.yml build pytorch"):
        outboard.local("caffe", "pytorch", docker=Docker(gpus=True))
    # The sandbox's engine has no NVIDIA runtime.
    with fails("WORKER_UNAVAILABLE", 'device driver "nvidia"'):
        outboard.local("pytorch", docker=Docker(gpus=True, image=f"outboard-pytorch:{VERSION}"))


def test_a_port_that_is_taken(launched):
    with socket.create_server(("127.0.0.1", 7804)):
        refusal = cli("up", "--docker", "tflite", "caffe", "--port", 7801, status=1).stderr
    assert "address already in use" in refusal


def test_no_engine(monkeypatch, tmp_path):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/absent.sock")
    with fails("WORKER_UNAVAILABLE", "cannot reach Docker"):
        outboard.local("caffe", docker=True)
    assert "need --docker" in cli("up", "--memory", "1G", status=2).stderr
