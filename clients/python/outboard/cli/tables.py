"""Picks a model's columns out of a CSV file, which is read by the rules of data sets."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

from outboard._client.files import reading
from outboard.cli import display
from outboard.errors import InvalidArgumentError
from outboard.wire import delimited, numerals
from outboard.wire.columns import SPACES, folded
from outboard.wire.missing import MISSING, MISSING_NUMBER
from outboard.wire.text import TextError

#: Each cell by its line.
_Column: TypeAlias = Mapping[int, str]

_LONGEST_LINE = 1 << 30
_LISTED = 20


def read(
    path: str, names: Sequence[str], numeric: Collection[str], missing: Collection[str]
) -> Mapping[str, Sequence[str | float]]:
    """The named columns. The ``numeric`` ones have numbers, with NaN for a missing one."""
    warnings: list[str] = []
    try:
        with reading(path):
            table = delimited.read(Path(path), _LONGEST_LINE, names, warnings)
            places = {name: _place(name, table.names, path) for name in names}
            rows = dict(table.rows)
        if not rows:
            raise InvalidArgumentError(f"{path} has a header, and no rows")
        cells = {
            name: {line: row[at].strip(SPACES) for line, row in rows.items()}
            for name, at in places.items()
        }
        numbers = _numbers({name: cells[name] for name in numeric}, missing, table.delimiter)
    except TextError as error:
        raise InvalidArgumentError(f"{path}, {error}") from None
    for warning in warnings:
        display.warn(f"in {path}, {warning}")
    return {**{name: list(column.values()) for name, column in cells.items()}, **numbers}


def number(text: str, missing: Collection[str]) -> float | None:
    """For a value on its own, where nothing shows what a comma means. None if it is no number."""
    if _is_missing(text := text.strip(SPACES), missing):
        return math.nan
    return None if "," in text else numerals.read(text).values.get(".")


def find(name: str, names: Iterable[str]) -> str:
    """The same name, or else the only one that differs just in form. Empty if there is neither."""
    similar = {each for each in names if folded(each) == folded(name)}
    return name if name in similar else similar.pop() if len(similar) == 1 else ""


def _place(name: str, header: Sequence[str], path: str) -> int:
    if not (found := find(name, header)):
        raise InvalidArgumentError(
            f"{path} has no column {name!r}, but {header[:_LISTED]}; to use one of those, write "
            f"{name}={path}:COLUMN"
        )
    if header.count(found) > 1:
        raise InvalidArgumentError(f"{path} has two columns called {found!r}")
    return header.index(found)


def _is_missing(text: str, missing: Collection[str]) -> bool:
    return any(text.lower() in each for each in (MISSING, MISSING_NUMBER, missing))


def _numbers(
    columns: Mapping[str, _Column], missing: Collection[str], delimiter: str
) -> dict[str, list[float]]:
    read = {
        name: {
            line: numerals.read(cell).values
            for line, cell in column.items()
            if not _is_missing(cell, missing)
        }
        for name, column in columns.items()
    }
    shown: dict[str, str] = {}
    for name, column in read.items():
        for line, values in column.items():
            if len(values) == 1:
                shown.setdefault(name, *values)
            if shown.get(name, ".") not in values:
                example = f"1234{shown.get(name, '.')}5"
                problem = f"{name!r} takes a number such as {example}, not {columns[name][line]!r}"
                raise TextError(problem, line)

    def mark_of(name: str) -> str:
        for line, values in read[name].items():
            if values["."] != values[","]:
                cell = columns[name][line]
                if mark := numerals.likely_mark(cell, shown.values(), delimiter):
                    return mark
                advice = "take out the separator, or add a zero to the decimals"
                raise TextError(f"{cell!r} {numerals.AMBIGUOUS}; {advice}", line)
        return "."

    marks = {name: shown.get(name) or mark_of(name) for name in columns}
    return {
        name: [read[name].get(line, {}).get(marks[name], math.nan) for line in column]
        for name, column in columns.items()
    }
