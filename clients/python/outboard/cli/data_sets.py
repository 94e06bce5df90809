"""``outboard data``, and the options with which any command reads a data set."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import click

from outboard import pytorch
from outboard.cli import display
from outboard.cli.connecting import running
from outboard.wire.sizes import format_size
from outboard.wire.tensors import dtype_name

F = TypeVar("F", bound=Callable[..., Any])

_LISTED = 50
_OPTIONS: dict[str, dict[str, Any]] = {
    "label": {"help": "The column to learn. Default: 'label' or 'target'."},
    "text": {"help": "The one column that a text model takes."},
    "ignore": {"help": "A column to leave out.", "multiple": True},
    "categories": {"help": "A column to read as text, whatever it holds.", "multiple": True},
    "decimal": {"help": "The decimal mark, if the file does not settle it.", "metavar": ".|,"},
    "missing": {
        "help": "Another way to write no value.",
        "multiple": True,
        "metavar": "TEXT",
    },
}


def reading_options(command: F) -> F:
    for name, settings in reversed(_OPTIONS.items()):
        command = click.option(f"--{name}", **{"metavar": "COLUMN", **settings})(command)
    return command


def upload(
    worker: pytorch.PyTorch, path: Path, given: Mapping[str, Any], show: Callable[..., object]
) -> pytorch.DataSet:
    """``given`` has the values of ``reading_options``, and ``show`` is ``display.working``'s."""

    def on_progress(done: int, total: int) -> None:
        verb = "Sending" if done < total else "Reading"
        show(description=display.printable(f"{verb} {path.name}"), completed=done, total=total)

    options = {name: given[name] for name in _OPTIONS}
    return worker.dataset(path, **options, on_progress=on_progress)


@click.group()
def data() -> None:
    """Add, list and delete the data sets that jobs train on."""


@data.command()
@click.argument("path", type=click.Path(exists=True, path_type=Path))
@reading_options
@display.json_option
def add(path: Path, as_json: bool, **given: Any) -> None:
    """Store a table, a .npz file or a folder of pictures, and show how it was read."""
    with running("pytorch") as (client, _), display.working("Reading") as show:
        added = upload(client.pytorch, path, given, show)
    _show(added, as_json)


@data.command("list")
@click.argument("data_set", metavar="[ID]", required=False)
@display.json_option
def list_(data_set: str | None, as_json: bool) -> None:
    """List the data sets in the store, or show one's columns and classes."""
    with running("pytorch") as (client, _):
        if data_set:
            _show(client.pytorch.stored_dataset(data_set), as_json)
            return
        found = client.pytorch.datasets()
    if as_json:
        display.print_json([each.info for each in found])
    elif found:
        rows = (
            (e.id, e.source, e.kind, e.rows, e.label or "", format_size(e.info.size_bytes))
            for e in found
        )
        display.table(("Id", "Source", "Kind", "Rows", "Label", "Size"), rows)
    else:
        display.say("The store has no data sets.")


@data.command()
@click.argument("data_set", metavar="ID")
def delete(data_set: str) -> None:
    """Delete a data set, unless a job that is queued or running has it."""
    with running("pytorch") as (client, _):
        client.pytorch.stored_dataset(data_set).delete()
    display.say(f"Deleted data set {data_set}.")


def _show(data_set: pytorch.DataSet, as_json: bool) -> None:
    if as_json:
        display.print_json(data_set.info)
        return
    label = f", labelled by {data_set.label!r}" if data_set.label else ", with no label"
    display.say(f"Data set {data_set.id} has {data_set.rows} rows{label}.")
    columns = [
        (each.name, dtype_name(each.dtype), list(each.shape[1:]) or "", each.missing or "")
        for each in data_set.info.columns
    ]
    tables: dict[tuple[str, ...], list[Any]] = {
        ("Column", "Type", "Shape", "Missing"): columns,
        ("Class", "Rows"): list(data_set.classes.items()),
    }
    for headings, rows in tables.items():
        if rows:
            display.table(headings, rows[:_LISTED])
        if len(rows) > _LISTED:
            display.say(f"And {len(rows) - _LISTED} more; --json gives them all.")
