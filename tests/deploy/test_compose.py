"""The root docker-compose.yml, as a user runs it."""

import json
import os
import re
import shlex
from urllib.request import urlopen

import numpy as np
import pytest

import outboard
from outboard import wire
from tests.core.front.test_budget import hold, is_whole
from tests.deploy.programs import WORKERS, kernel_kills, run
from tests.jobs.training import when
from tests.store.conftest import answer, times
from tests.support import ROOT, cli, fails

MEMORY = {"OUTBOARD_MEMORY": "1536m"}
WITH_GPUS = ("-f", "docker-compose.yml", "-f", "docker-compose.gpu.yml")


def compose(*arguments, env=None, **options):
    return run("docker", "compose", *arguments, env=MEMORY | (env or {}), **options)


def client_variables(*arguments):
    lines = run(ROOT / "scripts/compose-env.sh", *arguments).splitlines()
    return dict(shlex.split(line)[1].split("=", 1) for line in lines)


@pytest.fixture(scope="module")
def containers(engine):
    try:
        compose("up", "--wait")
        yield {worker: engine.containers.get(f"outboard-{worker}-1") for worker in WORKERS}
    finally:
        compose("down", "--volumes")


@pytest.fixture
def variables(containers, monkeypatch):
    for name, value in client_variables().items():
        monkeypatch.setenv(name, value)


def test_all_four_are_healthy_confined_and_on_loopback(containers):
    for worker, container in containers.items():
        assert container.health == "healthy"
        ports = (wire.WORKERS[worker], wire.WORKERS[worker] + wire.HTTP_PORT_OFFSET)
        assert container.ports == {
            f"{port}/tcp": [{"HostIp": "127.0.0.1", "HostPort": str(port)}] for port in ports
        }
        with urlopen(f"http://127.0.0.1:{ports[1]}/v2/health/ready") as reply:
            assert reply.read() == b'{"ready":true}'
        assert b"Read-only file system" in container.exec_run(["touch", "/x"], user="0").output
        assert b"CapBnd:\t0000000000000000" in container.exec_run("cat /proc/self/status").output


def test_they_want_the_token(variables):
    with outboard.connect(token="guess") as ob, fails("UNAUTHENTICATED"):
        ob.caffe.info()


def test_the_demo_passes_against_them(variables, containers):
    assert {f"OUTBOARD_{worker.upper()}" for worker in WORKERS} <= os.environ.keys()
    assert "All four workers did their jobs" in cli("demo").stdout


def test_a_greedy_lease_model_and_job_each_end_alone_before_the_kernel_acts(
    variables, containers, tmp_path
):
    with outboard.connect() as ob, outboard.connect() as greedy:
        worker, kept = ob.pytorch, hold(ob.pytorch, 100)
        with fails("MEMORY_LIMIT_EXCEEDED", "budget, 1.2 GiB .the container's limit is 1.5 GiB"):
            greedy.pytorch.op("ones", [1 << 30])

        with worker.load(write_greedy_model(path := tmp_path / "greedy.pt")) as loaded:
            model = loaded.publish("greedy")
        with fails("MEMORY_LIMIT_EXCEEDED", "largest process"):
            model.run(np.float32([[4096]]))
        assert model.run(np.float32([[1]]))  # From the instance that took its place.

        rows = np.float32([[1]] * 50 + [[4096]])  # A submission tries the first ones.
        np.savez(data := tmp_path / "data.npz", x=rows, y=rows)
        settings = {"loss": "mse", "batch_size": 2, "shuffle": False, "validation": 0}
        job = worker.submit("greedy", model=path, data=worker.dataset(data), **settings)
        status = when(job, lambda status: status.crashes > 1)
        assert status.error.reason == "MEMORY_LIMIT_EXCEEDED"
        job.cancel()
        assert is_whole(kept)
    container = containers["pytorch"]
    container.reload()
    assert (container.attrs["RestartCount"], kernel_kills(container)) == (0, 0)
    kinds = re.findall(rb"\((\w+) .*\): MEMORY_LIMIT_EXCEEDED", container.logs())
    assert set(kinds) == {b"lease", b"model", b"job"}


def write_greedy_model(path):
    """It allocates as many mebibytes as its input says."""
    import torch

    class Greedy(torch.nn.Linear):
        def forward(self, x):
            return x @ self.weight + torch.ones(int(x.abs().max()) << 18).sum()

    torch.jit.script(Greedy(1, 1, bias=False)).save(path)
    return path


