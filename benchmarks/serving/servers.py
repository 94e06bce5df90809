"""Starts each rival on loopback, with the models "identity" and "cnn" and its fastest settings."""

import json
import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
_RIVALS = Path(__file__).parent / "rivals"
_START_SECONDS = 120
# What Outboard's processes ask of the allocator, given to every rival and the client too.
ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(128 << 20)}
_TRITON_CONFIG = """backend: "python"
input {{ name: "x" data_type: TYPE_FP32 dims: {} }}
output {{ name: "output" data_type: TYPE_FP32 dims: [-1, -1] }}
instance_group {{ count: {} kind: KIND_CPU }}
"""
#: The rank of each one's input, and its instances.
_TRITON_MODELS = {"identity": (2, 1), "cnn": (4, 2), "resnet50": (4, 1)}

Launch = tuple[Sequence[str | Path], dict[str, str]]


def environment(name: str) -> Path:
    return (ROOT / ".tools/rivals" / name).resolve()


def _triton(
    folder: Path, port: int, models: Sequence[str] = ("identity", "cnn"), http: bool = False
) -> Launch:
    served, other = ("http", "grpc") if http else ("grpc", "http")
    version = sysconfig.get_python_version()
    packages = environment("triton") / f"lib/python{version}/site-packages"
    home = packages / "pytriton/tritonserver"
    shutil.copy(
        home / f"python_backend_stubs/{version}/triton_python_backend_stub",
        home / "backends/python",
    )
    for name in models:
        rank, copies = _TRITON_MODELS[name]
        (model := folder / name / "1").mkdir(parents=True)
        shutil.copy(_RIVALS / "for_triton.py", model / "model.py")
        (model.parent / "config.pbtxt").write_text(_TRITON_CONFIG.format([-1] * rank, copies))
    libraries = [packages / "nvidia_pytriton.libs", sysconfig.get_config_var("LIBDIR")]
    command = [
        str(home / "bin/tritonserver"),
        f"--model-repository={folder}",
        f"--backend-directory={home / 'backends'}",
        f"--backend-config=python,shm-default-byte-size={192 << 20}",
        f"--{served}-address=127.0.0.1",
        f"--{served}-port={port}",
        f"--allow-{other}=false",
        "--allow-metrics=false",
        "--log-info=false",
    ]
    return command, {
        "LD_LIBRARY_PATH": os.pathsep.join(map(str, libraries)),
        # The backend finds its environment by the first python3 here.
        "PATH": os.pathsep.join((str(environment("triton") / "bin"), os.environ["PATH"])),
        "BENCHMARK_ROOT": str(ROOT),
    }


def _kserve(_: Path, port: int, module: str = "for_kserve") -> Launch:
    python = environment("kserve") / "bin/python"
    return [python, "-m", f"benchmarks.serving.rivals.{module}", str(port)], {}


def _mlserver(folder: Path, port: int, http: bool = False) -> Launch:
    settings = {
        "host": "127.0.0.1",
        "grpc_port": free_port() if http else port,
        "http_port": port if http else free_port(),
        "grpc_max_message_length": 1 << 30,
        "parallel_workers": 0,
        "debug": False,
        "metrics_endpoint": None,
    }
    (folder / "settings.json").write_text(json.dumps(settings))
    for name in ("identity", "cnn"):
        model = {"name": name, "implementation": "benchmarks.serving.rivals.for_mlserver.Model"}
        (folder / name).mkdir()
        (folder / name / "model-settings.json").write_text(json.dumps(model))
    return [environment("mlserver") / "bin/mlserver", "start", folder], {}


def _bare(_: Path, port: int, flags: Sequence[str] = ()) -> Launch:
    return [sys.executable, "-m", "benchmarks.serving.rivals.bare", str(port), *flags], {}


RIVALS: dict[str, Callable[[Path, int], Launch]] = {
    "bare grpcio": _bare,
    "bare with a hop": partial(_bare, flags=["--hop"]),
    "Triton": _triton,
    "KServe": _kserve,
    "MLServer": _mlserver,
}
HTTP_RIVALS: dict[str, Callable[[Path, int], Launch]] = {
    "Triton": partial(_triton, models=["identity"], http=True),
    "KServe": partial(_kserve, module="rest_for_kserve"),
    "MLServer": partial(_mlserver, http=True),
}


def rival(name: str, folder: Path, cnn: Path) -> AbstractContextManager[tuple[str, int]]:
    """Its address and process id."""
    return _running(name, RIVALS[name], folder, BENCHMARK_CNN=str(cnn))


def http_rival(name: str, folder: Path) -> AbstractContextManager[tuple[str, int]]:
    return _running(name, HTTP_RIVALS[name], folder)


def triton_with_pytorch(folder: Path, threads: int) -> AbstractContextManager[tuple[str, int]]:
    """With the model "resnet50" in place of those."""
    return _running(
        "Triton",
        partial(_triton, models=["resnet50"]),
        folder,
        BENCHMARK_PACKAGES=sysconfig.get_path("platlib"),
        OMP_NUM_THREADS=str(threads),
    )


def kserve_with_embeddings(folder: Path, model: Path) -> AbstractContextManager[tuple[str, int]]:
    """With that sentence-transformers model as "minilm"."""
    return _running(
        "KServe",
        partial(_kserve, module="embeddings_for_kserve"),
        folder,
        BENCHMARK_PACKAGES=sysconfig.get_path("platlib"),
        BENCHMARK_MODEL=str(model),
    )


@contextmanager
def _running(
    name: str, launch: Callable[[Path, int], Launch], folder: Path, **extra: str
) -> Iterator[tuple[str, int]]:
    (home := folder / name).mkdir()
    command, variables = launch(home, port := free_port())
    variables = {**os.environ, **ALLOCATOR, **extra, **variables}
    variables["PYTHONPATH"] = os.pathsep.join(
        filter(None, (variables.get("PYTHONPATH"), str(ROOT)))
    )
    with (log := folder / f"{name}.log").open("w") as output:
        process = subprocess.Popen(command, cwd=home, env=variables, stdout=output, stderr=output)
    try:
        give_up_at = time.monotonic() + _START_SECONDS
        while not _accepts(port):
            if process.poll() is not None or time.monotonic() > give_up_at:
                raise RuntimeError(f"{name} did not start: {log.read_text()[-2000:]}")
            time.sleep(0.2)
        yield f"127.0.0.1:{port}", process.pid
    finally:
        with suppress(psutil.NoSuchProcess):
            family = [leader := psutil.Process(process.pid), *leader.children(recursive=True)]
            leader.terminate()  # Triton removes its shared memory only when it is asked to stop.
            for survivor in psutil.wait_procs(family, timeout=40)[1]:
                survivor.kill()


def _accepts(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])
