"""Commands that take any model, and pick the worker from its content."""

import math
from collections import Counter
from pathlib import Path
from typing import TypeAlias

import click

from outboard import Client, pytorch, tensorflow, tflite
from outboard.caffe import Net
from outboard.cli import caffe, data, display, rows
from outboard.cli.caffe_options import NetFiles
from outboard.cli.connecting import client_for
from outboard.cli.outputs import arrays_format, check_output, write_arrays
from outboard.cli.paths import NEW_FILE, ModelSource
from outboard.cli.sniffing import identify
from outboard.errors import InvalidArgumentError, InvalidModelError
from outboard.wire.onnx_files import holds_onnx
from outboard.wire.pretrained import POSSIBLE_TASK

Model: TypeAlias = pytorch.Model | tensorflow.Model | tflite.Model | Net

_LABELS_SHOWN = 20

_file_argument = click.argument("file", type=ModelSource())
_weights_option = click.option(
    "--weights", type=click.Path(path_type=Path), help="A Caffe net's .caffemodel."
)
_task_option = click.option(
    "--task", default="", help="What a Hugging Face model does, if its files do not say."
)
_method_option = click.option(
    "--method", default="", help="A TorchScript model's method to call, in place of forward."
)


@click.command()
@_file_argument
@_weights_option
@_method_option
@_task_option
@display.json_option
def inspect(file: Path | str, weights: Path | None, method: str, task: str, as_json: bool) -> None:
    """Describe a PyTorch model, a SavedModel, a TFLite model or a Caffe net.

    FILE may also be a Hugging Face model: its folder, or hf:NAME[@REVISION].
    """
    worker, file = _identify(file)
    if (method or task) and worker != "pytorch":
        raise click.UsageError(f"{'--task' if task else '--method'} is not for a {worker} model")
    if worker == "caffe":
        caffe.inspect_net(NetFiles(Path(file), weights), as_json)
        return
    if weights:
        raise click.UsageError("--weights goes only with a Caffe net")
    with client_for(worker) as client:
        # Describing a graph does not need the devices that it was pinned to.
        options: dict[str, object] = {"clear_devices": True} if worker == "tensorflow" else {}
        options |= {"method": method} if method else {}
        options |= {"task": task} if task else {}
        if isinstance(file, Path) and holds_onnx(file):
            options["verify"] = False  # Nor does it run the graph.
        try:
            model = _load(client, worker, file, **options)
        except InvalidModelError as error:
            if not (task := error.metadata.get(POSSIBLE_TASK, "")):
                raise
            display.warn(f"its files do not settle its task, so it is shown with --task {task}")
            model = _load(client, worker, file, task=task)
    if as_json:
        fields = {name: value for name, value in vars(model).items() if not name.startswith("_")}
        display.print_json({"worker": worker, **fields})
    elif isinstance(model, pytorch.Model):
        _show_pytorch(model)
    elif isinstance(model, tensorflow.Model):
        _show_tensorflow(model)
    elif isinstance(model, tflite.Model):
        _show_tflite(model)


