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
from pathlib import Path
from typing import Literal

import outboard
from benchmarks.harness import Row, duration, tcp_worker
from benchmarks.serving import report, servers
from benchmarks.serving.plan import Figures, Target, Trial
from benchmarks.serving.report import OURS

_CNN = servers.ROOT.parent / "shared/tflite/models/hand_landmark_lite_fp16.tflite"
_SMALL, _IMAGE, _LARGE = "16 floats", "An image", "64 MiB"
_SHARED, _REAL = "64 MiB in shared memory", "A CNN"
#: The work, the rival, and the least that its time may be over ours.
_TARGETS = (
    (_SMALL, "bare grpcio", 1 / 1.25),
    (_SMALL, "Triton", 1 / 1.2),
    (_SMALL, "KServe", 1),
    (_SMALL, "MLServer", 1),
    (_IMAGE, "Triton", 1),
    (_IMAGE, "KServe", 2.3),
    (_LARGE, "Triton", 1),
    (_SHARED, "Triton", 4),
)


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
            _SMALL: drive(Trial(identity, (1, 16), rounds=40, calls=100)),
            _IMAGE: drive(Trial(identity, (1, 3 * 224 * 224), rounds=20, calls=20)),
            _LARGE: drive(large),
            _SHARED: drive(replace(large, targets=sharing, rounds=15, shared_memory=True)),
        }
    report.write(results, servers.ROOT / "dist/bench")
    for work, rival, least in _TARGETS:
        ours, theirs = results[work][OURS].median, results[work][rival].median
        detail = f"{duration(ours)} against {duration(theirs)}"
        if least < 1:
            yield Row(
                f"{work}, over {rival}", detail, ours / theirs, "at most", round(1 / least, 2)
            )
        else:
            yield Row(f"{work}, speed-up over {rival}", detail, theirs / ours, "at least", least)
    ours, theirs = results[_REAL][OURS].throughput, results[_REAL]["Triton"].throughput
    detail = f"{ours:.0f} against {theirs:.0f} calls a second"
    yield Row("A TFLite CNN, throughput over Triton's", detail, ours / theirs, "at least", 1)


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
def published(worker: str, folder: Path, model: str) -> Iterator[Target]:
    with (
        tcp_worker(worker, f"--models={folder}", "--shared-memory") as endpoint,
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
