"""``outboard convert``."""

import tempfile
from pathlib import Path
from typing import Any

import click

from outboard import Verification
from outboard.cli import data, display, samples
from outboard.cli.connecting import client_for
from outboard.cli.optimize import TARGETS_HELP, show_optimization, target_arguments
from outboard.cli.outputs import check_output
from outboard.cli.paths import EXISTING_FILE
from outboard.cli.quantize import MODES_HELP, check_samples, show_layers
from outboard.cli.routes import CAFFE, ONNX, PYTORCH, TARGETS, TENSORFLOW, TFLITE, Job, Route
from outboard.cli.sniffing import identify
from outboard.errors import UnsupportedError
from outboard.tensorflow import QUANTIZATIONS
from outboard.tensorflow._model import is_archive_name
from outboard.wire.onnx_files import holds_onnx

_BY_WORKER = {"caffe": CAFFE, "pytorch": PYTORCH, "tensorflow": TENSORFLOW, "tflite": TFLITE}
_BY_SUFFIX = {
    ".tflite": TFLITE,
    ".onnx": ONNX,
    ".caffemodel": CAFFE,
    ".prototxt": CAFFE,
    ".zip": TENSORFLOW,
    "": TENSORFLOW,
}


@click.command()
@click.argument("source", metavar="IN", type=click.Path(path_type=Path))
@click.argument("target", metavar="OUT", type=click.Path(path_type=Path))
@click.option("--weights", type=EXISTING_FILE, help="A Caffe net's .caffemodel.")
@click.option("--trained", type=EXISTING_FILE, help="Weights from 'outboard train', to put in.")
@click.option("--fold", is_flag=True, help="Fold a Caffe net's BatchNorm layers first.")
@click.option(
    "--blob", "outputs", multiple=True, help="A blob or value to output, in place of the model's."
)
@click.option(
    "--input-shape",
    "input_shapes",
    type=data.named_shape,
    multiple=True,
    metavar="NAME=1,3,224,224",
    help="Fix an input's shape.",
)
@click.option("--free-size", is_flag=True, help="Keep a Caffe net's height and width dynamic.")
@click.option(
    "--channels-last",
    is_flag=True,
    help="Make OUT take and give images as NHWC. Samples and shapes stay in IN's layout.",
)
@click.option("--signature", default="", help="The signature of a SavedModel, to convert.")
@click.option("--quantize", type=click.Choice(list(QUANTIZATIONS)), help=MODES_HELP)
@click.option("--target", "delegate", metavar="TARGET", help=f"Optimize for {TARGETS_HELP}")
@samples.option
@samples.tolerance_option
@click.option("--no-verify", is_flag=True, help="Run neither side of a conversion.")
@display.json_option
def convert(source: Path, target: Path, no_verify: bool, as_json: bool, **given: Any) -> None:
    """Convert a Caffe, PyTorch, ONNX or TensorFlow model, and verify each step.

    OUT is a .tflite or .onnx file, a folder or .zip for a SavedModel, or a .caffemodel.
    """
    worker, source = identify(source)
    source_format = ONNX if holds_onnx(source) else _BY_WORKER[worker]
    given["input_shapes"] = dict(given["input_shapes"])
    given["delegate"] = target_arguments(given["delegate"]) if given["delegate"] else {}
    if given["quantize"] == "int8" and given["delegate"].get("target", "").startswith("ethos-u"):
        given["quantize"] = "integer"  # It has no floating point.
    job = Job(source, source_format, target, _format_of(target), verify=not no_verify, **given)
    _check_route(job)
    _check_flags(job)
    _check_target(job)
    with client_for(*job.workers) as client, tempfile.TemporaryDirectory() as scratch:
        route = Route(job, client, Path(scratch))
        route.follow()
    if as_json:
        steps = [{"step": step, **vars(report)} for step, report in route.steps.items()]
        display.print_json(
            {
                "written": list(map(str, job.written)),
                "steps": steps,
                "layers": route.quantized.layers if route.quantized else (),
                "optimization": route.optimized,
            }
        )
        return
    if route.quantized:
        show_layers(route.quantized)
    if route.optimized:
        show_optimization(route.optimized)
    if route.steps:
        columns = ("Step", "Largest difference", "Tolerance", "Checked on")
        display.table(columns, ((step, *_cells(report)) for step, report in route.steps.items()))
        *_, last = route.steps.values()
        if route.quantized:  # Not the step after it, which compares two quantized files.
            samples.show_answers(route.quantized.verification)
        elif last.tolerance == float("inf"):
            samples.show_answers(last)
    display.say(f"Wrote {' and '.join(map(str, job.written))}.")


def _format_of(target: Path) -> str:
    if target.suffix.lower() not in _BY_SUFFIX:
        raise click.UsageError(
            f"cannot write {target.suffix} files; name a .tflite, .onnx or .caffemodel file, "
            "or a folder or .zip for a SavedModel"
        )
    return _BY_SUFFIX[target.suffix.lower()]


def _check_route(job: Job) -> None:
    if job.target_format not in (targets := TARGETS[job.source_format]):
        raise UnsupportedError(
            f"there is no route from {job.source_format} to {job.target_format}; "
            f"{job.source_format} converts to {', '.join(targets) or 'nothing'}"
            + "; see 'outboard tflite optimize' and 'quantize'"
            * (job.source_format == TFLITE)
        )


def _check_flags(job: Job) -> None:
    source, target = job.source_format, job.target_format
    if job.weights and source in (PYTORCH, ONNX):
        raise click.UsageError("--weights names a .caffemodel; give trained weights with --trained")
    builds = target in (TENSORFLOW, TFLITE) and source != TENSORFLOW
    for flag, given, fits in (
        ("--weights", job.weights, source == CAFFE),
        ("--trained", job.trained, source != TENSORFLOW),
        ("--fold", job.fold, source == CAFFE),
        ("--blob", job.outputs, source != PYTORCH and target != CAFFE),
        ("--input-shape", job.input_shapes, source == CAFFE or builds or target == TFLITE),
        ("--free-size", job.free_size, source == CAFFE and not job.input_shapes),
        ("--channels-last", job.channels_last, builds),
        ("--signature", job.signature, source == TENSORFLOW and target == TFLITE),
        ("--quantize", job.quantize, target == TFLITE),
        ("--target", job.delegate, target == TFLITE),
    ):
        if given and not fits:
            raise click.UsageError(f"{flag} has no use in this conversion, {source} to {target}")
    check_samples(job.quantize, job.samples)


def _check_target(job: Job) -> None:
    """Before minutes of work."""
    for path in job.written:
        check_output(path, job.source, job.weights, job.trained, *job.samples)
    if job.target_format == TENSORFLOW:
        is_archive_name(job.target)


def _cells(report: Verification) -> tuple[str, str, str]:
    if report.not_verified:
        return "", "", f"nothing: {report.not_verified}"
    tolerance = "none" if report.tolerance == float("inf") else f"{report.tolerance:g}"
    return f"{report.difference:.2g}", tolerance, samples.described(report)
