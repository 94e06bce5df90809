"""Gives each worker a real job, through the Python client, and checks what comes back."""

import secrets
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np

import outboard
from outboard.cli import job_display
from outboard.cli.caffe import show_net
from outboard.cli.connecting import client_for
from outboard.cli.display import say, table, working
from outboard.cli.tflite import show_plan
from outboard.errors import OutboardError
from outboard.wire.tensors import Array
from outboard_examples import make_caffe_net, make_churn

#: (steps, learning rate)
SCHEDULE = ((10, 0.1), (20, 0.1), (30, 0.1), (60, 0.02), (80, 0.02))
LEARNED_AT = 0.95


def main() -> None:
    with (
        client_for("pytorch", "tensorflow", "tflite", "caffe") as ob,
        tempfile.TemporaryDirectory(prefix="outboard-demo-") as name,
    ):
        folder = Path(name)
        with working("Making the example models"):
            make_models(folder)
        train_in_a_job(ob, folder)
        train_classifier(ob, folder)
        edges = run_saved_model(ob, folder)
        partition_and_run(ob, folder, edges)
        fold_and_run_net(ob, folder)
    say(
        "All four workers did their jobs, and this process imported none of the frameworks.", "bold"
    )


def make_models(folder: Path) -> None:
    def make(module: str) -> None:
        command = [sys.executable, "-P", "-m", f"outboard_examples.{module}", str(folder)]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode:
            cause = done.stderr.strip().rpartition("\n")[2]
            raise OutboardError(f"{module} failed: {cause}; the demo needs 'outboard[all]'")

    with ThreadPoolExecutor() as threads:
        list(threads.map(make, ("make_torch_model", "make_tensorflow_models")))
    make_caffe_net.main(folder)
    make_churn.main(folder)


def train_in_a_job(ob: outboard.Client, folder: Path) -> None:
    heading("PyTorch", ob.pytorch, "from a CSV of customers to a served model, in a job")
    name = f"demo-{secrets.token_hex(3)}"  # The workers may be the user's own, with a real store.
    say(f"$ outboard jobs submit churn.csv --label churned --publish {name}", "dim")
    with ExitStack() as cleanup:
        customers = ob.pytorch.dataset(folder / "churn.csv", label="churned")
        cleanup.callback(quietly, customers.delete)
        job = ob.pytorch.submit(name, data=customers, publish=name)
        for undo in (ob.pytorch.published(name).remove, job.delete, job.cancel):
            cleanup.callback(quietly, undo)
        job_display.introduce(job.status(), customers)
        with job_display.following(quiet=False) as show:
            status = job.watch(show)
        job_display.conclude(status)
        expect(status.published_version, status.error or "the job published nothing")
        say()
        say(f"$ outboard models call {name} ...", "dim")
        rows: dict[str, list[object]] = {
            "age": [23, 58],
            "plan": ["basic", "gold"],
            "months": [2, 60],
            "complaints": [5, 0],
        }
        answers = ob.pytorch.published(name).run(rows)
    labels = [label.decode() for label in answers["label"]]
    scores = (f"{score:.0%}" for score in answers["score"])
    table((*rows, "churned", "score"), zip(*rows.values(), labels, scores, strict=True))
    expect(labels == ["yes", "no"], "the job's model did not learn its task")


def quietly(undo: Callable[[], object]) -> None:
    with suppress(OutboardError):
        undo()


def train_classifier(ob: outboard.Client, folder: Path) -> None:
    heading("PyTorch", ob.pytorch, "learn to tell three spiral arms apart, with SGD")
    model = ob.pytorch.load(folder / "classifier.pt2")
    optimizer = ob.pytorch.optimizer(model, outboard.pytorch.SGD(lr=0.1, momentum=0.9))
    test_points, test_arms = spirals(seed=1)

    def accuracy() -> float:
        return float((model.run(test_points)["logits"].argmax(axis=1) == test_arms).mean())

    rows = [(0, "", "", f"{accuracy():.1%}")]
    with ob.scope():
        points, arms = map(ob.pytorch.tensor, spirals(seed=0))  # Sent once, used in every step.
        for steps, rate in SCHEDULE:
            optimizer.set_lr(rate)
            for _ in range(steps):
                loss = optimizer.train_step(points, arms, loss="cross_entropy").loss
            rate_used = f"{optimizer.get_lr():g}"
            rows.append((rows[-1][0] + steps, rate_used, f"{loss:.4f}", f"{accuracy():.1%}"))
    table(("Step", "Learning rate", "Loss", "Accuracy on new points"), rows)
    expect(accuracy() >= LEARNED_AT, "the classifier did not learn its task")


