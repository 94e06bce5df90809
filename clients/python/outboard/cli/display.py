"""Tables, JSON and progress bars. Names from users' files stay text: no markup, no escapes."""

import dataclasses
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from functools import partial
from itertools import groupby
from typing import Any

import click
import numpy as np
from google.protobuf.duration_pb2 import Duration
from google.protobuf.message import Message
from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TaskProgressColumn, TextColumn
from rich.table import Table
from rich.text import Text

from outboard import Spec, transfer_progress
from outboard.wire.pretrained import is_hub_name
from outboard.wire.sizes import format_size
from outboard.wire.tensors import Array, dtype_code, dtype_name

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of tables.")

_PIPED_WIDTH = 160
_PREVIEWED = 6


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def say(text: str = "", style: str = "") -> None:
    _console().print(Text(printable(text), style), soft_wrap=True)


def warn(text: str) -> None:
    Console(stderr=True).print(Text(f"warning: {printable(text)}", "yellow"), soft_wrap=True)


def clear() -> None:
    """A terminal's screen. A pipe gets nothing."""
    _console().clear()


def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column in columns:
        grid.add_column(column, overflow="fold")
    for row in rows:
        grid.add_row(*(Text(printable(str(cell))) for cell in row))
    _console().print(grid)
    say()


def signature_table(inputs: Sequence[Spec], outputs: Sequence[Spec]) -> None:
    sides = (("input", inputs), ("output", outputs))
    rows = ((side, s.name, s.dtype, shape(s.shape)) for side, specs in sides for s in specs)
    table(("", "Name", "Type", "Shape"), rows)


def outputs_table(outputs: Mapping[str, Array]) -> None:
    rows = (
        (name, dtype_name(dtype_code(array.dtype)), shape(array.shape), _preview(array))
        for name, array in outputs.items()
    )
    table(("Output", "Type", "Shape", "Values"), rows)


def shape(dims: Sequence[int] | None) -> str:
    if dims is None:
        return "unknown"
    return " x ".join("any" if size < 0 else str(size) for size in dims) or "scalar"


def ranges(numbers: Sequence[int]) -> str:
    """[0, 1, 2, 5] as "0-2, 5"."""
    runs = ([n for _, n in run] for _, run in groupby(enumerate(numbers), lambda p: p[1] - p[0]))
    return ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)


def duration(seconds: float) -> str:
    return str(timedelta(seconds=math.ceil(min(seconds, 1e9))))


def fields_of(message: Message) -> dict[str, Any]:
    """Every field, with 64-bit integers as numbers, where protobuf's own JSON has strings.

    An optional number that is not set is None, and not zero.
    """
    fields = message.DESCRIPTOR.fields
    optional = (each.name for each in fields if each.has_presence and not each.message_type)
    unset = {name for name in optional if not message.HasField(name)}
    return {f.name: None if f.name in unset else getattr(message, f.name) for f in fields}


def print_json(value: Any) -> None:
    click.echo(json_text(value))


def json_text(value: Any) -> str:
    return json.dumps(_plain(value), allow_nan=False)


@contextmanager
def working(description: str) -> Iterator[Callable[..., None]]:
    """On a terminal, a spinner that becomes a bar while a large file moves.

    It yields a function that takes ``completed``, ``total`` and ``description``.
    """
    console = Console(stderr=True)
    columns = (SpinnerColumn(), TextColumn("{task.description}", markup=False))
    bar = Progress(
        *columns,
        BarColumn(),
        TaskProgressColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not console.is_terminal,
    )
    update = partial(bar.update, bar.add_task(printable(description), total=None))
    with bar, transfer_progress(lambda done, total: update(completed=done, total=total)):
        yield update


@contextmanager
def loading(description: str, source: object) -> Iterator[None]:
    """Like ``working``. With no terminal, a download from the hub gets a line for each quarter."""
    quarters: set[int] = set()

    def report(done: int, total: int) -> None:
        if (quarter := 4 * done // total) not in quarters:
            quarters.add(quarter)
            click.echo(
                f"Downloading {source}: {done / total:.0%} of {format_size(total)}", err=True
            )

    in_lines = is_hub_name(source) and not Console(stderr=True).is_terminal
    with working(description), transfer_progress(report) if in_lines else nullcontext():
        yield


def _preview(array: Array) -> str:
    shown = array.ravel()[:_PREVIEWED].tolist()
    text = " ".join(f"{v:.5g}" if isinstance(v, float | complex) else str(v) for v in shown)
    if array.size <= _PREVIEWED:
        return text
    if array.dtype.kind not in "fiu":
        return f"{text} ..."
    return f"{text} ... (largest {array.max():.5g}, at {np.argmax(array)})"


def _console() -> Console:
    console = Console(highlight=False)
    return console if console.is_terminal else Console(highlight=False, width=_PIPED_WIDTH)


def _plain(value: Any) -> Any:
    """In the types that JSON has. It has no NaN or infinity, so those become strings."""
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, Duration):
        value = value.ToTimedelta().total_seconds()
    if isinstance(value, Message):
        value = fields_of(value)
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [_plain(item) for item in value]
    if isinstance(value, complex):
        return _plain([value.real, value.imag])
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
