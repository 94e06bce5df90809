"""Turns a table's cells into a data set. One pass finds each column's type, and a second writes."""

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from outboard.errors import InvalidArgumentError, InvalidDataError
from outboard.v1.data_set_pb2 import DataSetOptions
from outboard.wire.columns import SPACES, clean_name
from outboard.wire.missing import MISSING
from outboard.wire.tensors import Array
from outboard_workers.datasets.manifest import TEXT, Column, Manifest
from outboard_workers.datasets.runtime import choosing, numbers
from outboard_workers.datasets.runtime.formats.cells import Block, Cells
from outboard_workers.datasets.runtime.labels import Classes
from outboard_workers.datasets.runtime.output import Output
from outboard_workers.datasets.runtime.parts import PartWriter
from outboard_workers.datasets.runtime.survey import Survey

USUAL_LABELS = ("label", "target")
_TOTALS = ("total", "totals", "grand total", "sum")
_LARGEST = float(np.finfo(np.float32).max)


def convert(cells: Cells, options: DataSetOptions, output: Output) -> Manifest:
    table = _Table(cells, options, output)
    with tempfile.TemporaryFile() as spool:
        for block in cells.blocks:
            output.check()
            _save(table.survey(block), spool)
        table.decide()
        for block in _load(spool):
            output.check()
            table.write(block)
    return table.finish()


class _Table:
    """Its columns are those of the file that are used, and are numbered among themselves."""

    def __init__(self, cells: Cells, options: DataSetOptions, output: Output) -> None:
        self._cells, self._options, self._output = cells, options, output
        names = list(map(clean_name, cells.names))
        label, as_text, self._used = _choose(names, options)
        self._names = [names[at] for at in self._used]
        self._label = None if label is None else self._used.index(label)
        #: The columns whose cells are taken as they are written.
        self._verbatim = [at for at, column in enumerate(self._used) if column in as_text]
        self._surveyed = sorted(set(range(len(self._used))) - set(self._verbatim))
        surveyed = [self._names[at] for at in self._surveyed]
        self._survey = Survey(surveyed, options.missing, cells.unit)
        self._rows = 0
        self._missing = np.zeros(len(self._used), np.int64)
        self._classes = Classes()

    def survey(self, block: Block) -> Block:
        """Returns the used cells, trimmed."""
        block = Block(pc.utf8_trim(_pick(block, self._used), SPACES), block.places)
        if self._surveyed:
            self._survey.add(Block(_pick(block, self._surveyed), block.places))
        self._rows += len(block.places)
        self._last_row = block.places[-1], block.cells[-len(self._used) :].to_pylist()
        return block

    def decide(self) -> None:
        if not self._rows:
            raise InvalidDataError("the file has no rows below its header")
        survey, warnings = self._survey, self._output.warnings
        place, last = self._last_row
        if next(filter(None, last), "").casefold().rstrip(":") in _TOTALS:
            warnings.append(
                f"{self._cells.unit} {place} looks like a row of totals, and is read as an example"
            )
        kept, numeric = list(self._verbatim), []
        for place, at in enumerate(self._surveyed):
            if self._names[at]:
                kept.append(at)
                numeric += [place] if survey.is_numbers(place, warnings) else []
            elif survey.is_empty(place):
                continue
            elif self._used[at]:
                raise InvalidDataError(f"column {self._used[at] + 1} has values and no name")
            else:
                warnings.append("the first column has no name, so it is left out as an index")
        marks = survey.decimal_marks(numeric, self._options.decimal, self._cells.delimiter)
        self._marks = {self._surveyed[place]: marks[place] for place in numeric}
        self._columns = {
            at: Column(
                self._names[at],
                "float64" if at in self._marks else TEXT,
                [self._rows],
                part=int(at == self._label),
            )
            for at in sorted(kept)
        }
        self._inputs = [at for at in self._columns if at != self._label]
        if not self._inputs:
            raise InvalidDataError(f"the file has no input, only {choosing.some_of(self._names)}")
        self._writers = [
            (PartWriter(self._output.folder, [self._columns[at] for at in part]), part)
            for part in (self._inputs, [] if self._label is None else [self._label])
            if part
        ]

    def write(self, block: Block) -> None:
        for writer, part in self._writers:
            numeric = [at for at in part if at in self._marks]
            textual = [at for at in part if at not in self._marks]
            values, texts = self._numbers(block, numeric), self._texts(block, textual)
            lengths = pc.binary_length(texts).to_numpy().reshape(len(block.places), -1)
            self._missing[numeric] += np.isnan(values).sum(axis=0)
            self._missing[textual] += (lengths == 0).sum(axis=0)
            if part == [self._label]:
                self._count_classes(block, values.ravel(), texts)
            found = dict(zip((*numeric, *textual), (*values.T, *lengths.T), strict=True))
            content = memoryview(texts.buffers()[2] or b"")[: lengths.sum()]
            writer.append([found[at] for at in part], content)

    def finish(self) -> Manifest:
        label = "" if self._label is None else self._names[self._label]
        if self._label not in self._verbatim and (twins := self._classes.twins()):
            raise InvalidDataError(
                f"the label {label!r} has both {twins[0]!r} and {twins[1]!r}; spell them alike, or "
                "if they are two classes, name the column in categories="
            )
        columns = [replace(e, missing=int(self._missing[at])) for at, e in self._columns.items()]
        if self._options.text and (empty := self._missing[self._inputs[0]]):
            self._output.warnings.append(f"the text is empty in {empty} of the rows")
        kind = "text" if self._options.text else "table"
        missing = [] if self._options.text else sorted({e.lower() for e in self._options.missing})
        return Manifest(kind, self._rows, columns, label, self._classes.counts(), missing)

    def _numbers(self, block: Block, columns: Sequence[int]) -> Array:
        cells, shape = _pick(block, columns), (len(block.places), len(columns))
        by_comma = np.array([self._marks[at] == "," for at in columns], bool)
        values = None if by_comma.any() or self._options.missing else numbers.read_plain(cells)
        if values is None:
            read = numbers.read(cells, self._options.missing)
            values = np.where(np.tile(by_comma, shape[0]), read.comma, read.point)
        if (too_large := np.flatnonzero(np.abs(values) > _LARGEST)).size:
            row, column = divmod(int(too_large[0]), len(columns))
            raise self._bad_cell(block, row, columns[column], "is too large for a model")
        # One bit pattern for zero and one for NaN, since the id is made from the bytes.
        return np.where(np.isnan(values), np.nan, values + 0.0).reshape(shape)

    def _texts(self, block: Block, columns: Sequence[int]) -> pa.StringArray:
        cells = _pick(block, columns)
        is_surveyed = np.tile(~np.isin(columns, self._verbatim), len(block.places))
        is_missing = is_surveyed & numbers.is_among(cells, MISSING)
        if self._options.missing:
            is_missing |= numbers.is_among(cells, self._options.missing)
        if is_missing.any():
            cells = pc.if_else(is_missing, "", cells)
        is_prose = self._options.text and columns != [self._label]
        if is_prose:
            return cells
        return pc.replace_substring(pc.utf8_normalize(cells, "NFC"), "\u00a0", " ")

    def _count_classes(self, block: Block, values: Array, texts: pa.StringArray) -> None:
        assert self._label is not None
        if self._missing[self._label]:
            row = int(np.isnan(values).argmax()) if values.size else pc.index(texts, "").as_py()
            is_blank = not block.cells[row * len(self._used) + self._label].as_py()
            advice = "" if is_blank else ", or if that is a class, name the column in categories="
            problem = f"is no label; fill it in or remove the row{advice}"
            raise self._bad_cell(block, row, self._label, problem)
        self._classes.add_numbers(values)
        self._classes.add_names((e["values"], e["counts"]) for e in texts.value_counts().tolist())

    def _bad_cell(self, block: Block, row: int, column: int, problem: str) -> InvalidDataError:
        text = block.cells[row * len(self._used) + column].as_py()
        return InvalidDataError(
            f"{self._cells.unit} {block.places[row]}: {repr(text) if text else 'the empty cell'} "
            f"in the column {self._names[column]!r} {problem}"
        )


