"""Picks a model's columns out of a CSV file, as a spreadsheet may have saved it."""

import csv
import io
import math
import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from itertools import islice
from typing import NamedTuple

from outboard.errors import InvalidArgumentError
from outboard.wire.missing import MISSING, MISSING_NUMBER

#: A spreadsheet may have a title above its header.
_ROWS_BEFORE_HEADER = 20
_UNITS = "$€£¥₹₩₽% \u00a0\u202f"
_NUMBERS = {
    mark: re.compile(
        rf"[-+]?(\d*|[1-9]\d{{0,2}}([{other}' \u00a0\u202f]\d{{3}})+)([{mark}]\d*)?(e[-+]?\d+)?",
        re.IGNORECASE,
    )
    for mark, other in (".,", ",.")
}


class Table(NamedTuple):
    path: str
    delimiter: str
    #: Each row's cells, by its line.
    rows: dict[int, list[str]]

    def decimal_mark(self, places: Collection[int]) -> str:
        """That of the numbers in these columns."""
        cells = [(line, row[at]) for line, row in self.rows.items() for at in places]
        readings = {mark: [number(cell, mark) for _, cell in cells] for mark in ".,"}
        point, comma = (each.count(None) for each in readings.values())
        if point != comma:
            return "." if point < comma else ","
        for (line, cell), one, other in zip(cells, *readings.values(), strict=True):
            differ = one and other and abs(one - other) > 0
            if differ and not (self.delimiter in ",\t" and "." in cell):
                raise InvalidArgumentError(
                    f"{self.path}, line {line}: {cell!r} could have a decimal mark or a thousands "
                    "separator, and no other number settles which"
                )
        return "."


def read(text: str, path: str, names: Sequence[str]) -> Table:
    """The header is the first row that has all the names, which also settles the delimiter."""
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    nearest: list[str] = []
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True)
        places: list[int] = []
        try:
            for row in islice(reader, _ROWS_BEFORE_HEADER):
                header = [cell.strip() for cell in row]
                nearest = max(nearest, header, key=lambda r: (-len(_lacking(names, r)), len(r)))
                if not _lacking(names, header):
                    places = [_place(name, header, path) for name in names]
                    break
            else:
                continue
            rows = dict((reader.line_num, row) for row in reader if any(map(str.strip, row)))  # noqa: C402
        except csv.Error as error:
            if not places:
                continue
            raise InvalidArgumentError(f"{path}, line {reader.line_num}: {error}") from None
        if not rows:
            raise InvalidArgumentError(f"{path} has a header, and no rows")
        for line, row in rows.items():
            if len(row) <= max(places) or any(row[len(header) :]):
                raise InvalidArgumentError(
                    f"{path}, line {line}, has {len(row)} values, and the header has {len(header)}"
                )
        return Table(path, delimiter, {n: [row[at] for at in places] for n, row in rows.items()})
    lacking = _lacking(names, nearest)
    raise InvalidArgumentError(
        f"{path} has no column {lacking}, but {nearest[:20]}; to use one of those, write "
        f"{lacking[0]}={path}:COLUMN"
    )


def number(text: str, mark: str = ".") -> float | None:
    """NaN for a missing value, and None for text that is no number with this decimal mark."""
    if (text := text.strip()).lower() in MISSING | MISSING_NUMBER:
        return math.nan
    # Spreadsheets write a negative number as (5), -$5 or $-5.
    digits = re.sub(r"^\((.+)\)$", r"-\1", text).replace("\u2212", "-")
    digits = re.sub(rf"^([-+]?)[{_UNITS}]+", r"\1", digits).rstrip(_UNITS)
    if not _NUMBERS[mark].fullmatch(digits):
        return None
    try:
        value = float(re.sub(rf"[^\deE+{mark}-]", "", digits).replace(mark, "."))
    except ValueError:
        return None
    return value / 100 if "%" in text else value


def find(name: str, names: Iterable[str]) -> str:
    """The same name, or else the only one that differs just in form. Empty if there is neither."""
    similar = {each for each in names if _plain(each) == _plain(name)}
    return name if name in similar else similar.pop() if len(similar) == 1 else ""


def _plain(name: str) -> str:
    return unicodedata.normalize("NFC", " ".join(name.casefold().split()))


def _lacking(names: Sequence[str], header: Sequence[str]) -> list[str]:
    return [name for name in names if not find(name, header)]


def _place(name: str, header: Sequence[str], path: str) -> int:
    if header.count(found := find(name, header)) > 1:
        raise InvalidArgumentError(f"{path} has two columns called {found!r}")
    return header.index(found)