def run_saved_model(ob: outboard.Client, folder: Path) -> Array:
    heading("TensorFlow", ob.tensorflow, "find the edges of a disc, on a chosen device")
    devices = ob.tensorflow.devices()
    table(("Device", "Type", "gpu_id"), ((d.name, d.type, d.gpu_id) for d in devices))
    model = ob.tensorflow.load(folder / "edges", device=devices[-1])  # A GPU, if there is one.
    edges: Array = model.run(disc())["edges"][0]
    say(f"The SavedModel ran on {model.device}:")
    for before, after in zip(disc()[0, 1:-1, 1:-1, 0], edges, strict=True):
        say(f"{shade(before)}  {shade(after)}".rstrip())
    say()
    centre = edges[edges.shape[0] // 2, edges.shape[1] // 2]
    expect(edges.max() == 1 and centre == 0, "the SavedModel did not find the disc's edge")
    return edges


def partition_and_run(ob: outboard.Client, folder: Path, expected: Array) -> None:
    heading("TFLite", ob.tflite, "split the same model for a delegate that lacks SQRT, and run it")
    model = ob.tflite.load(folder / "edges.tflite")
    ops = model.subgraphs[0].ops
    show_plan(model.partition(nodes=[node for node, op in enumerate(ops) if op != "SQRT"]), ops)
    (edges,) = model.run(disc()).values()
    difference = float(np.abs(edges[0] - expected).max())
    say(f"Its output differs from TensorFlow's by at most {difference:.1e}.")
    say()
    expect(difference < 1e-3, "TFLite and TensorFlow disagree")


def fold_and_run_net(ob: outboard.Client, folder: Path) -> None:
    heading("Caffe", ob.caffe, "fold a net's BatchNorm layers and run it, with no Caffe installed")
    net = ob.caffe.load(folder / "deploy.prototxt", folder / "weights.caffemodel")
    show_net(net, net.batch_norms())
    folded = net.fold_batch_norm()
    images = np.random.default_rng(0).normal(size=(4, 3, 32, 32))
    before, after = (each.run(images, outputs=["scores"])["scores"] for each in (net, folded))
    difference = float(np.abs(before - after).max() / np.abs(before).max())
    folded.to_onnx(onnx := folder / "folded.onnx")
    say(f"Folded {' and '.join(f'{layer} into {host}' for layer, host in folded.folded.items())}.")
    say(f"On four images, that changes the scores by at most {difference:.1e} of the largest.")
    say(f"The folded net is {onnx.stat().st_size:,} bytes of ONNX.")
    say()
    expect(len(folded.folded) == 2 and difference < 1e-4, "folding changed the net's results")


def spirals(seed: int, count: int = 600) -> tuple[Array, Array]:
    random = np.random.default_rng(seed)
    arms = random.integers(3, size=count)
    radius = random.uniform(0.1, 1, count)
    angle = 2 * np.pi * arms / 3 + 4 * radius + random.normal(0, 0.2, count)
    points = 2 * radius * np.stack([np.cos(angle), np.sin(angle)])
    return points.T.astype(np.float32), arms


def disc() -> Array:
    rows, columns = np.ogrid[-6:7, -14:15]
    return (np.hypot(rows, columns / 2.2) < 4.2).astype(np.float32)[None, :, :, None]


def shade(row: Array) -> str:
    return "".join(" .:+#"[round(4 * float(value))] for value in row)


def heading(title: str, worker: outboard.Worker, job: str) -> None:
    info = worker.info()
    say(f"== {title}: {job}", "bold cyan")
    say(f"({info.runtime} {info.runtime_version}, in process {info.lease_pid})", "dim")
    say()


def expect(holds: object, problem: object) -> None:
    if not holds:
        raise OutboardError(str(problem))
