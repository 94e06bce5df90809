"""Some rows of a stored data set, as a model's inputs and targets."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch

from outboard.errors import InvalidArgumentError, NotFiniteError
from outboard.pytorch.v1 import training_pb2 as pb
from outboard.v1.tensor_pb2 import DATA_TYPE_STRING, TensorSpec
from outboard.wire.tensors import Array, DataTypeCode, dtype_code, numpy_dtype
from outboard_workers.core.common.casting import convert
from outboard_workers.core.common.inputs import check_shape, listing
from outboard_workers.datasets.runtime.reader import Reader
from outboard_workers.pytorch.base.arrays import code_of, to_torch
from outboard_workers.pytorch.base.devices import CPU
from outboard_workers.pytorch.model.model import Model
from outboard_workers.pytorch.tasks.model import TaskModel
from outboard_workers.pytorch.training import datasets

#: Targets past this size are read for each batch, as the inputs are.
_HELD_TARGET_BYTES = 128 << 20
#: Inputs are held as tensors up to this size, and this share of the process's memory limit.
_HELD_INPUT_BYTES, _HELD_SHARE = 128 << 20, 16
_LISTED = 20


class _Input:
    """One column, or for a model that takes a table as a matrix, several side by side."""

    def __init__(
        self, spec: TensorSpec, columns: Sequence[str], reader: Reader, model: Model
    ) -> None:
        self.spec, self.columns, self.what = spec, columns, f"input {spec.name!r}"
        first = reader.columns[columns[0]]
        takes_any = spec.unknown_rank and len(model.inputs) == 1 and not first.is_text
        takes_matrix = len(columns) > 1 or len(spec.shape) == 2 or takes_any
        self._stacked = reader.kind == "table" and takes_matrix
        self.shape = (len(reader), len(columns)) if self._stacked else tuple(first.shape)
        untyped = code_of(model.float_type) if "float" in first.dtype else first.code
        self._stored: DataTypeCode = first.code
        self._wanted: DataTypeCode = spec.dtype or untyped
        # A task model encodes arrays, and so does whatever takes text.
        self.is_raw = isinstance(model, TaskModel) or self._wanted == DATA_TYPE_STRING
        self.nbytes = math.prod(self.shape) * numpy_dtype(self._wanted).itemsize
        self._device = model.device
        #: A column with no values shows no type, so it suits an input of numbers too.
        self._is_blank = False
        if isinstance(model, TaskModel) and reader.kind == "table":
            if spec.dtype == DATA_TYPE_STRING and not first.is_text:
                raise InvalidArgumentError(
                    f"the model takes {spec.name!r} as text, and the data set has it as numbers; "
                    "name it in the data set's categories="
                )
            self._is_blank = spec.dtype != DATA_TYPE_STRING and first.missing == len(reader)
            if not first.is_text:  # The model converts all its columns at once.
                self._wanted = self._stored

    def array(self, values: Mapping[str, Array]) -> Array:
        if self._is_blank:
            return np.full(len(values[self.columns[0]]), np.nan)
        if self._stacked:
            array = np.stack([values[name] for name in self.columns], axis=1)
        else:
            array = values[self.columns[0]]
        return array if self._stored == self._wanted else convert(array, self._wanted, self.what)

    def value(self, values: Mapping[str, Array]) -> Any:
        if self.is_raw:
            return self.array(values)
        # PyTorch's own memory is always aligned alike, and a kernel's rounding may depend on that.
        return to_torch(self.array(values)).to(
            self._device, copy=True, memory_format=torch.contiguous_format
        )


class StoredExamples(datasets.Examples):
    adapts = True

    def __init__(
        self,
        model: Model,
        reader: Reader,
        rows: Array | None,
        labels: Sequence[str],
        needs_target: bool,
        batch_size: int,
        matrix: Sequence[str] = (),
    ) -> None:
        """``rows`` are the reader's, or None for all. With ``labels``, a target is one's index.

        A validation set is given the training set's ``matrix``.
        """
        self._model, self._reader, self._rows = model, reader, rows
        self._length = len(reader) if rows is None else len(rows)
        columns, self.choices = _match(model, reader, needs_target, matrix)
        #: The columns, in order, if the model takes a table's as one input.
        self.matrix = next((names for _, names in columns if len(names) > 1), ())
        self._inputs = [_Input(spec, names, reader, model) for spec, names in columns]
        self._columns = {name for each in self._inputs for name in each.columns}
        shapes = [each.shape for each in self._inputs if each.shape] or [()]
        shapes += [(*reader.columns[self.choices.target].shape,)] if self.choices.target else []
        datasets.common_length([len(reader), *(shape[0] if shape else 0 for shape in shapes)])
        self.batch_size = self.sample_size = min(batch_size or self._length, self._length)
        self._label_indices = _indices_in(labels, reader) if labels and reader.classes else None
        self._held: dict[str, torch.Tensor] = {}
        self._conform: Callable[[torch.Tensor], torch.Tensor] = lambda target: target
        self.target = self._first_targets() if self.choices.target else None
        self._holds_targets = self.target is None or len(self.target) == self._length

    def __len__(self) -> int:
        return self._length

    def hold_inputs(self, memory_limit: int) -> None:
        """If they are small, which spares a copy at each step."""
        most = min(_HELD_INPUT_BYTES, memory_limit // _HELD_SHARE or math.inf)
        size = sum(each.nbytes for each in self._inputs) * len(self) / len(self._reader)
        if size <= most and all(each.shape and not each.is_raw for each in self._inputs):
            blocks = [self._read(rows) for rows in self._reader.blocks(self._rows)]
            self._held = {name: torch.cat([each[name] for each in blocks]) for name in blocks[0]}

    def inputs(self, rows: torch.Tensor) -> Mapping[str, Any]:
        if self._held:
            return {name: datasets.select_rows(each, rows) for name, each in self._held.items()}
        return self._read(self._in_reader(rows.numpy()))

    def targets(self, rows: torch.Tensor) -> torch.Tensor | None:
        if self.target is None:
            return None
        if self._holds_targets:
            target = datasets.select_rows(self.target, rows)
            return target if self._model.device is CPU else target.to(self._model.device)
        target = self._conform(self._read_targets(self._in_reader(rows.numpy())))
        return target.to(self._model.device, copy=True)

    def check_sizes(self, sizes: Collection[int]) -> None:
        for size in filter(None, sizes):
            for each in self._inputs:
                check_shape(each.spec, (size, *each.shape[1:]) if each.shape else ())

    def conform_targets(self, conform: Callable[[torch.Tensor], torch.Tensor]) -> None:
        super().conform_targets(conform)
        self._conform = conform

    def refuse_non_finite_target(self) -> None:
        for rows in self._reader.blocks(self._rows) if self.target is not None else ():
            if cause := datasets.non_finite(self._read_targets(rows), "the target", rows):
                raise NotFiniteError(cause)

    def all_targets(self) -> Iterator[torch.Tensor]:
        """In blocks."""
        if self.target is not None and self._holds_targets:
            yield self.target
        elif self.target is not None:
            yield from map(self._conform, map(self._read_targets, self._reader.blocks(self._rows)))

    def non_finite_input(self) -> str:
        return self.find_non_finite()[1]

    def find_non_finite(self) -> tuple[int, str]:
        """A row, and a sentence that names it. It also refuses values that do not fit their types.

        A task model has dealt with both, so its inputs are not read.
        """
        start, found = 0, (0, "")
        for rows in () if isinstance(self._model, TaskModel) else self._reader.blocks(self._rows):
            values = self._reader.read_columns(rows, self._columns)
            for each in self._inputs:
                array = each.array(values)
                if found[1] or array.dtype.hasobject or not array.ndim:
                    continue
                if not (finite := np.isfinite(array).reshape(len(rows), -1).all(1)).all():
                    at = int(finite.argmin())
                    found = start + at, f"{each.what} holds a NaN or an infinity in row {rows[at]}"
            start += len(rows)
        return found

    def _read(self, rows: Array) -> dict[str, Any]:
        values = self._reader.read_columns(rows, self._columns)
        return {each.spec.name: each.value(values) for each in self._inputs}

    def _in_reader(self, rows: Array) -> Array:
        return rows if self._rows is None else self._rows[rows]

    def _first_targets(self) -> torch.Tensor:
        blocks, size = [], 0
        for rows in self._reader.blocks(self._rows):
            blocks.append(self._read_targets(rows))
            if (size := size + blocks[-1].nbytes) > _HELD_TARGET_BYTES:
                break
        return torch.cat(blocks)

    def _read_targets(self, rows: Array) -> torch.Tensor:
        if self._label_indices is None:
            given = self._reader.read_columns(rows, [self.choices.target])[self.choices.target]
        else:
            given = self._label_indices[self._reader.class_indices(rows)]
        if isinstance(self._model, TaskModel):
            return self._model.targets(given).contiguous()
        if dtype_code(given.dtype) == DATA_TYPE_STRING:
            given = self._reader.class_indices(rows)  # Which says why there are none.
        return to_torch(given).contiguous()


def _match(
    model: Model, reader: Reader, needs_target: bool, matrix: Sequence[str]
) -> tuple[list[tuple[TensorSpec, list[str]]], pb.Choices]:
    """The columns for each input."""
    label = reader.label.name if reader.label and needs_target else ""
    if reader.kind == "arrays":
        # Labels that are text are not for it to refuse.
        named = bool(label) and not reader.columns[label].is_text
        arrays = [each for each in reader.arrays() if named or each.name != label]
        message = pb.DataSet(arrays=arrays, target_name=label if named else "")
        given, _, choices = datasets.match_arrays(model, message, needs_target and not label)
        choices.target = label or choices.target
        return [(spec, [each.name]) for spec, each in given], choices

    if needs_target and not label:
        reader.targets(np.arange(1))  # Raises the error that says how to give it one.
    columns = {name.casefold(): column.name for name, column in reader.inputs.items()}
    columns |= {name: column.name for name, column in reader.inputs.items()}

    def find(name: str) -> str:
        return columns.get(name) or columns.get(name.casefold(), "")

    found = {spec.name: [name] for spec in model.inputs if (name := find(spec.name))}
    if absent := [name for name in matrix if not find(name)]:
        raise InvalidArgumentError(f"there is no column {listing(absent[:_LISTED])}")
    if matrix:
        found = {model.inputs[0].name: list(map(find, matrix))}
    elif _takes_all(model, reader, is_named=bool(found)):
        found = {model.inputs[0].name: [column.name for column in reader.inputs.values()]}
    if missing := [s.name for s in model.inputs if s.name not in found and not s.optional]:
        raise InvalidArgumentError(
            f"the model needs {listing(missing[:_LISTED])}, and the data set's inputs are "
            f"{listing(islice(reader.inputs, _LISTED))}"
        )
    used = {name for names in found.values() for name in names}
    unused = [column.name for column in reader.inputs.values() if column.name not in used]
    pairs = [(spec, found[spec.name]) for spec in model.inputs if spec.name in found]
    return pairs, pb.Choices(target=label, unused=unused)


def _takes_all(model: Model, reader: Reader, is_named: bool) -> bool:
    """A table's numbers as a matrix, or a lone text under another name."""
    texts = [column.is_text for column in reader.inputs.values()]
    if isinstance(model, TaskModel) or len(model.inputs) != 1:
        return False
    (spec,) = model.inputs
    if is_named and not spec.unknown_rank and spec.shape[1:] != [len(texts)]:
        return False
    return texts == [True] if spec.dtype == DATA_TYPE_STRING else not any(texts)


