"""The ``outboard caffe`` commands that take any of Caffe's files, valid or not."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from outboard.caffe import Message
from outboard.caffe._message import FORMAT_OF_SUFFIX
from outboard.cli import display
from outboard.cli.caffe_options import output_option
from outboard.cli.connecting import client_for
from outboard.cli.outputs import check_output
from outboard.cli.paths import EXISTING_FILE

_PREVIEWED = 80
_file_argument = click.argument("file", type=EXISTING_FILE)
_message_option = click.option(
    "--message", default="", help="Its type, unless it is a net, solver, solver state or mean."
)
_format_option = click.option(
    "--format",
    "form",
    type=click.Choice(["text", "binary", "json"]),
    help="The default follows the output's suffix, or else the input.",
)


@contextmanager
def _opened(file: Path, kind: str) -> Iterator[Message]:
    with client_for("caffe") as client, display.working(f"Reading {file.name}"):
        yield client.caffe.open(file, kind)


def _check_output(output: Path, file: Path, form: str | None) -> None:
    """A file may be edited in place, but --format does not turn it into another."""
    is_named = output.suffix.lower() in FORMAT_OF_SUFFIX
    check_output(output, file if form and not is_named else None)


def _assignment(text: str) -> tuple[str, str]:
    path, equals, value = text.partition("=")
    if not equals:
        raise click.BadParameter(f"{text!r} should look like eps=0.001")
    return path.strip(), value.strip()


@click.command()
@_file_argument
@click.argument("path", default="")
@_message_option
@display.json_option
def fields(file: Path, path: str, message: str, as_json: bool) -> None:
    """Show which fields are set. A PATH such as layer.3.batch_norm_param goes deeper."""
    with _opened(file, message) as opened:
        state = opened.read(path)
    for warning in state.warnings:
        display.warn(warning)
    if as_json:
        display.print_json(state)
        return
    display.say(f"{state.type}, {state.byte_size:,} bytes", "bold")
    rows = (
        (
            f.name,
            "set" if f.present else "default",
            f.value[:_PREVIEWED] + "..." * (len(f.value) > _PREVIEWED),
        )
        for f in state.fields
        if f.present or f.value not in ("[]", "{ }")
    )
    display.table(("Field", "", "Value"), rows)
    if state.unknown_fields:
        display.table(("Unknown field", "Text"), ((f.path, f.text) for f in state.unknown_fields))
    for missing in state.missing_required:
        display.warn(f"the required field {missing} is absent")


@click.command("set")
@_file_argument
@click.argument("values", nargs=-1, type=_assignment, metavar="[FIELD=VALUE]...")
@click.option("--layer", "layers", multiple=True, help="Edit the layers of this name.")
@click.option("--type", "types", multiple=True, help="Edit all layers of this type.")
@click.option("--clear", multiple=True, metavar="FIELD", help="Make this field absent.")
@output_option("file")
@_format_option
@_message_option
def set_fields(
    file: Path,
    values: tuple[tuple[str, str], ...],
    layers: tuple[str, ...],
    types: tuple[str, ...],
    clear: tuple[str, ...],
    output: Path,
    form: str | None,
    message: str,
) -> None:
    """Set or clear fields: of the file's own message, or of some of a net's layers.

    For example: set deploy.prototxt --type BatchNorm eps=0.001 -o new.prototxt
    """
    if not (values or clear):
        raise click.UsageError("give a FIELD=VALUE, or a field to --clear")
    _check_output(output, file, form)
    with _opened(file, message) as opened:
        changed = opened.set(
            {**dict.fromkeys(clear), **dict(values)}, layers=layers, layer_types=types
        )
        opened.save(output, form)
    display.say(f"Wrote {output}{'' if changed else ', in which nothing changed'}.")


@click.command()
@_file_argument
@output_option("file")
@_format_option
@click.option("--upgrade", is_flag=True, help="Bring an old net or solver to the current format.")
@click.option("--discard-unknown", is_flag=True, help="Drop the fields of other forks.")
@_message_option
def rewrite(
    file: Path, output: Path, form: str | None, upgrade: bool, discard_unknown: bool, message: str
) -> None:
    """Write a file again as text, binary or JSON."""
    _check_output(output, file, form)
    with _opened(file, message) as opened:
        if upgrade:
            opened.upgrade()
        if discard_unknown:
            opened.discard_unknown_fields()
        opened.save(output, form)
    display.say(f"Wrote {output}.")


@click.command()
@click.argument("first", type=EXISTING_FILE)
@click.argument("second", type=EXISTING_FILE)
@display.json_option
def diff(first: Path, second: Path, as_json: bool) -> None:
    """Show how two prototxts or two .caffemodels differ. The status is 1 if they do."""
    with client_for("caffe") as client, display.working("Comparing"):
        differences = client.caffe.diff(first, second)
    if as_json:
        display.print_json({"differences": differences})
    elif differences:
        rows = (
            (d.layer, d.path or "(the layer)", d.first or "absent", d.second or "absent")
            for d in differences
        )
        display.table(("Layer", "Field", "First", "Second"), rows)
    else:
        display.say("The nets are the same.")
    click.get_current_context().exit(bool(differences))
