"""``outboard tflite quantize``, and how any command shows a quantized file."""

from collections import Counter
from pathlib import Path
from typing import Any

import click

from outboard._client.file_names import check_name
from outboard.cli import display, samples
from outboard.cli.connecting import client_for
from outboard.cli.outputs import check_output
from outboard.cli.paths import EXISTING_FILE, NEW_FILE
from outboard.tflite import QUANTIZE_MODES, Conversion
from outboard.wire.sizes import format_size

MODES_HELP = "int8 and integer need --samples. integer has no float at all, as Ethos-U needs."
_SHOWN_LAYERS = 10
_KEPT_AS = {
    "int8": "int8",
    "int16": "int16",
    "dynamic": "dynamic int8",
    "int8_weights": "float with int8 weights",
    "float16_weights": "float with float16 weights",
    "float32": "float32",
}


@click.command()
@click.argument("source", metavar="IN", type=EXISTING_FILE)
@click.argument("target", metavar="OUT", type=NEW_FILE)
@click.option(
    "--quantize",
    "mode",
    type=click.Choice(list(QUANTIZE_MODES)),
    default="int8",
    show_default=True,
    help=MODES_HELP,
)
@samples.option
@samples.tolerance_option
@click.option("--signature", default="", help="The signature that the samples are for.")
@display.json_option
def quantize(source: Path, target: Path, as_json: bool, **given: Any) -> None:
    """Quantize a float TFLite file, and keep its sensitive layers in 16 bits or float."""
    check_name(target, "a TFLite model", ".tflite")
    check_output(target, source, *given["samples"])
    check_samples(given["mode"], given["samples"])
    given["samples"] = samples.read(given["samples"])
    with client_for("tflite") as client, display.working(f"Quantizing {source.name}"):
        result = client.tflite.load(source).quantize(target, **given)
    if as_json:
        display.print_json(result)
        return
    show_layers(result)
    samples.show_errors(result.verification)
    samples.show_answers(result.verification)
    share = result.size / source.stat().st_size
    display.say(f"Wrote {target}, of {format_size(result.size)}: {share:.0%} of {source}.", "bold")


def check_samples(mode: str | None, given: Any) -> None:
    if mode in ("int8", "integer") and not given:
        raise click.UsageError(f"--quantize {mode} needs --samples to calibrate on")


def show_layers(result: Conversion) -> None:
    if not result.layers:
        return
    counts = Counter(layer.precision for layer in result.layers)
    parts = (f"{counts[key]} in {text}" for key, text in _KEPT_AS.items() if counts[key])
    display.say(f"Layers: {', '.join(parts)}.")
    if result.float_ops:
        display.say(f"Other ops in float: {', '.join(result.float_ops)}.")
    if sensitive := result.sensitive_layers:
        rows = (
            (layer.name, layer.op, _KEPT_AS[layer.precision], f"{layer.error:.1%}")
            for layer in sensitive[:_SHOWN_LAYERS]
        )
        display.table(("Sensitive layer", "Op", "Kept in", "Error if narrower"), rows)
    if len(sensitive) > _SHOWN_LAYERS:
        display.say(f"Those are the worst {_SHOWN_LAYERS} of {len(sensitive)}; --json lists all.")
