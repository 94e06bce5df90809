"""CSV and TSV, as programs write them and as spreadsheets save them."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple, TypeAlias

from outboard.wire.columns import folded
from outboard.wire.text import TextError, read_lines

Record: TypeAlias = tuple[int, list[str]]

_DELIMITERS = "\t;,|"
_SAMPLE_LINES = 200
_NUMBER = re.compile(r"[-+]?[\d.,]+")


class Table(NamedTuple):
    names: list[str]
    #: Those that are not blank, each with its line, and with a cell for each name.
    rows: Iterator[Record]
    delimiter: str


class _Header(NamedTuple):
    """Of several readings of a file, the greatest is the likeliest."""

    has_wanted: bool
    is_complete: bool
    #: The share of the sample's rows, from here on, that have as many cells.
    agreement: float
    earliness: int
    width: int
    delimiter: str
    line: int


def read(path: Path, longest: int, wanted: Collection[str], warnings: list[str]) -> Table:
    """The header is the line that has the ``wanted`` names.

    A mistake is a TextError, as is a line or a cell that has over ``longest`` characters.
    """
    csv.field_size_limit(longest)
    lines = partial(_lines, path, longest)
    sample = _sample(lines(), longest)
    declared = re.fullmatch(r'"?sep=(.)"?\s*', sample[0] if sample else "", re.IGNORECASE)
    if declared:  # Excel's way to name the delimiter.
        sample[0] = "\n"
    names, delimiters = set(map(folded, wanted)), declared[1] if declared else _DELIMITERS
    found = [_header(sample, each, names) for each in delimiters]
    if not (header := max(filter(None, found), default=None)):
        raise TextError("the file has no rows", 1)
    if above := [n for n in range(1, header.line) if re.search(r"\w", sample[n - 1])]:
        title = f"lines {above[0]} to {above[-1]} were" if above[1:] else f"line {above[0]} was"
        warnings.append(f"the header is on line {header.line}, so {title} taken for a title")
    quoted = header.delimiter != "\t" or _uses_quotes(lines, header.line)
    records = _records(lines(), header.delimiter, header.line, quoted)
    named = _without_empty_end(next(records)[1])
    return Table(named, _rows(records, named), header.delimiter)


def _lines(path: Path, longest: int) -> Iterator[str]:
    with path.open("rb") as file:
        yield from read_lines(file, longest)


def _sample(lines: Iterator[str], longest: int) -> list[str]:
    sample, size = [], 0
    for line in islice(lines, _SAMPLE_LINES):
        sample.append(line)
        if (size := size + len(line)) > longest:
            break
    return sample


def _records(
    lines: Iterable[str], delimiter: str, first: int = 1, quoted: bool = True, strict: bool = True
) -> Iterator[Record]:
    """Those that are not blank, each with the line that it starts on."""
    reader = csv.reader(
        islice(lines, first - 1, None),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=delimiter != " ",
        strict=strict,
    )
    line = first
    try:
        for row in reader:
            if any(row) and (row[0].strip() or any(map(str.strip, row))):
                yield line, row
            line = first + reader.line_num
    except csv.Error as error:
        problem = (
            f"has over {csv.field_size_limit():,} characters"
            if "limit" in str(error)
            else "is broken"
        )
        advice = 'close each one, and write a quote inside it as ""'
        raise TextError(f"a quoted cell {problem}; {advice}", line) from None


def _uses_quotes(lines: Callable[[], Iterator[str]], first: int) -> bool:
    """A spreadsheet's TSV quotes as CSV does. In that of many programs, a quote is only text."""

    def is_regular(quoted: bool) -> bool:
        with suppress(TextError):
            return len({len(row) for _, row in _records(lines(), "\t", first, quoted)}) == 1
        return False

    return is_regular(True) or not is_regular(False)


def _header(sample: Sequence[str], delimiter: str, wanted: set[str]) -> _Header | None:
    records: list[Record] = []
    with suppress(TextError):
        records += _records(sample, delimiter, strict=False)
    if not records:
        return None
    filled = Counter(chain.from_iterable(_filled(row) for _, row in records[len(records) // 2 :]))
    # The first may be a data frame's index, which has no name.
    used = {at for at, count in filled.items() if at and 4 * count > len(records)}
    widths = Counter(len(row) for _, row in records)
    candidates = []
    for line, row in records:
        named = _filled(row)
        is_complete = len(named) > 1 and named >= used and not all(map(_NUMBER.fullmatch, row))
        has_wanted = bool(wanted) and wanted <= set(map(folded, row))
        agreement = widths[len(row)] / widths.total()
        candidates.append(
            _Header(has_wanted, is_complete, agreement, -line, len(named), delimiter, line)
        )
        widths[len(row)] -= 1
    # Any row of data is complete too, so take the first. What several of them have is a value.
    complete = [each for each in candidates if each.is_complete]
    if sum(each.has_wanted for each in complete) > 1:
        return complete[0]
    return max(candidates, key=lambda each: (each.has_wanted, each.is_complete, each.earliness))


def _filled(row: Sequence[str]) -> set[int]:
    return {at for at, cell in enumerate(row) if cell.strip()}


def _without_empty_end(row: list[str]) -> list[str]:
    return row[: max(_filled(row)) + 1]


def _rows(records: Iterator[Record], names: list[str]) -> Iterator[Record]:
    width = len(names)
    for line, row in records:
        if len(row) != width:
            if len(row) < width or any(map(str.strip, row[width:])):
                count = len(row) if len(row) < width else len(_without_empty_end(row))
                advice = "; put quotes around a cell that holds the delimiter" * (count > width)
                raise TextError(f"it has {count} cells, and the header has {width}{advice}", line)
            del row[width:]
        if row[-1] == names[-1] and list(map(folded, row)) == list(map(folded, names)):
            raise TextError("it repeats the header; remove it", line)
        yield line, row
