"""A .npz file. Its arrays keep their names and types, and are matched to a model's inputs later."""

import math
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from zipfile import ZipFile

import numpy as np

from outboard.errors import InvalidDataError, LimitExceededError
from outboard.v1.data_set_pb2 import DataSetOptions
from outboard.wire.numpy_files import StoredArray, checked, stored_arrays
from outboard.wire.sizes import format_size
from outboard.wire.tensors import Array, dtype_code, dtype_name
from outboard_workers.core.common.named_arrays import TARGET_NAMES
from outboard_workers.datasets.manifest import Column, Manifest
from outboard_workers.datasets.runtime import choosing
from outboard_workers.datasets.runtime.formats.cells import BLOCK_BYTES, check_width
from outboard_workers.datasets.runtime.labels import Classes
from outboard_workers.datasets.runtime.output import Output
from outboard_workers.datasets.runtime.parts import PartWriter

MAX_ROW_BYTES = 256 << 20  # Limit: One row of an array, or one picture (LIMIT_EXCEEDED)


def convert(archive: ZipFile, options: DataSetOptions, output: Output) -> Manifest:
    choosing.refuse_options(options, "a .npz file", "label", "ignore")
    check_width(len(archive.namelist()))
    members = [name.removesuffix(".npy") for name in archive.namelist()]
    ignored = {members[choosing.find(members, name, "ignore")] for name in options.ignore}

    def skip(name: str) -> None:
        if name not in ignored:
            output.warnings.append(f"{name!r} is not read: it holds objects, dates or records")

    shapes = {e.name: e.shape for e in stored_arrays(archive, skip) if e.name not in ignored}
    if len(set(members)) < len(members):
        raise InvalidDataError("each of the file's arrays needs a name of its own")
    label = _label(list(shapes), options.label)
    rows = _rows(shapes, label)
    columns: list[Column] = []
    classes = Classes()
    for array in stored_arrays(archive, lambda _: None):
        if array.name in shapes and 0 in array.shape:
            output.warnings.append(f"{array.name!r} is not read: it is empty")
        elif array.name in shapes:
            dtype = dtype_name(dtype_code(array.dtype))
            columns.append(column := Column(array.name, dtype, array.shape, len(columns)))
            _write(array, column, classes if array.name == label else None, output)
    return Manifest("arrays", rows, columns, label, classes.counts())


def _label(names: Sequence[str], wanted: str) -> str:
    if wanted:
        return names[choosing.find(names, wanted, "label")]
    usual = [*TARGET_NAMES, *[f"arr_{len(names) - 1}"] * (len(names) > 1)]
    found = [name for name in names if name.lower() in usual]
    return min(found, key=lambda name: usual.index(name.lower()), default="")


def _rows(shapes: dict[str, tuple[int, ...]], label: str) -> int:
    lengths = {name: shape[0] for name, shape in shapes.items() if shape and 0 not in shape}
    counts = Counter(lengths.values())
    rows = lengths.get(label, 0) if label else max(counts, key=lambda n: (counts[n], n), default=0)
    if not rows or (label and counts[rows] == 1 < len(lengths)):
        found = ", ".join(f"{name!r} is {list(shape)}" for name, shape in list(shapes.items())[:20])
        raise InvalidDataError(f"the arrays need one number of examples, above 0, and {found}")
    return rows


def _write(array: StoredArray, column: Column, classes: Classes | None, output: Output) -> None:
    writer, done = PartWriter(output.folder, [column]), 0
    for block in map(checked, _blocks(array)):
        output.check()
        if column.is_text:
            texts = [e.encode() if isinstance(e, str) else e for e in block.ravel().tolist()]
            writer.append([np.reshape(list(map(len, texts)), block.shape)], b"".join(texts))
        else:
            writer.append([block])
        if classes and block.dtype.kind == "f" and not (finite := np.isfinite(block)).all():
            row = done + np.argwhere(~finite)[0, 0]
            raise InvalidDataError(f"{array.name!r} holds a NaN or an infinity in row {row}")
        if classes and block.size == len(block):
            if column.is_text:
                classes.add_names(Counter(text.decode() for text in texts).items())
            elif block.dtype.kind != "c":
                classes.add_numbers(block)
        done += len(block)


def _blocks(array: StoredArray) -> Iterator[Array]:
    count, *row = array.shape or (1,)
    if (size := math.prod(row) * array.dtype.itemsize) > MAX_ROW_BYTES:
        raise LimitExceededError(f"a row of {array.name!r} is over {format_size(MAX_ROW_BYTES)}")
    step = max(BLOCK_BYTES // size, 1)
    if not (array.fortran_order and row):
        for first in range(0, count, step):
            rows = min(step, count - first)
            yield np.frombuffer(array.file.read(rows * size), array.dtype).reshape(rows, *row)
        return
    with tempfile.NamedTemporaryFile() as copy:
        shutil.copyfileobj(array.file, copy)
        copy.flush()
        for first in range(0, count, step):
            yield _transposed(Path(copy.name), array, first, min(step, count - first))


def _transposed(path: Path, array: StoredArray, first: int, rows: int) -> Array:
    """In Fortran's order, the file has all the rows of one element, and then those of the next."""
    block = np.empty((math.prod(array.shape[1:]), rows), array.dtype)
    with path.open("rb", buffering=0) as file:
        for at, run in enumerate(block):
            file.seek((at * array.shape[0] + first) * array.dtype.itemsize)
            if file.readinto(run.view(np.uint8).data) != run.nbytes:
                raise ValueError(f"{array.name!r} is cut short")
    return block.T.reshape(rows, *array.shape[1:], order="F")