def _indices_in(labels: Sequence[str], reader: Reader) -> Array:
    places = {name: index for index, name in enumerate(labels)}
    if unknown := [name for name in reader.classes if name not in places]:
        raise InvalidArgumentError(
            f"the model has no label {listing(unknown[:_LISTED])}; its labels are "
            f"{listing(labels[:_LISTED])}"
        )
    return np.array([places[name] for name in reader.classes], np.int64)


def split(reader: Reader, fraction: float, seed: int) -> tuple[Array, Array]:
    """The training rows and the held-out ones. Each class has its share, and one row to train."""
    count = max(round(len(reader) * fraction), 1)
    if count >= len(reader):
        raise InvalidArgumentError(
            f"a validation fraction of {fraction:g} leaves none of {len(reader)} rows to train on"
        )
    order = torch.randperm(len(reader), generator=torch.Generator().manual_seed(seed)).numpy()
    if 0 < len(reader.classes) <= (len(reader) - count) // 2:
        classes = np.concatenate([reader.class_indices(rows) for rows in reader.blocks()])
        order = order[classes[order].argsort(kind="stable")]
        order = order[np.diff(classes[order], prepend=-1) == 0]
    held = np.zeros(len(reader), bool)
    held[order[((np.arange(count) + 0.5) * (len(order) / count)).astype(np.int64)]] = True
    return np.flatnonzero(~held), np.flatnonzero(held)
