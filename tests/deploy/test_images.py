"""What the four CPU images hold, and how they behave by themselves."""

import json
import re
import sys
from contextlib import ExitStack

import numpy as np
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import outboard
from outboard import wire
from tests.deploy.programs import WORKERS, run
from tests.network import issue_certificate
from tests.support import ROOT, eventually

FRAMEWORKS = {
    "pytorch": {"torch"},
    "tensorflow": {"tensorflow", "tensorflow-cpu", "keras"},
    "tflite": {"ai-edge-litert"},  # The TensorFlow worker quantizes with it too.
    "onnx": {"onnx", "onnxruntime"},  # All that the Caffe worker needs, and two others read it.
}
SURVEY = """
import importlib.metadata, json, os, pathlib
print(json.dumps({
    "user": os.getuid(),
    "packages": {each.name: each.version for each in importlib.metadata.distributions()},
    "libraries": [path.name for path in pathlib.Path("/opt").rglob("lib*.so*")],
    "writable": os.access(importlib.metadata.distribution("outboard").locate_file(""), os.W_OK),
}))
"""
PROBE = ["python", "-m", "outboard_workers.probe"]


def image_of(worker):
    return f"outboard-{worker}:{outboard.__version__}"


def pins():
    text = "".join((ROOT / at / "constraints.txt").read_text() for at in (".", "deploy/docker"))
    found = {canonicalize_name(n): v for n, v in re.findall(r"^([\w.-]+)==(\S+)", text, re.M)}
    return found | {"tensorflow-cpu": found["tensorflow"], "outboard": outboard.__version__}


@pytest.fixture
def start(engine):
    with ExitStack() as cleanup:

        def start(worker, *flags, **options):
            confined = {"read_only": True, "cap_drop": ["ALL"], "detach": True}
            container = engine.containers.run(image_of(worker), list(flags), **confined, **options)
            cleanup.callback(container.remove, force=True, v=True)
            container.reload()
            return container

        yield start


def await_ready(container, worker):
    eventually(lambda: b"listening on" in container.logs(), 120)
    assert container.exec_run(PROBE) == (0, b"")
    return {worker: f"{container.attrs['NetworkSettings']['IPAddress']}:{wire.WORKERS[worker]}"}


@pytest.mark.parametrize("worker", WORKERS)
def test_an_image_holds_its_own_framework_pinned_and_no_cuda(images, worker):
    python = ("docker", "run", "--rm", "--entrypoint=python", image_of(worker))
    survey = json.loads(run(*python, "-c", SURVEY))
    assert survey["user"] != 0
    assert not survey["writable"]
    packages = {canonicalize_name(n): v.removesuffix("+cpu") for n, v in survey["packages"].items()}
    del packages["pip"]  # The base image's.
    assert packages.items() - pins().items() == set()
    held = {name for name, parts in FRAMEWORKS.items() if parts & packages.keys()}
    others = {"tflite": (), "tensorflow": ("onnx", "tflite")}.get(worker, ("onnx",))
    assert held == {worker, *others} - {"caffe"}
    # nvidia-ml-py is pure Python, and asks the host's driver if there is one.
    assert {n for n in packages if n.startswith(("nvidia", "cuda", "triton"))} <= {"nvidia-ml-py"}
    assert survey["libraries"]
    assert not [name for name in survey["libraries"] if re.search("cuda|cublas|cudnn|nccl", name)]


@pytest.mark.parametrize(
    ("arguments", "build"),
    [
        (("pytorch", "cpu"), r"torch==[\d.]+\+cpu"),
        (("pytorch", "cuda"), r"torch===[\d.]+"),
        (("tensorflow", "cuda"), r"tensorflow\[and-cuda\]==[\d.]+"),
    ],
)
def test_each_variant_names_its_build_of_the_framework(arguments, build):
    lines = run(sys.executable, "deploy/docker/requirements.py", *arguments).splitlines()
    (framework,) = (line for line in lines if Requirement(line).name in ("torch", "tensorflow"))
    assert re.fullmatch(build, framework)


@pytest.mark.parametrize(
    ("arguments", "build"),
    [
        (("pytorch", "cuda"), "onnxruntime-gpu"),
        (("pytorch", "cpu"), "onnxruntime"),
        (("tensorflow", "cuda"), "onnxruntime"),
    ],
)
def test_only_pytorchs_cuda_variant_has_onnxruntime_for_cuda(arguments, build):
    lines = run(sys.executable, "deploy/docker/requirements.py", *arguments).splitlines()
    assert [Requirement(line).name for line in lines if "onnxruntime" in line] == [build]


def test_a_worker_with_no_cuda_variant_says_so():
    complaint = run(sys.executable, "deploy/docker/requirements.py", "caffe", "cuda", fails=True)
    assert "no cuda variant" in complaint


def test_a_container_does_not_start_without_a_token(start):
    container = start("caffe")
    assert container.wait()["StatusCode"] == 1
    assert b"needs a token" in container.logs()


def test_large_tensors_need_no_room_in_dev_shm(start):
    """Also under a user id that the image does not know, as OpenShift would assign."""
    container = start("pytorch", "--token=t", shm_size="64k", user="123456:0")
    array = np.arange(40 << 20, dtype=np.int32)
    with outboard.connect(**await_ready(container, "pytorch"), token="t") as ob:
        assert np.array_equal(ob.pytorch.tensor(array).numpy(), array)


def test_the_health_check_works_with_mutual_tls_and_fails_while_draining(start, tmp_path):
    certificate, key = issue_certificate(tmp_path, "tls", "worker.test")
    key.chmod(0o644)
    tmp_path.chmod(0o755)
    tls = ("--tls-cert=/tls/tls.crt", "--tls-key=/tls/tls.key", "--tls-client-ca=/tls/tls.crt")
    secured = start("caffe", "--token=t", *tls, volumes=[f"{certificate.parent}:/tls:ro"])
    plain = start("caffe", "--token=t", "--drain-seconds=600")
    assert plain.attrs["Config"]["Healthcheck"]["Test"] == ["CMD", *PROBE]
    await_ready(secured, "caffe")

    with outboard.connect(**await_ready(plain, "caffe"), token="t") as ob:
        kept = ob.caffe.tensor(np.arange(3))
        plain.kill("SIGTERM")
        eventually(lambda: b"draining" in plain.exec_run(PROBE).output)
        assert plain.exec_run(PROBE).exit_code == 1
        assert kept.numpy().tolist() == [0, 1, 2]
    assert plain.wait(timeout=60)["StatusCode"] == 0


def test_sigterm_is_a_clean_exit_even_while_the_framework_loads(start):
    """With no init process, the kernel drops a signal for which process 1 has no handler."""
    container = start("tensorflow", "--token=t")
    eventually(lambda: "forkserver" in str(container.top()))
    container.kill("SIGTERM")
    assert container.wait(timeout=60)["StatusCode"] == 0