def test_each_installation_makes_a_token_and_keeps_it_until_given_one(containers):
    other = ("--project-name", "other")

    def token_after_up(**given):
        ports = {"OUTBOARD_CAFFE_PORT": "7804", "OUTBOARD_CAFFE_HTTP_PORT": "8804"}
        compose(*other, "up", "--detach", "caffe", env=ports | given)
        found = client_variables(*other)
        assert found.keys() == {"OUTBOARD_CAFFE", "OUTBOARD_TOKEN"}
        token, patient = found["OUTBOARD_TOKEN"], outboard.Options(retry_for=120)
        with outboard.connect(caffe=found["OUTBOARD_CAFFE"], token=token, options=patient) as ob:
            assert ob.caffe.info().lease_pid
        return token

    try:
        first = token_after_up()
        assert len(first) >= 32
        assert first != client_variables()["OUTBOARD_TOKEN"]
        compose(*other, "down")
        assert token_after_up() == first
        assert token_after_up(OUTBOARD_TOKEN="it's $mine") == "it's $mine"
    finally:
        compose(*other, "down", "--volumes")


@pytest.mark.parametrize("kind", ["volume", "folder", "bucket"])
def test_a_published_model_survives_down_and_up(engine, tmp_path, request, monkeypatch, kind):
    """In a project of its own, whose folder is the test's."""
    project = ("-p", "kept", "-f", ROOT / "docker-compose.yml", "--project-directory", tmp_path)
    monkeypatch.setenv("OUTBOARD_TFLITE_PORT", "7803")
    monkeypatch.setenv("OUTBOARD_TFLITE_HTTP_PORT", "8803")
    monkeypatch.setenv("AWS_PROFILE", "the shell's")
    if kind == "folder":
        (folder := tmp_path / "my store").mkdir()
        os.chown(folder, 65532, 65532)
        monkeypatch.setenv("OUTBOARD_STORE_FOLDER", "./my store")
    if kind == "bucket":
        lines = map("=".join, request.getfixturevalue("bucket_variables").items())
        (tmp_path / "store-credentials.env").write_text("\n".join(lines))
        monkeypatch.setenv("OUTBOARD_STORE", "s3://models/compose")

    def up():
        compose(*project, "up", "--detach", "--no-build", "tflite")
        for name, value in client_variables(*project).items():
            monkeypatch.setenv(name, value)
        return outboard.connect(options=outboard.Options(retry_for=120))

    try:
        with up() as ob:
            ob.tflite.load(times(7)).publish("m")
        assert "AWS_PROFILE" not in compose(*project, "exec", "-T", "tflite", "env")
        compose(*project, "down", *["--volumes"] * (kind != "volume"))
        monkeypatch.delenv("OUTBOARD_TOKEN")
        with up() as ob:
            assert answer(ob.tflite.published("m")) == 7
    finally:
        compose(*project, "down", "--volumes")


def test_a_store_that_would_end_with_its_container_is_refused(images):
    project, store = ("--project-name", "refused"), {"OUTBOARD_STORE": "/tmp/store"}
    try:
        refusal = compose(*project, "run", "--rm", "token", env=store, fails=True)
    finally:
        compose(*project, "down", "--volumes")
    assert "OUTBOARD_STORE_FOLDER" in refusal


def test_stopping_is_a_clean_exit(containers):
    """The last to use the containers."""
    compose("stop")
    assert [container.wait()["StatusCode"] for container in containers.values()] == [0] * 4
    assert "No worker is running" in run(ROOT / "scripts/compose-env.sh", fails=True)


def test_the_gpu_override_reserves_nvidia_devices_for_the_cuda_images(sandbox):
    services = json.loads(compose(*WITH_GPUS, "config", "--format", "json"))["services"]
    for worker in ("pytorch", "tensorflow"):
        (device,) = services[worker]["deploy"]["resources"]["reservations"]["devices"]
        assert device == {"driver": "nvidia", "count": -1, "capabilities": ["gpu"]}
        assert services[worker]["image"] == f"outboard-{worker}:{outboard.__version__}-cuda"
        assert services[worker]["build"]["args"].items() >= {
            ("WORKER", worker),
            ("VARIANT", "cuda"),
        }
    assert not services["tflite"].get("deploy")
