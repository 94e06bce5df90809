"""A data set's tensors, and their batches."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from outboard.errors import InvalidArgumentError, NotFiniteError
from outboard.pytorch.v1 import training_pb2 as pb
from outboard.pytorch.v1.autograd_pb2 import Loss
from outboard.v1.tensor_pb2 import DATA_TYPE_STRING, DATA_TYPE_UNSPECIFIED, Tensor, TensorSpec
from outboard.wire.tensors import Array
from outboard_workers.core.common.casting import convert
from outboard_workers.core.common.inputs import check_shape, choose, listing, match_inputs
from outboard_workers.core.common.named_arrays import TARGET_NAMES, assign_arrays
from outboard_workers.core.runtime.context import Context
from outboard_workers.core.runtime.objects import ResidentTensor
from outboard_workers.pytorch.base.arrays import code_of, to_numpy, torch_dtype
from outboard_workers.pytorch.base.tensors import is_finite, operand
from outboard_workers.pytorch.model.model import Model
from outboard_workers.pytorch.training.losses import AUTO

# A data set is scanned in blocks of about this many elements, so that no check copies it whole.
_BLOCK_ELEMENTS = 1 << 20
_SAMPLE_ROWS = 32
# PyTorch cannot index these.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


@dataclass(frozen=True, slots=True)
class Batch:
    #: By name. Text is an array of bytes.
    inputs: Mapping[str, Any]
    target: torch.Tensor | None

    def __len__(self) -> int:
        return next((each.shape[0] for each in self.inputs.values() if each.ndim), 1)


@dataclass(frozen=True, slots=True)
class _Input:
    spec: TensorSpec
    rows: torch.Tensor
    #: Each batch is cast to this, so that the rows are held only once.
    dtype: torch.dtype
    #: For text, which no tensor can hold: the strings, of which ``rows`` has the indices.
    text: Array | None = None

    def value(self, picked: torch.Tensor) -> Any:
        return picked if self.text is None else self.text.ravel()[to_numpy(picked), ...]


class Examples(ABC):
    """Rows that can be read in any order, as a model's inputs and targets."""

    #: The caller has left it to the worker to make the targets fit the model and the loss.
    adapts: bool
    choices: pb.Choices
    batch_size: int
    #: The rows of a batch that the model is tried on.
    sample_size: int
    #: Every row's, or only the first rows' if they take too much memory.
    target: torch.Tensor | None

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def inputs(self, rows: torch.Tensor) -> Mapping[str, Any]:
        """Copies on the model's device, because the model may write to its input."""

    @abstractmethod
    def targets(self, rows: torch.Tensor) -> torch.Tensor | None: ...

    @abstractmethod
    def check_sizes(self, sizes: Collection[int]) -> None:
        """Refuse batches of these sizes, zero aside, if the model's inputs have other shapes."""

    @abstractmethod
    def non_finite_input(self) -> str:
        """Which row holds a NaN or an infinity, if any. A model may well expect them."""

    def batch(self, rows: torch.Tensor) -> Batch:
        return Batch(self.inputs(rows), self.targets(rows))

    def first(self, count: int) -> Batch:
        self.check_sizes([count])
        return self.batch(torch.arange(count))

    def conform_targets(self, conform: Callable[[torch.Tensor], torch.Tensor]) -> None:
        if self.target is not None:
            self.target = conform(self.target)

    def refuse_non_finite_target(self) -> None:
        if self.target is not None and (cause := non_finite(self.target, "the target")):
            raise NotFiniteError(cause)


