"""``outboard caffe``."""

import math
import re
from pathlib import Path
from typing import Any

import click
import numpy as np

from outboard.caffe import Layer, Net
from outboard.cli import display
from outboard.cli.connecting import client_for
from outboard.cli.paths import EXISTING_FILE

_BATCH_NORM_FIELDS = ("use_global_stats", "moving_average_fraction", "eps")


def _input_shape(text: str) -> tuple[str, list[int]]:
    name, _, dims = text.rpartition("=")
    if not (name and re.fullmatch(r"[0-9]{1,12}( *[,x] *[0-9]{1,12})*", dims)):
        raise click.BadParameter(f"{text!r} should look like data=1,3,224,224")
    return name, [int(size) for size in re.split("[,x]", dims)]


@click.group()
def caffe() -> None:
    """Work with Caffe nets."""


@caffe.command()
@click.argument("prototxt", type=EXISTING_FILE)
@click.option("--weights", type=EXISTING_FILE, help="A .caffemodel to check against the net.")
@click.option(
    "--input-shape",
    "shapes",
    type=_input_shape,
    multiple=True,
    metavar="NAME=DIMS",
    help="Such as data=1,3,224,224.",
)
@click.option("--phase", type=click.Choice(["TEST", "TRAIN"], case_sensitive=False), default="TEST")
@click.option("--stage", "stages", multiple=True, help="A stage that selects layers.")
@click.option("--level", type=int, default=0, help="The level that selects layers.")
@display.json_option
def inspect(
    prototxt: Path, weights: Path | None, shapes: tuple[tuple[str, list[int]], ...], **options: Any
) -> None:
    """Show a net's layers, blob shapes and BatchNorm parameters."""
    inspect_net(prototxt, weights, input_shapes=dict(shapes), **options)


def inspect_net(prototxt: Path, weights: Path | None, *, as_json: bool, **options: Any) -> None:
    with client_for("caffe") as client, display.working(f"Reading {prototxt.name}"):
        net = client.caffe.load(prototxt, weights, **options)
    for warning in net.warnings:
        display.warn(warning)
    if as_json:
        summary = {
            "worker": "caffe",
            "name": net.name,
            "inputs": net.inputs,
            "outputs": net.outputs,
        }
        layers = [_layer_json(layer) for layer in net.layers]
        display.print_json(
            {**summary, "blobs": net.blob_shapes, "layers": layers, "warnings": net.warnings}
        )
    else:
        show_net(net)


def show_net(net: Net) -> None:
    counts = [sum(map(math.prod, layer.param_shapes)) for layer in net.layers]
    display.say(
        f"{net.name or 'Net'}: {len(net.layers)} layers, {sum(counts):,} parameters", "bold"
    )
    rows = (
        (
            layer.name,
            layer.type,
            ", ".join(layer.bottoms),
            ", ".join(layer.tops),
            ", ".join(display.shape(net.blob_shapes[top]) for top in layer.tops),
            f"{count:,}" if count else "",
        )
        for layer, count in zip(net.layers, counts, strict=True)
    )
    display.table(("Layer", "Type", "Bottoms", "Tops", "Shape", "Parameters"), rows)
    if norms := [layer for layer in net.layers if layer.type == "BatchNorm"]:
        display.table(("BatchNorm", *_BATCH_NORM_FIELDS), map(_batch_norm_row, norms))


def _batch_norm(layer: Layer) -> dict[str, Any]:
    """The fields that the file sets."""
    fields = layer.definition.batch_norm_param.ListFields()
    return {field.name: _as_written(value) for field, value in fields}


def _batch_norm_row(layer: Layer) -> list[object]:
    settings = layer.definition.batch_norm_param
    cells = {
        name: f"{_as_written(getattr(settings, name))} (default)" for name in _BATCH_NORM_FIELDS
    }
    cells["use_global_stats"] = "follows the phase"
    return [layer.name, *(cells | _batch_norm(layer)).values()]


def _as_written(value: float | bool) -> float | bool:
    """0.999, not the 0.9990000128746033 that a float field holds."""
    return value if isinstance(value, bool) else float(str(np.float32(value)))


def _layer_json(layer: Layer) -> dict[str, Any]:
    fields = {name: value for name, value in vars(layer).items() if name != "definition"}
    return (
        {**fields, "batch_norm_param": _batch_norm(layer)} if layer.type == "BatchNorm" else fields
    )
