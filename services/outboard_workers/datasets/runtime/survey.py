"""Decides from all of a table's rows which columns are numbers, and how those are written."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from outboard.errors import InvalidDataError
from outboard.wire import numerals
from outboard.wire.tensors import Array
from outboard_workers.datasets.runtime import numbers
from outboard_workers.datasets.runtime.formats.cells import Block

#: In a column with this share of numbers, any other cell is likelier a mistake than a category.
_NEARLY_ALL = 0.75
_MANY = 0.25
_SHOWN = 40


class _Cell(NamedTuple):
    place: int
    text: str


class _Tally:
    """For each column, how many cells are of one kind, and the first of them."""

    def __init__(self, width: int) -> None:
        self.counts = np.zeros(width, np.int64)
        self.first: dict[int, _Cell] = {}

    def add(self, found: Array, block: Block) -> None:
        found = found.reshape(-1, len(self.counts))
        counts = found.sum(axis=0)
        for column in np.flatnonzero((counts > 0) & (self.counts == 0)).tolist():
            row = int(found[:, column].argmax())
            text = block.cells[row * len(counts) + column].as_py()
            self.first[column] = _Cell(int(block.places[row]), text[:_SHOWN])
        self.counts += counts


class Survey:
    def __init__(self, names: Sequence[str], missing: Sequence[str], unit: str) -> None:
        self._names, self._missing, self._unit = names, missing, unit
        self._numbers, self._words, self._codes, self._fractions, self._ambiguous = (
            _Tally(len(names)) for _ in range(5)
        )
        self._only_with = {mark: _Tally(len(names)) for mark in ".,"}
        self._units = [_Tally(len(names)) for _ in numerals.UNITS]

    def add(self, block: Block) -> None:
        read = numbers.read(block.cells, self._missing)
        by_point, by_comma = ~np.isnan(read.point), ~np.isnan(read.comma)
        is_number = by_point | by_comma
        self._numbers.add(is_number, block)
        self._words.add(~(is_number | read.is_missing), block)
        self._codes.add(read.is_code & is_number, block)
        self._fractions.add(by_point != by_comma, block)
        self._ambiguous.add(by_point & by_comma & (read.point != read.comma), block)
        self._only_with["."].add(by_point & ~by_comma, block)
        self._only_with[","].add(by_comma & ~by_point, block)
        for unit in np.flatnonzero(np.bincount(read.unit)):
            self._units[unit].add(is_number & (read.unit == unit), block)

    def is_empty(self, column: int) -> bool:
        return not (self._numbers.counts[column] or self._words.counts[column])

    def is_numbers(self, column: int, warnings: list[str]) -> bool:
        name, count = self._names[column], self._numbers.counts[column]
        words = self._words.counts[column]
        if words and count >= _NEARLY_ALL * (count + words):
            word = self._words.first[column]
            others = f", like {words - 1} more of its cells" * int(words > 1)
            raise InvalidDataError(
                f"{self._unit} {word.place}: the column {name!r} holds numbers, and {word.text!r} "
                f"is not one{others}; correct it, name it in missing=, or name the column in "
                "categories="
            )
        if words or not count:
            if count and count >= _MANY * (count + words):
                cell = self._at(self._words.first[column])
                warnings.append(f"{name!r} is read as text, not numbers, because of {cell}")
            return False
        if column in self._codes.first and column not in self._fractions.first:
            cell = self._at(self._codes.first[column])
            warnings.append(f"{name!r} is read as text, since {cell} is written like a code")
            return False
        units = {at: e.first[column] for at, e in enumerate(self._units) if column in e.first}
        if len(units) > 1 and (len(units) > 2 or 0 not in units or 1 in units):
            one, other, *_ = units.values()
            raise self._mixed(column, one, other, "units")
        if 1 in units:
            warnings.append(f"{name!r} is in percent, and is read as fractions: 50% is 0.5")
        return True

    def decimal_marks(self, columns: Sequence[int], given: str, delimiter: str) -> dict[int, str]:
        """For each of these columns of numbers: what its own cells show, or else the others'."""
        marks = {}
        for column in columns:
            shown = {m: e.first[column] for m, e in self._only_with.items() if column in e.first}
            if len(shown) > 1:
                raise self._mixed(column, shown["."], shown[","], "decimal marks")
            for mark, cell in shown.items():
                marks[column] = mark
                if given not in ("", mark):
                    raise InvalidDataError(
                        f"{self._unit} {cell.place}: {cell.text!r} in the column "
                        f"{self._names[column]!r} is not a number with decimal={given!r}"
                    )
        elsewhere = set(marks.values())
        for column in columns:
            if column not in marks:
                marks[column] = given or self._likely_mark(column, elsewhere, delimiter)
        return marks

    def _likely_mark(self, column: int, elsewhere: set[str], delimiter: str) -> str:
        if not (cell := self._ambiguous.first.get(column)):
            return "."
        if not (mark := numerals.likely_mark(cell.text, elsewhere, delimiter)):
            raise InvalidDataError(
                f"{self._unit} {cell.place}: {cell.text!r} in the column {self._names[column]!r} "
                f"{numerals.AMBIGUOUS}; give decimal='.' or decimal=','"
            )
        return mark

    def _mixed(self, column: int, one: _Cell, other: _Cell, what: str) -> InvalidDataError:
        return InvalidDataError(
            f"the column {self._names[column]!r} mixes {what}, as in {self._at(one)} and "
            f"{self._at(other)}; write them alike, or name the column in categories="
        )

    def _at(self, cell: _Cell) -> str:
        return f"{cell.text!r} ({self._unit} {cell.place})"