class DataSet(Examples):
    """The tensors of a request."""

    def __init__(
        self, model: Model, message: pb.DataSet, loss: Loss, batch_size: int, context: Context
    ) -> None:
        self._device = model.device
        self.adapts = bool(message.arrays) or loss.name == AUTO
        for each in message.arrays:
            if each.HasField("handle"):
                held = _resident(each, context)
                each.dtype, each.shape[:] = held.dtype, held.shape
        needs_target = bool(loss.name or model.default_loss)
        given, target, self.choices = match_arrays(model, message, needs_target)
        used = [*(each for _, each in given), *([target] if target else [])]
        self.resident = [_resident(each, context) for each in used if each.HasField("handle")]
        self._inputs = [_input(model, spec, each, context) for spec, each in given]
        self.target = model.target(target, context).detach() if target else None
        # A scalar input, such as a temperature, goes to every batch.
        self._batched = [each for each in self._inputs if each.rows.ndim]
        columns = [each.rows for each in self._batched]
        columns += [] if self.target is None else [self.target]
        lengths = [len(column) if column.ndim else 0 for column in columns]
        self._length = common_length(lengths if self._batched else [0, *lengths])
        self.batch_size = min(batch_size or self._length, self._length)
        self.sample_size = sample_size([each.spec for each in self._batched], self.batch_size)

    def __len__(self) -> int:
        return self._length

    def inputs(self, rows: torch.Tensor) -> Mapping[str, Any]:
        return {e.spec.name: e.value(self._picked(e.rows, rows, e.dtype)) for e in self._inputs}

    def targets(self, rows: torch.Tensor) -> torch.Tensor | None:
        return None if self.target is None else self._picked(self.target, rows, self.target.dtype)

    def check_sizes(self, sizes: Collection[int]) -> None:
        for size in filter(None, sizes):
            for each in self._inputs:
                check_shape(each.spec, (size, *each.rows.shape[1:]) if each.rows.ndim else ())

    def non_finite_input(self) -> str:
        causes = (non_finite(each.rows, f"input {each.spec.name!r}") for each in self._inputs)
        return next(filter(None, causes), "")

    def _picked(self, column: torch.Tensor, rows: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        if not column.ndim:
            return column.to(self._device, dtype, copy=True)
        return select_rows(column, rows).to(self._device, dtype)


def select_rows(column: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    if signed := _SIGNED.get(column.dtype):
        return select_rows(column.view(signed), rows).view(column.dtype)
    return column.index_select(0, rows if column.is_cpu else rows.to(column.device))


def common_length(lengths: Sequence[int]) -> int:
    if len(set(lengths)) != 1 or not lengths[0]:
        raise InvalidArgumentError(
            f"a data set's tensors need one number of examples, above 0, and have {lengths}"
        )
    return lengths[0]


def sample_size(specs: Sequence[TensorSpec], batch_size: int) -> int:
    """A batch, or only its start if the model is known to take any number of rows."""
    dynamic = all(spec.shape[:1] == [-1] for spec in specs)
    return min(batch_size, _SAMPLE_ROWS) if dynamic else batch_size


def match_arrays(
    model: Model, message: pb.DataSet, needs_target: bool
) -> tuple[list[tuple[TensorSpec, Tensor]], Tensor | None, pb.Choices]:
    """The tensor for each input, and the target. Only names, types and shapes are read."""
    given, target = _inputs_and_target(model, message, needs_target)
    names = {each.name for _, each in given} | ({target.name} if target else set())
    choices = pb.Choices(
        inputs={spec.name: each.name for spec, each in given},
        target=target.name if target else "",
        unused=[each.name for each in message.arrays if each.name not in names],
    )
    return given, target, choices


def _inputs_and_target(
    model: Model, message: pb.DataSet, needs_target: bool
) -> tuple[list[tuple[TensorSpec, Tensor]], Tensor | None]:
    target = message.target if message.HasField("target") else None
    if not (message.arrays or message.target_name):
        specs = model.inputs_for(message.inputs)
        return list(zip(specs, match_inputs(specs, message.inputs), strict=True)), target
    if message.inputs or target:
        raise InvalidArgumentError("a data set has named arrays, or inputs and a target, not both")
    arrays = {each.name: each for each in message.arrays}
    if len(arrays) < len(message.arrays):
        raise InvalidArgumentError("each of a data set's arrays needs a name of its own")
    for each in message.arrays:
        each.convert = each.optional = True
    specs = model.inputs_for(message.arrays)
    if name := message.target_name or (_target_name(specs, arrays) if needs_target else ""):
        target = choose(arrays, name, "array")
        if target.dtype == DATA_TYPE_STRING and not model.labels:
            raise InvalidArgumentError(f"the labels {name!r} are text; number the classes from 0")
        # An autoencoder's target is also its input.
        if len(arrays) > 1 and all(spec.name != name for spec in specs):
            del arrays[name]
    rows = target.shape[0] if target and target.shape else None
    found = assign_arrays(specs, arrays, rows)
    if missing := [spec.name for spec in specs if spec.name not in found]:
        raise InvalidArgumentError(
            f"the arrays are {listing(arrays)}, and the model needs {listing(missing)}"
        )
    return [(spec, found[spec.name]) for spec in specs], target


def _target_name(specs: Sequence[TensorSpec], arrays: dict[str, Tensor]) -> str:
    inputs = [spec.name for spec in specs]
    usual = [*TARGET_NAMES, f"arr_{len(inputs)}"]
    found = [name for name in arrays if name not in inputs and name.lower() in usual]
    return min(found, key=lambda name: usual.index(name.lower()), default="")


def _resident(message: Tensor, context: Context) -> ResidentTensor:
    return context.handles.get(message.handle, ResidentTensor)


def _input(model: Model, spec: TensorSpec, message: Tensor, context: Context) -> _Input:
    what = f"input {spec.name!r}"
    if spec.dtype == DATA_TYPE_STRING:
        text = context.array(message, spec.dtype, what)
        return _Input(spec, torch.arange(text.size).view(text.shape), torch.int64, text)
    by_batch = message.convert and message.HasField("handle")
    rows = operand(
        message, context, what, DATA_TYPE_UNSPECIFIED if by_batch else spec.dtype, model.float_type
    ).detach()
    dtype = torch_dtype(spec.dtype) if spec.dtype else rows.dtype
    if by_batch and not spec.dtype and rows.is_floating_point():
        dtype = model.float_type
    for block in _blocks(rows) if dtype != rows.dtype else ():
        convert(to_numpy(block), code_of(dtype), what)  # Refuses a value that does not fit.
    return _Input(spec, rows, dtype)


def _blocks(column: torch.Tensor) -> Sequence[torch.Tensor]:
    if not column.ndim or column.layout != torch.strided:
        return [column]
    return torch.split(column, max(_BLOCK_ELEMENTS // (column.shape[1:].numel() or 1), 1))


def non_finite(column: torch.Tensor, what: str, rows: Array | None = None) -> str:
    """``rows`` has the numbers of its rows, if they are not the data set's own."""
    start = 0
    for block in _blocks(column) if column.is_floating_point() else ():
        if not is_finite(block):
            row = start + int(block.to_dense().double().isfinite().logical_not().nonzero()[0, 0])
            return f"{what} holds a NaN or an infinity in row {row if rows is None else rows[row]}"
        start += len(block)
    return ""
