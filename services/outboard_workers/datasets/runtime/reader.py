"""Reads any rows of a data set from its local folder, with little memory."""

import math
from collections.abc import Collection, Iterator, Sequence
from itertools import groupby
from pathlib import Path

import numpy as np

from outboard.errors import InvalidArgumentError
from outboard.v1.tensor_pb2 import Tensor
from outboard.wire.tensors import Array
from outboard_workers.core.common.inputs import listing
from outboard_workers.datasets.manifest import Column, Manifest
from outboard_workers.datasets.runtime.parts import PartReader

#: Mapping is the fastest way to read, but its pages count in the process's resident set.
_MAPPED_BYTES = 256 << 20
_MAPPED_SHARE_OF_LIMIT = 16
_BLOCK_BYTES = 8 << 20
#: What a cell takes as a Python object, beyond its content.
_CELL_BYTES = 48
_INPUT_OF = {"text": "text", "pictures": "image"}


class Reader:
    """``rows`` is always an array of int64, and results are new arrays in its order.

    Text and pictures are arrays of bytes. In a table, a missing value is NaN or b"".
    """

    def __init__(self, folder: Path, memory_limit: int = 0) -> None:
        """``memory_limit`` is the most that the process may use, if that is known."""
        manifest = Manifest.read(folder)
        #: "table", "text", "pictures" or "arrays".
        self.kind = manifest.kind
        #: The label's among them.
        self.columns = {column.name: column for column in manifest.columns}
        self.label = self.columns.get(manifest.label)
        #: The names of the classes, and the rows of each. Empty if the label has none.
        self.classes = [name for name, _ in manifest.classes]
        self.class_rows = [rows for _, rows in manifest.classes]
        #: The other columns, by the name of the input that each is for.
        self.inputs = {
            _INPUT_OF.get(self.kind, name): column
            for name, column in self.columns.items()
            if column is not self.label
        }
        #: The spellings that its ``missing`` option gave.
        self.missing = manifest.missing
        self._rows = manifest.rows
        size = sum(path.stat().st_size for path in folder.iterdir())
        self._block_rows = max(
            _BLOCK_BYTES // (size // self._rows + _CELL_BYTES * len(self.columns)), 1
        )
        mapped = size <= min(_MAPPED_BYTES, memory_limit // _MAPPED_SHARE_OF_LIMIT or math.inf)
        self._parts = {
            part: PartReader(folder, list(columns), mapped)
            for part, columns in groupby(sorted(manifest.columns, key=_part), _part)
        }
        self._index = {name.encode(): index for index, name in enumerate(self.classes)}
        by_value = self.label and not self.label.is_text
        self._values = np.array(self.classes if by_value else [], np.float64)

    def __len__(self) -> int:
        return self._rows

    def read(self, rows: Array) -> dict[str, Array]:
        """The raw inputs of a table, text or pictures, by the names in ``inputs``."""
        values = self.read_columns(rows, {column.name for column in self.inputs.values()})
        return {name: values[column.name] for name, column in self.inputs.items()}

    def read_columns(self, rows: Array, names: Collection[str]) -> dict[str, Array]:
        """Some of ``columns``. A scalar array comes whole."""
        values: dict[str, Array] = {}
        for part in {self.columns[name].part for name in names}:
            values |= self._parts[part].read(rows, names)
        return values

    def targets(self, rows: Array) -> Array:
        """The labels as they are stored. This reads no inputs."""
        if not self.label:
            raise InvalidArgumentError(
                f"the data set has no label; make it with label= one of {listing(self.columns)}"
            )
        return self._parts[self.label.part].read(rows, [self.label.name])[self.label.name]

    def class_indices(self, rows: Array) -> Array:
        """The labels as places in ``classes``."""
        targets = self.targets(rows).ravel()
        if not self.classes:
            assert self.label
            raise InvalidArgumentError(
                f"the label {self.label.name!r} has no classes: its values are too many, or not "
                "whole numbers; train a regression, or name it in the data set's categories="
            )
        if targets.dtype.hasobject:
            return np.fromiter(map(self._index.__getitem__, targets), np.int64, len(targets))
        return self._values.searchsorted(targets).astype(np.int64)

    def blocks(self, rows: Array | None = None) -> Iterator[Array]:
        """These rows, or all, in pieces that each read as a few megabytes."""
        count = self._rows if rows is None else len(rows)
        for first in range(0, count, self._block_rows):
            end = min(first + self._block_rows, count)
            yield np.arange(first, end) if rows is None else rows[first:end]

    def arrays(self) -> Sequence[Tensor]:
        """Each column's name, type and shape, for ``named_arrays`` to match to a model's inputs."""
        return [Tensor(name=e.name, dtype=e.code, shape=e.shape) for e in self.columns.values()]


def _part(column: Column) -> int:
    return column.part
