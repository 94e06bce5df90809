"""``outboard tensorflow``."""

from collections import Counter
from pathlib import Path
from typing import Any

import click

from outboard._client.file_names import check_name
from outboard.cli import data, display
from outboard.cli import samples as examples
from outboard.cli.connecting import client_for
from outboard.cli.model_files import input_names
from outboard.cli.outputs import check_output
from outboard.cli.paths import NEW_FILE
from outboard.cli.quantize import MODES_HELP, show_layers
from outboard.cli.sniffing import identify
from outboard.errors import InvalidModelError
from outboard.tensorflow import QUANTIZATIONS, Placement
from outboard.wire.durations import format_milliseconds
from outboard.wire.onnx_files import holds_onnx
from outboard.wire.sizes import format_size

_model_argument = click.argument("model", type=click.Path(exists=True, path_type=Path))
_signature_option = click.option("--signature", default="", help="The default: serving_default.")
_clear_devices_option = click.option(
    "--clear-devices", is_flag=True, help="Ignore the devices that the graph pins its ops to."
)


@click.group()
def tensorflow() -> None:
    """Work with SavedModels, frozen graphs, Keras files and ONNX."""


@tensorflow.command()
@_model_argument
@click.argument("inputs", nargs=-1, metavar="[[NAME=]INPUT]...")
@_signature_option
@click.option("--device", default="", help="Such as GPU:0. The default is the first CPU.")
@click.option(
    "--cpus", type=click.IntRange(min=1), default=1, help="How many logical CPUs to make."
)
@_clear_devices_option
@click.option(
    "--top", type=click.IntRange(min=0), default=20, help="Ops to show. 0: all, in order."
)
@display.json_option
def placement(
    model: Path,
    inputs: tuple[str, ...],
    signature: str,
    device: str,
    cpus: int,
    clear_devices: bool,
    top: int,
    as_json: bool,
) -> None:
    """Show each op's device and time in one call, and the copies between devices.

    Inputs are as for 'outboard run'. With none, the worker generates some.
    """
    with client_for("tensorflow") as client, display.working(f"Tracing {model.name}"):
        client.tensorflow.configure(cpus=cpus)
        loaded = client.tensorflow.load(
            _loadable(model), device=device, clear_devices=clear_devices
        )
        arrays = data.read_inputs(inputs, input_names(loaded, signature))
        report = loaded.placement(arrays, signature=signature)
    if as_json:
        display.print_json(report)
    else:
        _show_placement(report, top)


@tensorflow.command("to-tflite")
@_model_argument
@click.argument("output", type=NEW_FILE)
@_signature_option
@click.option("--quantize", type=click.Choice(list(QUANTIZATIONS)), help=MODES_HELP)
@examples.option
@click.option(
    "--input-shape",
    "shapes",
    type=data.named_shape,
    multiple=True,
    metavar="NAME=1,28,28",
    help="Fix an input's dynamic axes.",
)
@examples.tolerance_option
@display.json_option
def to_tflite(
    model: Path,
    output: Path,
    signature: str,
    quantize: Any,
    samples: tuple[str, ...],
    shapes: tuple[tuple[str, list[int]], ...],
    tolerance: float | None,
    as_json: bool,
) -> None:
    """Convert a model to TFLite, and show how far its outputs are from the original's."""
    check_name(output, "a TFLite model", ".tflite")
    check_output(output, model, *samples)
    with client_for("tensorflow") as client, display.working(f"Converting {model.name}"):
        loaded = client.tensorflow.load(_loadable(model), clear_devices=True)
        result = loaded.to_tflite(
            output,
            quantize=quantize,
            samples=examples.read(samples),
            signature=signature,
            input_shapes=dict(shapes),
            tolerance=tolerance,
        )
    if as_json:
        display.print_json(result)
    else:
        display.say(f"Wrote {output}, of {format_size(result.size)}.", "bold")
        show_layers(result)
        examples.show_errors(result.verification)


def _loadable(path: Path) -> Path:
    if holds_onnx(path):
        return path
    worker, loadable = identify(path)
    if worker != "tensorflow":
        raise InvalidModelError(f"{path} is for the {worker} worker, not TensorFlow")
    return loadable


def _show_placement(report: Placement, top: int) -> None:
    counts = Counter(op.device for op in report.ops)
    seconds = {name: sum(op.seconds for op in report.ops if op.device == name) for name in counts}
    display.table(
        ("Device", "Ops", "Time"),
        ((d, counts[d], format_milliseconds(seconds[d])) for d in sorted(counts)),
    )
    shown = sorted(report.ops, key=lambda op: -op.seconds)[:top] if top else report.ops
    if len(shown) < len(report.ops):
        display.say(f"The {top} slowest of {len(report.ops)} ops:")
    rows = ((op.op, op.device, format_milliseconds(op.seconds), op.runs, op.name) for op in shown)
    display.table(("Op", "Device", "Time", "Runs", "Node"), rows)
    if report.copies:
        copies = ((c.source, c.destination, format_size(c.bytes), c.tensor) for c in report.copies)
        display.table(("Copied from", "To", "Size", "Made by"), copies)
    else:
        display.say("Nothing was copied between devices.")
