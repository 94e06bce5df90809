"""Text, pictures and table rows from the command line, for a model with a task, and its answers."""

import json
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np

from outboard import Spec
from outboard._client.files import read_bytes
from outboard.cli import data, display, tables
from outboard.errors import InvalidArgumentError
from outboard.wire.tensors import Array
from outboard.wire.text import TextError, decode_text

lines_option = click.option(
    "--lines", is_flag=True, help="Take each line of a text file as a text, and not the whole."
)

_TABLES = (".csv", ".tsv")
_ARRAYS = (".json", ".npy", ".npz")
_PICTURES = (".jpg", ".jpeg", ".png", ".webp")
_FILES = (*_TABLES, *_ARRAYS, *_PICTURES, ".jsonl", ".txt", ".md")
_ROWS_IN_A_CALL = 256
_BYTES_IN_A_CALL = 2 << 20
_TITLE_WIDTH = 60


class Cell(NamedTuple):
    value: bytes | float
    #: How the answers name it.
    title: str


class Rows:
    """A column of cells for each input. A single cell stands for every row."""

    def __init__(
        self,
        arguments: Sequence[str],
        task: str,
        inputs: Sequence[Spec],
        lines: bool,
        missing: Sequence[str],
    ) -> None:
        self._is_table = task.startswith("table")
        self._specs = {spec.name: spec for spec in inputs if not spec.optional}
        #: A table model also takes the columns that it does not use, such as an id.
        self._names = [spec.name for spec in inputs]
        self._lines, self._missing = lines, missing
        self._columns: dict[str, list[Cell]] = {}
        split = [self._split(argument) for argument in arguments]
        for name, value in sorted(split, key=lambda pair: pair[0] != "query"):
            if not name or name in self._specs:
                self._add_argument(name, value)
        if lacking := [name for name in self._specs if not self._columns.get(name)]:
            advice = ", or NAME= for a value that is missing" * self._is_table
            raise InvalidArgumentError(f"give the model {lacking}, as NAME=VALUE{advice}")
        counts = {name: len(self._columns[name]) for name in self._specs}
        self.count = max(counts.values())
        if set(counts.values()) - {1, self.count}:
            raise InvalidArgumentError(f"the inputs have different numbers of rows: {counts}")

    def run(self, run: Callable[[dict[str, Array]], Mapping[str, Array]]) -> dict[str, Array]:
        """In calls that are small enough for any worker."""
        replies = [run(self._arrays(rows)) for rows in self._parts()]
        return {name: np.concatenate([each[name] for each in replies]) for name in replies[0]}

    def show(self, outputs: Mapping[str, Array]) -> None:
        shown = [name for name in outputs if name not in ("scores", "tokens")]
        last = list(self._specs)[-1]
        titles = [
            str(row + 1) if self._is_table else self._cell(last, row).title
            for row in range(self.count)
        ]
        display.table(
            ["Row" if self._is_table else last.capitalize(), *map(str.capitalize, shown)],
            (
                [t, *(_readable(outputs[name][row]) for name in shown)]
                for row, t in enumerate(titles)
            ),
        )

    def _cell(self, name: str, row: int) -> Cell:
        return (column := self._columns[name])[row % len(column)]

    def _parts(self) -> Iterator[range]:
        start = size = 0
        for row in range(self.count):
            values = (self._cell(name, row).value for name in self._specs)
            size += (added := sum(len(each) for each in values if isinstance(each, bytes)))
            if row > start and (row - start == _ROWS_IN_A_CALL or size > _BYTES_IN_A_CALL):
                yield range(start, row)
                start, size = row, added
        yield range(start, self.count)

    def _arrays(self, rows: range) -> dict[str, Array]:
        return {
            name: np.array(
                [self._cell(name, row).value for row in rows],
                object if spec.dtype == "string" else spec.dtype,
            )
            for name, spec in self._specs.items()
        }

    def _split(self, argument: str) -> tuple[str, str]:
        """The input that it names, if any, and the rest. A column's name may hold anything."""
        for at in (at for at, character in enumerate(argument) if character == "="):
            if name := tables.find(argument[:at], self._names):
                return name, argument[at + 1 :]
        pattern = r"([^\[{=][^=]*)=" if self._is_table else r"(\w+)="
        if (named := re.match(pattern, argument)) and not os.path.exists(argument):  # noqa: PTH110
            raise InvalidArgumentError(
                f"the model has no input {named[1]!r}; it takes {list(self._specs)}"
            )
        return "", argument

    def _add_argument(self, name: str, text: str) -> None:
        path, _, column = text.rpartition(":")
        if name and path.lower().endswith(_TABLES) and _is_file(path):
            self._add_table(path, {name: column})
        elif text.lower().endswith(_TABLES) and _is_file(text):
            wanted = [name] if name else [n for n in self._specs if n not in self._columns]
            self._add_table(text, {each: each for each in wanted or self._specs})
        elif text.lower().endswith(".jsonl") and _is_file(text):
            for number, line in enumerate(_read_text(text).split("\n"), 1):
                if line.strip():
                    if (record := _json(line)) is None:
                        raise InvalidArgumentError(f"{text}, line {number}, is not a JSON object")
                    self._add_structure(name, [record] if isinstance(record, dict) else record)
        elif text.lower().endswith(_ARRAYS) and _is_file(text):
            self._add_structure(name, data.read_data(text))
        elif (parsed := _json(text)) is not None:
            self._add_structure(name, parsed)
        elif self._is_table and name:
            self._add(name, text)
        elif self._is_table:
            raise InvalidArgumentError(
                f"{text!r} is not a CSV or JSON file that exists, nor NAME=VALUE for one of "
                f"{list(self._specs)}"
            )
        else:
            self._add_text_or_picture(name or self._next_input(), text)

    def _add_text_or_picture(self, name: str, text: str) -> None:
        if name == "image" and os.path.isdir(text):  # noqa: PTH112
            found = (path for path in sorted(Path(text).rglob("*")) if path.name[0] != ".")
            if not (pictures := [path for path in found if path.suffix.lower() in _PICTURES]):
                raise InvalidArgumentError(f"{text} holds no JPEG, PNG or WebP files")
            for path in pictures:
                self._add(name, str(path))
        elif name == "image":
            self._add(name, text)
        elif text == "-" or _is_file(text):
            content = _read_text(text)
            if not self._lines or name == "query":
                self._add(name, content.removesuffix("\n"), title=text)
                return
            for line in filter(str.strip, content.split("\n")):
                self._add(name, line)
        elif text.lower().endswith(_FILES) and " " not in text:
            raise InvalidArgumentError(
                f"there is no file {text}; as text, write it as '[\"{text}\"]'"
            )
        else:
            self._add(name, text)

    def _next_input(self) -> str:
        """The first that has nothing yet. The last one takes all the rest."""
        return next((n for n in self._specs if n not in self._columns), list(self._specs)[-1])

    def _add_structure(self, name: str, value: Any) -> None:
        """Values, columns by their names, or records."""
        value = value.tolist() if isinstance(value, np.ndarray) else value
        if isinstance(value, dict):
            if not (found := {n: key for n in self._specs if (key := tables.find(n, value))}):
                raise InvalidArgumentError(
                    f"the model takes {list(self._specs)}, not {list(value)}"
                )
            for each, key in found.items():
                if name in ("", each):
                    self._add_structure(each, value[key])
        elif isinstance(value, list) and value and all(isinstance(v, dict) for v in value):
            for record in value:  # One that lacks a column must not shift the later rows.
                absent = {n: None for n in self._specs if not tables.find(n, record)}
                gaps = absent if self._is_table and len(absent) < len(self._specs) else {}
                self._add_structure(name, record | gaps)
        else:
            name = name or self._next_input()
            for each in value if isinstance(value, list) else [value]:
                if isinstance(each, list | dict) or (each is None and not self._is_table):
                    raise InvalidArgumentError(f"{name!r} takes one value for each row, not {each}")
                is_word = isinstance(each, bool)
                self._add(name, json.dumps(each) if is_word else "" if each is None else each)

    def _add_table(self, path: str, columns: Mapping[str, str]) -> None:
        numeric = [column for n, column in columns.items() if self._specs[n].dtype != "string"]
        table = tables.read(path, list(columns.values()), numeric, self._missing)
        for name, column in columns.items():
            for cell in table[column]:
                self._add(name, cell)

    def _add(self, name: str, value: object, title: str = "") -> None:
        text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
        content: bytes | float | None
        if self._specs[name].dtype != "string":
            content = value if isinstance(value, float) else tables.number(text, self._missing)
            if content is None:
                raise InvalidArgumentError(f"{name!r} takes a number such as 1234.5, not {text!r}")
        elif isinstance(value, bytes):
            content = value
        elif name == "image" and not self._is_table:
            content, title = read_bytes(text), text
        else:
            content = text.encode(errors="surrogatepass")
        shortened = text if len(text) <= _TITLE_WIDTH else f"{text[: _TITLE_WIDTH - 3]}..."
        self._columns.setdefault(name, []).append(Cell(content, title or shortened))


def read(
    arguments: Sequence[str],
    task: str,
    inputs: Sequence[Spec],
    lines: bool,
    missing: Sequence[str] = (),
) -> Rows | None:
    """None for a model with no task, which takes arrays. ``missing`` is its data set's option."""
    if lines and (task.startswith("table") or not (task and any(s.name == "text" for s in inputs))):
        raise click.UsageError("--lines is for a model that takes text")
    return Rows(arguments, task, inputs, lines, missing) if task else None


def _json(text: str) -> list[Any] | dict[str, Any] | None:
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), list | dict):
            return value
    return None


def _is_file(text: str) -> bool:
    """A plain word is text, even if a file has that name."""
    return ("." in text or "/" in text) and os.path.exists(text) and not os.path.isdir(text)  # noqa: PTH110, PTH112


def _read_text(path: str) -> str:
    try:
        return decode_text(sys.stdin.buffer.read() if path == "-" else read_bytes(path))
    except TextError as error:
        raise InvalidArgumentError(f"{path}, {error}") from None


def _readable(value: Any) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if np.ndim(value) and np.size(value) > 1:
        return f"{' '.join(map(_readable, value.ravel()[:4]))} ... ({value.size} values)"
    return f"{np.asarray(value).item():.6g}"