def _choose(names: list[str], options: DataSetOptions) -> tuple[int | None, set[int], list[int]]:
    """The label's column, those that are text whatever they hold, and all that are used."""

    def named_by(option: str) -> set[int]:
        wanted = map(clean_name, getattr(options, option))
        return {at for name in wanted for at in choosing.find_all(names, name, option)}

    ignored, as_text = named_by("ignore"), named_by("categories")
    text = {choosing.find(names, clean_name(options.text), "text")} if options.text else set()
    usual = (e for e in USUAL_LABELS if set(choosing.matches(names, e)) - ignored - text)
    wanted = clean_name(options.label) or next(usual, "")
    label = choosing.find(names, wanted, "label") if wanted else None
    labels = set() if label is None else {label}
    if twice := (ignored & (text | labels | as_text)) | (text & labels):
        raise InvalidArgumentError(f"the options give the column {names[min(twice)]!r} two roles")
    used = sorted(text | labels if text else set(range(len(names))) - ignored)
    seen: dict[str, int] = {}
    for at in used:
        if names[at] and (first := seen.setdefault(names[at], at)) != at:
            raise InvalidDataError(
                f"columns {first + 1} and {at + 1} are both called {names[at]!r}; rename one"
            )
    return label, as_text | text, used


def _pick(block: Block, columns: Sequence[int]) -> pa.StringArray:
    width = len(block.cells) // len(block.places)
    if len(columns) == width:
        return block.cells
    starts = np.arange(0, len(block.cells), width)
    return block.cells.take((starts[:, None] + np.array(columns, np.int64)).ravel())


def _save(block: Block, spool: IO[bytes]) -> None:
    _, offsets, content = block.cells.buffers()
    for array in (block.places, np.frombuffer(offsets, np.uint8), np.frombuffer(content, np.uint8)):
        np.save(spool, array)
    np.save(spool, len(block.cells))


def _load(spool: IO[bytes]) -> Iterator[Block]:
    end = spool.tell()
    spool.seek(0)
    while spool.tell() < end:
        places, offsets, content, count = (np.load(spool) for _ in range(4))
        cells = pa.StringArray.from_buffers(count, pa.py_buffer(offsets), pa.py_buffer(content))
        yield Block(cells, places)
