"""The examples that a conversion is calibrated and verified on."""

from collections.abc import Sequence

import click

from outboard import StackedSamples, Verification
from outboard.cli import data

option = click.option(
    "--samples",
    multiple=True,
    metavar="[NAME=]INPUT",
    help="Examples along the first axis, to verify and to calibrate on.",
)
tolerance_option = click.option(
    "--tolerance",
    type=click.FloatRange(min=0),
    help="Write nothing past this share of an output's largest value. The default is 1e-4, and "
    "none with --quantize.",
)


def read(arguments: Sequence[str], channels_first: bool = False) -> list[StackedSamples]:
    named, unnamed = data.read_arguments(arguments)
    return [StackedSamples(*unnamed, named, channels_first=channels_first)] if arguments else []


def described(report: Verification) -> str:
    count = report.samples
    return f"{count} sample{'s' * (count > 1)}" if count else "random inputs"
