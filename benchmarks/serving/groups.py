"""Published models: against other servers, and with batching against without."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Literal

import outboard
from benchmarks.harness import Row, duration, tcp_worker
from benchmarks.serving import report, servers
from benchmarks.serving.plan import Figures, Target, Trial
from benchmarks.serving.report import OURS, Results

_CNN = servers.ROOT.parent / "shared/tflite/models/hand_landmark_lite_fp16.tflite"
_SMALL, _IMAGE, _LARGE = "16 floats", "An image", "64 MiB"
_SHARED, _REAL = "64 MiB in shared memory", "A CNN"
_SMALL_JSON, _IMAGE_JSON, _IMAGE_BINARY = (
    "16 floats as JSON",
    "An image as JSON",
    "An image as binary",
)
_FLOORS = ("bare grpcio", "bare with a hop")
_SMALL_SHAPE, _IMAGE_SHAPE = (1, 16), (1, 3 * 224 * 224)


def serving() -> Iterator[Row]:
    if not _CNN.exists():
        raise SystemExit(f"the comparison needs {_CNN}")
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        folder = Path(name)
        make_model("identity", folder)
        shutil.copy(_CNN, folder / "cnn.tflite")
        (folder / "cnn.toml").write_text("instances = 2")
        identity = {OURS: stack.enter_context(published("pytorch", folder, "identity"))}
        cnn = {OURS: stack.enter_context(published("tflite", folder, "cnn"))}
        for rival in servers.RIVALS:
            address, pid = stack.enter_context(servers.rival(rival, folder, _CNN))
            identity[rival], cnn[rival] = (
                Target(address, pid, model) for model in ("identity", "cnn")
            )
        large = Trial(identity, (1, 16 << 20), rounds=3, calls=1, clients=0)
        sharing = {name: identity[name] for name in (OURS, "Triton")}
        results = {  # The CNN is first, before large messages have grown anyone's heap.
            _REAL: drive(Trial(cnn, (1, 224, 224, 3), rounds=20, calls=15)),
            _SMALL: drive(Trial(identity, _SMALL_SHAPE, rounds=40, calls=100)),
            _IMAGE: drive(Trial(identity, _IMAGE_SHAPE, rounds=20, calls=20)),
            _LARGE: drive(large),
            _SHARED: drive(replace(large, targets=sharing, rounds=15, shared_memory=True)),
        }
    report.write(results, servers.ROOT / "dist/bench", "serving")
    yield _time(results, _SMALL, "Triton", at_most=1.1)
    yield _time(results, _SMALL, "bare grpcio", at_most=1.25)
    yield _speed_up(results, _SMALL, "KServe", at_least=1)
    yield _speed_up(results, _SMALL, "MLServer", at_least=1)
    yield _throughput(results, _SMALL, "Triton", at_least=0.9)
    yield _speed_up(results, _IMAGE, "Triton", at_least=1)
    yield _speed_up(results, _LARGE, "Triton", at_least=1)
    yield _speed_up(results, _SHARED, "Triton", at_least=4)
    yield _throughput(results, _REAL, "Triton", at_least=1)
    for floor in _FLOORS:
        yield _time(results, _SMALL, "Triton", server=floor)
        yield _throughput(results, _SMALL, "Triton", server=floor)
        yield _speed_up(results, _IMAGE, "Triton", server=floor)
        yield _speed_up(results, _LARGE, "Triton", server=floor)
        yield _throughput(results, _REAL, "Triton", server=floor)


def http() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        make_model("identity", folder := Path(name))
        address = f"127.0.0.1:{servers.free_port()}"
        ours = published("pytorch", folder, "identity", f"--http-listen={address}")
        every = {OURS: replace(stack.enter_context(ours), address=address)}
        for rival in servers.HTTP_RIVALS:
            address, pid = stack.enter_context(servers.http_rival(rival, folder))
            every[rival] = Target(address, pid, "identity")
        binary = {name: each for name, each in every.items() if name != "MLServer"}  # It has none.
        trial = partial(Trial, clients=0)  # tritonclient.http cannot change threads.
        results = {
            _SMALL_JSON: drive(trial(every, _SMALL_SHAPE, rounds=20, calls=100, http="json")),
            _IMAGE_BINARY: drive(trial(binary, _IMAGE_SHAPE, rounds=20, calls=20, http="binary")),
            _IMAGE_JSON: drive(trial(every, _IMAGE_SHAPE, rounds=5, calls=1, http="json")),
        }
    report.write(results, servers.ROOT / "dist/bench", "http")
    for work, measured in results.items():
        for rival in list(measured)[1:]:
            yield _speed_up(results, work, rival, at_least=0 if rival == "Triton" else 1)


def _time(results: Results, work: str, rival: str, at_most: float = 0, server: str = OURS) -> Row:
    ours, theirs = results[work][server].median, results[work][rival].median
    detail = f"{duration(ours)} against {duration(theirs)}"
    title = f"{_title(work, server)}, time over {rival}'s"
    return Row(title, detail, ours / theirs, "at most" if at_most else "", at_most)


def _speed_up(
    results: Results, work: str, rival: str, at_least: float = 0, server: str = OURS
) -> Row:
    timed = _time(results, work, rival, server=server)
    title = f"{_title(work, server)}, speed-up over {rival}"
    return Row(title, timed.detail, 1 / timed.value, "at least" if at_least else "", at_least)


def _throughput(
    results: Results, work: str, rival: str, at_least: float = 0, server: str = OURS
) -> Row:
    ours, theirs = results[work][server].throughput, results[work][rival].throughput
    detail = f"{ours:.0f} against {theirs:.0f} calls a second"
    title = f"{_title(work, server)}, throughput over {rival}'s"
    return Row(title, detail, ours / theirs, "at least" if at_least else "", at_least)


def _title(work: str, server: str) -> str:
    return work if server == OURS else f"Floor ({server}): {work}"


def batching() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        make_model("wide", folder)
        shutil.copy(folder / "wide.pt2", folder / "batched.pt2")
        (folder / "batched.toml").write_text("max_batch_size = 16\nmax_wait_ms = 20")
        with published("pytorch", folder, "wide") as off:
            targets = {"on": replace(off, model="batched"), "off": off}
            measured = drive(Trial(targets, (1, 256), rounds=1, calls=1, clients=16))
    on_rate, off_rate = measured["on"].throughput, measured["off"].throughput
    detail = f"{on_rate:.0f} against {off_rate:.0f} calls a second"
    yield Row(
        "16 clients, throughput with batching over without",
        detail,
        on_rate / off_rate,
        "at least",
        3,
    )


def make_model(kind: Literal["identity", "wide", "resnet50"], folder: Path) -> None:
    command = [sys.executable, "-m", "benchmarks.serving.models", kind, folder / f"{kind}.pt2"]
    subprocess.run(list(map(str, command)), check=True)


@contextmanager
def published(worker: str, folder: Path, model: str, *flags: str) -> Iterator[Target]:
    with (
        tcp_worker(worker, f"--models={folder}", "--shared-memory", *flags) as endpoint,
        outboard.connect(token=endpoint.token, **{worker: endpoint.address}) as ob,  # type: ignore[arg-type]
    ):
        info, pid = (
            getattr(ob, worker).published(model).info(),
            getattr(ob, worker).status().front_pid,
        )
        names = info.inputs[0].name, info.outputs[0].name
        yield Target(endpoint.address, pid, model, endpoint.token or "", *names)


def drive(trial: Trial) -> dict[str, Figures]:
    python = servers.ROOT / ".tools/inference-clients/bin/python"
    command = [str(python), "-m", "benchmarks.serving.driver"]
    answer = subprocess.check_output(
        command, input=json.dumps(asdict(trial)), text=True, env=os.environ | servers.ALLOCATOR
    )
    return {name: Figures(**each) for name, each in json.loads(answer).items()}
