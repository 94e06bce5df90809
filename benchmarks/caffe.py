"""Published Caffe nets on one thread, against OpenCV 4 in a process and environment of its own."""

import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import outboard
from benchmarks.harness import Row, duration, race, tcp_worker
from outboard.caffe import Net

_ROOT = Path(__file__).parent.parent
_CORPUS = _ROOT.parent / "shared/caffe/nets"
_NETS = {"SqueezeNet 1.1": "squeezenet_v1_1", "MobileNet": "mobilenet_v1", "ResNet-50": "resnet50"}
_OPENCV = "opencv-python-headless==4.14.0.94"  # OpenCV 5 does not read Caffe's files.


def caffe() -> Iterator[Row]:
    if not _CORPUS.exists():
        print("Skipped, because ../shared/caffe is missing", file=sys.stderr)
        return
    python = _peer_environment()
    with (
        tcp_worker("caffe") as worker,
        outboard.connect(caffe=worker.address, token=worker.token) as ob,
    ):
        for title, name in _NETS.items():
            with tempfile.TemporaryDirectory() as folder:
                ours, theirs = _race(ob, python, _CORPUS / name / "net.prototxt", Path(folder))
            work = f"Caffe {title}, one thread, call included, against OpenCV 4 in-process"
            yield Row(
                work, f"{duration(ours)} against {duration(theirs)}", ours / theirs, "at most", 1
            )


def _race(ob: outboard.Client, python: Path, prototxt: Path, folder: Path) -> tuple[float, float]:
    """Both get the same files, unfolded, and must agree on the scores that feed the Softmax."""
    net = ob.caffe.load(prototxt, threads=1)
    _make_up_weights(net)
    net.save(folder / "net.prototxt", folder / "net.caffemodel")
    shape = net.blob_shapes["data"]
    assert shape
    image = np.random.default_rng(0).uniform(-1, 1, (1, *shape[1:])).astype(np.float32)
    np.save(folder / "image.npy", image)
    scoring = net.layers[-2]
    command: list[Path | str] = [
        python,
        "-I",
        Path(__file__).with_name("opencv_peer.py"),
        folder,
        scoring.name,
    ]
    times: list[float] = []
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
    ) as peer:

        def forward_in_opencv() -> None:
            assert peer.stdin
            assert peer.stdout
            peer.stdin.write(b"\n")
            times.append(float(peer.stdout.readline()))  # Its own clock, so the pipe is left out.

        ours, _ = race(lambda: net.run(image), forward_in_opencv, rounds=15, calls=3)
    (scores,) = net.run(image, outputs=scoring.tops).values()
    gap = np.abs(scores.ravel() - np.load(folder / "scores.npy").ravel()).max()
    assert gap <= 1e-3 * np.abs(scores).max(), "OpenCV computed something else"
    return ours, statistics.median(times[3:])


def _make_up_weights(net: Net) -> None:
    """Numbers that keep activations near 1, where no subnormal slows either side down."""
    random, params = np.random.default_rng(0), {}
    for layer in net.layers:
        if layer.type in ("BatchNorm", "Scale"):
            params[layer.name] = [random.uniform(0.5, 1, shape) for shape in layer.param_shapes]
        elif layer.param_shapes:
            spread = np.prod(layer.param_shapes[0][1:]) ** -0.5
            params[layer.name] = [random.normal(0, spread, shape) for shape in layer.param_shapes]
    net.set_params(params)


def _peer_environment() -> Path:
    folder = _ROOT / ".tools/opencv4"
    if not (done := folder / ".installed").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([folder / "bin/pip", "install", "--quiet", _OPENCV], check=True)
        done.touch()
    return folder / "bin/python"
