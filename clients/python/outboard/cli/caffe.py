"""``outboard caffe``."""

import math
from pathlib import Path
from typing import Any

import click
import numpy as np

from outboard._client.file_names import check_name
from outboard.caffe import BatchNorm, Layer, Net
from outboard.caffe._net import check_weights_name
from outboard.cli import caffe_messages, display
from outboard.cli.caffe_options import NetFiles, output_option, takes_net
from outboard.cli.connecting import client_for
from outboard.cli.outputs import check_output, is_same_file
from outboard.cli.paths import NEW_FILE

_BATCH_NORM_FIELDS = ("use_global_stats", "moving_average_fraction", "eps")


@click.group(
    commands=[
        caffe_messages.diff,
        caffe_messages.fields,
        caffe_messages.rewrite,
        caffe_messages.set_fields,
    ]
)
def caffe() -> None:
    """Work with Caffe nets. 'outboard run' runs them."""


@caffe.command()
@takes_net
@display.json_option
def inspect(files: NetFiles, as_json: bool) -> None:
    """Show a net's layers, shapes, FLOPs and BatchNorm parameters."""
    inspect_net(files, as_json)


@caffe.command()
@takes_net
@display.json_option
def check(files: NetFiles, as_json: bool) -> None:
    """List every problem. The status is 1 if any keeps the net from loading or running."""
    with client_for("caffe") as client, display.working(f"Checking {files.definition.name}"):
        problems = client.caffe.check(files.definition, files.weights, **files.options)
    if as_json:
        display.print_json({"problems": problems})
    else:
        for problem in problems:
            display.say(f"{problem.severity}: {problem.text}")
        if not problems:
            display.say("No problems.")
    click.get_current_context().exit(any(each.severity != "warning" for each in problems))


@caffe.command()
@takes_net
@output_option("prototxt")
@click.option("--output-weights", type=NEW_FILE, help="Default: the output, as .caffemodel.")
@display.json_option
def fold(files: NetFiles, output: Path, output_weights: Path | None, as_json: bool) -> None:
    """Fold BatchNorm and Scale into the layers before them."""
    weights = output_weights or output.with_suffix(".caffemodel")
    if weights.resolve() == output.resolve():
        raise click.UsageError(
            "--output is the prototxt, so it needs a name apart from the weights"
        )
    if not output_weights and files.weights and is_same_file(weights, files.weights):
        raise click.UsageError(f"this would replace {weights}; to mean that, give --output-weights")
    files.check_new_definition(output)
    check_weights_name(weights)
    check_output(weights, files.definition)
    with files.loaded() as net, display.working("Folding"):
        folded = net.fold_batch_norm()
        folded.save(output, weights)
    if as_json:
        display.print_json({"folded": folded.folded, "skipped": folded.skipped})
        return
    if folded.skipped:
        display.table(("Skipped", "Because"), folded.skipped.items())
    total = len(folded.folded) + len(folded.skipped)
    display.say(f"Folded {len(folded.folded)} of {total} layers. Wrote {output} and {weights}.")


@caffe.command()
@takes_net
@output_option("prototxt")
def deploy(files: NetFiles, output: Path) -> None:
    """Derive a deploy net from a training net. The same weights fit it."""
    files.check_new_definition(output)
    with files.loaded() as net:
        derived = net.deploy()
        derived.save(output)
    for note in derived.notes:
        display.say(f"{note[0].upper()}{note[1:]}.")
    display.say(f"Wrote {output}.")


@caffe.command()
@takes_net
@output_option("ONNX file")
@click.option("--blob", "blobs", multiple=True, help="A blob to output, in place of the net's own.")
@click.option("--fixed-batch", is_flag=True, help="Keep the net's batch size.")
@click.option("--fixed-size", is_flag=True, help="Keep the net's height and width.")
@click.option("--expose-state", is_flag=True, help="Make recurrent state an input and an output.")
def onnx(files: NetFiles, output: Path, blobs: tuple[str, ...], **options: Any) -> None:
    """Convert a net to ONNX."""
    check_name(output, "ONNX", ".onnx")
    files.check_output(output)
    with files.loaded() as net, display.working("Converting"):
        net.to_onnx(output, outputs=blobs, **options)
    warn_of_problems(net)
    display.say(f"Wrote {output}.")


@caffe.command()
@takes_net
@output_option("SVG file")
def draw(files: NetFiles, output: Path) -> None:
    """Draw a net."""
    check_name(output, "a drawing", ".svg")
    files.check_output(output)
    with files.loaded() as net:
        net.draw(output)
    display.say(f"Wrote {output}.")


def inspect_net(files: NetFiles, as_json: bool) -> None:
    with files.loaded() as net:
        norms = net.batch_norms()
    warn_of_problems(net)
    if not as_json:
        show_net(net, norms)
        return
    shared = ("name", "inputs", "outputs", "parameter_count", "flops", "problems")
    display.print_json(
        {
            "worker": "caffe",
            **{name: getattr(net, name) for name in shared},
            "blobs": net.blob_shapes,
            "layers": [_layer_json(layer) for layer in net.layers],
            "batch_norms": norms,
        }
    )


def warn_of_problems(net: Net) -> None:
    for problem in net.problems:
        display.warn(problem.text)


def show_net(net: Net, norms: dict[str, BatchNorm]) -> None:
    totals = f"{len(net.layers)} layers, {net.parameter_count:,} parameters, {net.flops:,} FLOPs"
    display.say(f"{net.name or 'Net'}: {totals}", "bold")
    rows = (
        (
            layer.name,
            layer.type,
            ", ".join(layer.bottoms),
            ", ".join(layer.tops),
            ", ".join(display.shape(net.blob_shapes[top]) for top in layer.tops),
            *(
                f"{n:,}" if n else ""
                for n in (sum(map(math.prod, layer.param_shapes)), layer.flops)
            ),
        )
        for layer in net.layers
    )
    display.table(("Layer", "Type", "Bottoms", "Tops", "Shape", "Parameters", "FLOPs"), rows)
    if layers := [layer for layer in net.layers if layer.type == "BatchNorm"]:
        settings = (_batch_norm_row(layer, norms[layer.name]) for layer in layers)
        display.table(("BatchNorm", *_BATCH_NORM_FIELDS), settings)


def _batch_norm_row(layer: Layer, norm: BatchNorm) -> list[str]:
    cells = [layer.name]
    for name in _BATCH_NORM_FIELDS:
        origin = " (from the phase)" if name == "use_global_stats" else " (default)"
        is_set = name in _set_fields(layer)
        cells.append(f"{_as_written(getattr(norm, name))}{'' if is_set else origin}".lower())
    return cells


def _set_fields(layer: Layer) -> dict[str, Any]:
    fields = layer.definition.batch_norm_param.ListFields()
    return {field.name: _as_written(value) for field, value in fields if not field.message_type}


def _as_written(value: float | bool) -> float | bool:
    """0.999, not the 0.9990000128746033 that a float field holds."""
    return value if isinstance(value, bool) else float(str(np.float32(value)))


def _layer_json(layer: Layer) -> dict[str, Any]:
    fields = {name: value for name, value in vars(layer).items() if name != "definition"}
    return (
        {**fields, "batch_norm_param": _set_fields(layer)} if layer.type == "BatchNorm" else fields
    )
