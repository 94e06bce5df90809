"""The examples that a conversion is calibrated and verified on."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import click
import numpy as np

from outboard import Spec, Verification
from outboard.cli import data
from outboard.errors import InvalidArgumentError
from outboard.tensorflow import Model

Shapes: TypeAlias = Mapping[str, Sequence[int] | None]

option = click.option(
    "--samples",
    multiple=True,
    metavar="[NAME=]INPUT",
    help="Examples along the first axis, to verify and to calibrate on.",
)
tolerance_option = click.option(
    "--tolerance",
    "--max-error",
    type=click.FloatRange(min=0),
    help="Write nothing past this share of an output's largest value. The default is 1e-4, and "
    "none with --quantize.",
)


def read(arguments: Sequence[str], shapes: Shapes) -> list[dict[str, Any]]:
    """Cuts each input along its first axis, into pieces of the shape that the model takes."""
    pieces = {}
    for name, values in data.read_inputs(arguments, list(shapes)).items():
        shape = shapes.get(name)
        rank = (np.array(values, object) if isinstance(values, list) else np.asarray(values)).ndim
        if not rank:
            raise InvalidArgumentError(f"the samples of {name!r} need a first axis")
        if shape is not None and rank > len(shape):
            pieces[name] = list(values)
        else:
            step = max(shape[0], 1) if shape else 1
            pieces[name] = [values[start : start + step] for start in range(0, len(values), step)]
    if len({len(each) for each in pieces.values()}) > 1:
        raise InvalidArgumentError("the inputs have different numbers of samples")
    return [dict(zip(pieces, call, strict=True)) for call in zip(*pieces.values(), strict=True)]


def inputs_of(model: Model, signature: str) -> Sequence[Spec]:
    if (key := signature or model.default_signature) not in model.signatures:
        raise InvalidArgumentError(f"pick a --signature from {list(model.signatures)}, not {key!r}")
    return model.signatures[key].inputs


def described(report: Verification) -> str:
    count = report.samples
    return f"{count} sample{'s' * (count > 1)}" if count else "made-up inputs"
