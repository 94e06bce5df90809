"""A data set's tensors, and their batches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from outboard.errors import InvalidArgumentError
from outboard.pytorch.v1 import training_pb2 as pb
from outboard.v1.tensor_pb2 import Tensor, TensorSpec
from outboard_workers.core.common.inputs import check_shape, choose, match_inputs
from outboard_workers.core.runtime.context import Context
from outboard_workers.pytorch.base.tensors import operand
from outboard_workers.pytorch.model.model import Model

TARGET_NAMES = ("y", "target", "targets", "labels", "label", "arr_1")


@dataclass(frozen=True, slots=True)
class Batch:
    inputs: Sequence[torch.Tensor]
    target: torch.Tensor | None

    def __len__(self) -> int:
        return len(self.inputs[0])


class DataSet:
    def __init__(
        self, model: Model, message: pb.DataSet, batch_size: int, context: Context
    ) -> None:
        self._model = model
        given, target = _inputs_and_target(message, model)
        self.choices = pb.Choices(
            inputs=[t.name for t in given], target=target.name if target else ""
        )
        self._inputs = [
            _column(tensor, spec, context) for spec, tensor in zip(model.inputs, given, strict=True)
        ]
        self.target = operand(target, context, "the target").detach() if target else None
        columns = [*self._inputs, *([] if self.target is None else [self.target])]
        lengths = [len(column) if column.ndim else 0 for column in columns]
        if not self._inputs or len(set(lengths)) > 1 or not lengths[0]:
            raise InvalidArgumentError(
                f"a data set's tensors need one number of examples, above 0, and have {lengths}"
            )
        self.examples = lengths[0]
        self.batch_size = min(batch_size or self.examples, self.examples)

    def batches(self, count: int, shuffle: bool = False) -> Iterator[Batch]:
        """The first ``count`` examples, of a new order if ``shuffle``."""
        for size in {self.batch_size, count % self.batch_size} - {0}:
            for spec, column in zip(self._model.inputs, self._inputs, strict=True):
                check_shape(spec, (size, *column.shape[1:]))
        order = torch.randperm(self.examples) if shuffle else None

        def rows(column: torch.Tensor, start: int) -> torch.Tensor:
            span = slice(start, min(start + self.batch_size, count))
            # A copy either way, because the model may write to its input.
            picked = (
                column[span].clone()
                if order is None
                else column.index_select(0, order[span].to(column.device))
            )
            return picked.to(self._model.device)

        for start in range(0, count, self.batch_size):
            target = None if self.target is None else rows(self.target, start)
            yield Batch([rows(column, start) for column in self._inputs], target)


def _column(message: Tensor, spec: TensorSpec, context: Context) -> torch.Tensor:
    column = operand(message, context, f"input {spec.name!r}", spec.dtype).detach()
    untyped = message.convert and not spec.dtype and column.is_floating_point()
    return column.float() if untyped else column


def _inputs_and_target(message: pb.DataSet, model: Model) -> tuple[list[Tensor], Tensor | None]:
    target = message.target if message.HasField("target") else None
    if not (message.arrays or message.target_name):
        return match_inputs(model.inputs, message.inputs), target
    if message.inputs or target:
        raise InvalidArgumentError("a data set has named arrays, or inputs and a target, not both")
    arrays, names = {each.name: each for each in message.arrays}, [s.name for s in model.inputs]
    for each in message.arrays:
        each.convert = True
    usual = (name for name in TARGET_NAMES if name in arrays and name not in names)
    if target_name := message.target_name or next(usual, ""):
        target = arrays.pop(choose(arrays, target_name, "array").name)
    if len(arrays) == len(names) == 1:
        names = list(arrays)
    return [choose(arrays, name, "array") for name in names], target