@click.command()
@_file_argument
@click.argument("inputs", nargs=-1, metavar="[NAME=]INPUT...")
@_weights_option
@click.option("--blob", "blobs", multiple=True, help="A blob of a Caffe net, to return.")
@click.option("--signature", default="", help="The signature of a SavedModel or TFLite model.")
@_method_option
@_task_option
@rows.lines_option
@click.option("--device", default="", help="Such as cuda:0 for PyTorch, or GPU:0 for a SavedModel.")
@click.option("--clear-devices", is_flag=True, help="Ignore the devices in a TensorFlow graph.")
@click.option("--resize", is_flag=True, help="Let a TFLite model take any shapes.")
@click.option(
    "--real", is_flag=True, help="Quantize a TFLite model's inputs, and dequantize its outputs."
)
@click.option("-o", "--output", type=NEW_FILE, help="Save the outputs as .npz, .npy or .json.")
@display.json_option
def run(
    file: Path | str,
    inputs: tuple[str, ...],
    weights: Path | None,
    blobs: tuple[str, ...],
    signature: str,
    method: str,
    task: str,
    lines: bool,
    device: str,
    clear_devices: bool,
    resize: bool,
    real: bool,
    output: Path | None,
    as_json: bool,
) -> None:
    """Run a model. An INPUT is a .npy, .npz or JSON file, or JSON itself: x='[[1, 2]]'.

    FILE may also be a Hugging Face model: its folder, or hf:NAME[@REVISION]. Such a model takes
    text and pictures, as 'outboard models call' describes.
    """
    worker, file = _identify(file)
    for flag, given, fits in (
        ("--weights", weights, worker == "caffe"),
        ("--blob", blobs, worker == "caffe"),
        ("--signature", signature, worker in ("tensorflow", "tflite")),
        ("--method", method, worker == "pytorch"),
        ("--task", task, worker == "pytorch"),
        ("--lines", lines, worker == "pytorch"),
        ("--device", device, worker in ("pytorch", "tensorflow")),
        ("--clear-devices", clear_devices, worker == "tensorflow"),
        ("--resize", resize, worker == "tflite"),
        ("--real", real, worker == "tflite"),
    ):
        if given and not fits:
            raise click.UsageError(f"{flag} is not for a {worker} model")
    if output:
        arrays_format(output)
        check_output(output, file, weights, *inputs)
    with client_for(worker) as client:
        options = {
            "device": device,
            "method": method,
            "task": task,
            "weights": weights,
            "clear_devices": clear_devices,
        }
        model = _load(client, worker, file, **{k: v for k, v in options.items() if v})
        raw = None
        if isinstance(model, pytorch.Model):
            raw = rows.read(inputs, model.task, model.inputs, lines)
        arrays = {} if raw else data.read_inputs(inputs, input_names(model, signature))
        with display.working("Running"):
            if isinstance(model, pytorch.Model):
                outputs = raw.run(model.run) if raw else model.run(arrays)
            elif isinstance(model, Net):
                caffe.warn_of_problems(model)
                outputs = model.run(arrays, outputs=blobs)
            elif isinstance(model, tensorflow.Model):
                outputs = model.run(arrays, signature=signature)
            else:
                outputs = model.run(
                    arrays, signature=signature, resize=resize, quantize=real, dequantize=real
                )
    if output:
        write_arrays(output, outputs)
    if as_json:
        display.print_json({"outputs": outputs})
    elif raw:
        raw.show(outputs)
    else:
        display.outputs_table(outputs)


def _identify(file: Path | str) -> tuple[str, Path | str]:
    return identify(file) if isinstance(file, Path) else ("pytorch", file)


def _load(client: Client, worker: str, file: Path | str, **options: object) -> Model:
    with display.loading(f"Loading {file.name if isinstance(file, Path) else file}", file):
        model: Model = getattr(client, worker).load(file, **options)
    return model


def input_names(model: Model, key: str) -> list[str]:
    if isinstance(model, Net):
        return list(model.inputs)
    if isinstance(model, tensorflow.Model):
        key = key or model.default_signature
    elif isinstance(model, pytorch.Model) or not key:
        return [spec.name for spec in model.inputs]
    if key not in model.signatures:
        raise InvalidArgumentError(f"pick a --signature from {list(model.signatures)}, not {key!r}")
    return [spec.name for spec in model.signatures[key].inputs]


def _show_pytorch(model: pytorch.Model) -> None:
    count = sum(math.prod(spec.shape or ()) for spec in model.parameters)
    modes = " and ".join(model.modes)
    display.say(f"PyTorch model with {count:,} parameters, in {modes} mode", "bold")
    if model.task:  # Its hundreds of parameters would hide what matters. The JSON has them.
        labels = ", ".join(model.labels[:_LABELS_SHOWN])
        if len(model.labels) > _LABELS_SHOWN:
            labels += f", and {len(model.labels) - _LABELS_SHOWN} more"
        for title, text in (("Task", model.task), ("From", model.source), ("Labels", labels)):
            if text:
                display.say(f"{title}: {text}")
    display.signature_table(model.inputs, model.outputs)
    if not model.task:
        shapes = ((spec.name, spec.dtype, display.shape(spec.shape)) for spec in model.parameters)
        display.table(("Parameter", "Type", "Shape"), shapes)


def _show_tensorflow(model: tensorflow.Model) -> None:
    for name, signature in model.signatures.items():
        display.say(f"{model.format} signature {name}", "bold")
        display.signature_table(signature.inputs, signature.outputs)


def _show_tflite(model: tflite.Model) -> None:
    for index, subgraph in enumerate(model.subgraphs):
        display.say(f"TFLite subgraph {index} {subgraph.name}: {len(subgraph.ops)} nodes", "bold")
        display.signature_table(subgraph.inputs, subgraph.outputs)
        display.table(("Op", "Nodes"), Counter(subgraph.ops).most_common())
    for name, signature in model.signatures.items():
        display.say(f"Signature {name}, of subgraph {signature.subgraph}", "bold")
        display.signature_table(signature.inputs, signature.outputs)
