"""The examples that a conversion is calibrated and verified on."""

from collections.abc import Sequence

import click

from outboard import StackedSamples, Verification
from outboard.cli import data, display

option = click.option(
    "--samples",
    multiple=True,
    metavar="[NAME=]INPUT",
    help="Examples along the first axis, to verify and to calibrate on.",
)
tolerance_option = click.option(
    "--tolerance",
    type=click.FloatRange(min=0),
    help="Write nothing past this share of an output's largest value. The default is 1e-4, or 1e-2 "
    "for a float16 model. With --quantize, sensitive layers stay wide to meet it, or by default to "
    "keep the answers.",
)


def read(arguments: Sequence[str], channels_first: bool = False) -> list[StackedSamples]:
    named, unnamed = data.read_arguments(arguments)
    return [StackedSamples(*unnamed, named, channels_first=channels_first)] if arguments else []


def described(report: Verification) -> str:
    count = report.samples
    held_out = "held-out " * bool(report.calibration_samples)
    return f"{count} {held_out}sample{'s' * (count > 1)}" if count else "random inputs"


def show_answers(report: Verification) -> None:
    """What the owner of a quantized model cares about."""
    rows = [
        (
            name,
            f"{output.cosine:.4f}",
            f"{output.min_cosine:.4f}",
            f"{output.top_class:.0%}" if output.HasField("top_class") else "",
        )
        for name, output in report.outputs.items()
        if output.HasField("cosine")
    ]
    if rows:
        display.table(("Output", "Cosine similarity", "Worst sample", "Same top class"), rows)


def show_errors(report: Verification) -> None:
    if report.not_verified:  # A warning has said why.
        return
    display.say(f"Error on {described(report)}:")
    rows = (
        (name, *(f"{x:.3g}" for x in (e.difference, e.max_absolute, e.mean_absolute, e.relative)))
        for name, e in report.outputs.items()
    )
    display.table(("Output", "Difference", "Largest", "Mean", "Relative"), rows)
