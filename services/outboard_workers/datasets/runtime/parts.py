"""A part of a data set: columns that are stored together, so that a row takes one read.

N.rows has a record of fixed size for each row. Where a column is text, the record has its length,
and N.text has the row's texts one after another, from the record's first field on.
"""

import mmap
import os
import weakref
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from outboard.wire.tensors import Array, Bytes, numpy_dtype
from outboard_workers.datasets.manifest import Column

_START = "start"


def _record_type(columns: Sequence[Column]) -> np.dtype[Any]:
    fields: list[Any] = [(_START, "<u8")] if any(each.is_text for each in columns) else []
    for at, column in enumerate(columns):
        element = "<u4" if column.is_text else numpy_dtype(column.code)
        fields.append((str(at), element, tuple(column.shape[1:])))
    return np.dtype(fields, align=True)


class PartWriter:
    """The files do not depend on how the rows are split into blocks, so neither does the id."""

    def __init__(self, folder: Path, columns: Sequence[Column]) -> None:
        self._columns = columns
        self._type = _record_type(columns)
        self._rows = folder / f"{columns[0].part}.rows"
        self._text = self._rows.with_suffix(".text")
        self._text_bytes = 0

    def append(self, values: Sequence[Array], text: Bytes = b"") -> None:
        """A block of each column. One of text has lengths, and ``text`` has the content."""
        records = np.zeros(len(values[0]), self._type)
        sizes = np.zeros(len(records), np.int64)
        for at, (column, block) in enumerate(zip(self._columns, values, strict=True)):
            records[str(at)] = block
            if column.is_text:
                sizes += block.sum(axis=tuple(range(1, block.ndim)), dtype=np.int64)
        if _START in (self._type.names or ()):
            records[_START] = self._text_bytes + sizes.cumsum() - sizes
            with self._text.open("ab") as file:
                self._text_bytes += file.write(text)
        with self._rows.open("ab") as file:
            file.write(records.tobytes())


class PartReader:
    def __init__(self, folder: Path, columns: Sequence[Column], mapped: bool) -> None:
        self._columns = columns
        self._type = _record_type(columns)
        path = folder / f"{columns[0].part}.rows"
        self._count = columns[0].shape[0] if columns[0].shape else 1
        self._rows = _File(path, mapped)
        self._texts = [at for at, column in enumerate(columns) if column.is_text]
        self._text = _File(path.with_suffix(".text"), mapped) if self._texts else None
        self._records = self._rows.map and np.frombuffer(self._rows.map, np.uint8).reshape(
            self._count, -1
        )

    def read(self, rows: Array, names: Collection[str]) -> dict[str, Array]:
        if not self._columns[0].shape:  # A scalar goes to every batch.
            first = self._decode(np.zeros(1, np.int64), names)
            return {name: value.reshape(()) for name, value in first.items()}
        return self._decode(rows, names)

    def _decode(self, rows: Array, names: Collection[str]) -> dict[str, Array]:
        records = np.ndarray(len(rows), self._type, self._read_records(rows))
        values = {e.name: records[str(at)] for at, e in enumerate(self._columns) if e.name in names}
        if any(self._columns[at].name in names for at in self._texts):
            values |= self._read_texts(records, names)
        return values

    def _read_records(self, rows: Array) -> Array:
        if isinstance(self._records, np.ndarray):
            return self._records.take(rows, axis=0)
        size = self._type.itemsize
        if len(rows) and not 0 <= rows.min() <= rows.max() < self._count:
            raise IndexError(f"the data set has {self._count} rows")
        records = np.empty(len(rows) * size, np.uint8)
        # One read for each run of neighbours.
        runs = [*np.flatnonzero(np.diff(rows, prepend=-2) != 1).tolist(), len(rows)]
        descriptor, memory = self._rows.descriptor, records.data
        for first, end, row in zip(runs, runs[1:], rows[runs[:-1]].tolist(), strict=False):
            os.preadv(descriptor, [memory[first * size : end * size]], row * size)
        return records

    def _read_texts(self, records: Array, names: Collection[str]) -> dict[str, Array]:
        assert self._text
        lengths = [records[str(at)] for at in self._texts]
        sizes = np.hstack([e.reshape(len(e), np.prod(e.shape[1:], dtype=int)) for e in lengths])
        starts = records[_START].astype(np.int64)
        content, starts = self._text.gather(starts, sizes.sum(axis=1, dtype=np.int64))
        ends = starts[:, None] + sizes.cumsum(axis=1, dtype=np.int64)
        values, first = {}, 0
        for at, length in zip(self._texts, lengths, strict=True):
            cells = slice(first, first := first + np.prod(length.shape[1:], dtype=int))
            if (name := self._columns[at].name) in names:
                end = ends[:, cells].ravel()
                spans = zip((end - length.ravel()).tolist(), end.tolist(), strict=True)
                texts = np.fromiter((content[a:b] for a, b in spans), object, len(end))
                values[name] = texts.reshape(length.shape)
        return values


class _File:
    def __init__(self, path: Path, mapped: bool) -> None:
        self.descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)
        self.map = None
        if mapped and os.fstat(self.descriptor).st_size:
            self.map = mmap.mmap(self.descriptor, 0, access=mmap.ACCESS_READ)

    def gather(self, starts: Array, sizes: Array) -> tuple[bytes | mmap.mmap, Array]:
        """Memory that has these ranges of the file, and where in it they start."""
        if self.map:
            return self.map, starts
        ranges = zip(sizes.tolist(), starts.tolist(), strict=True)
        return b"".join(os.pread(self.descriptor, *each) for each in ranges), sizes.cumsum() - sizes
