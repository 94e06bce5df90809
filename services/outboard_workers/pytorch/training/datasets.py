"""A data set's tensors, and their batches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from outboard.errors import InvalidArgumentError
from outboard.pytorch.v1 import training_pb2 as pb
from outboard_workers.core.common.inputs import check_shape, match_inputs
from outboard_workers.core.runtime.context import Context
from outboard_workers.pytorch.base.tensors import operand
from outboard_workers.pytorch.model.model import Model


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
        self._inputs = [
            operand(tensor, context, f"input {spec.name!r}", spec.dtype).detach()
            for spec, tensor in zip(
                model.inputs, match_inputs(model.inputs, message.inputs), strict=True
            )
        ]
        has_target = message.HasField("target")
        self._target = (
            operand(message.target, context, "the target").detach() if has_target else None
        )
        columns = [*self._inputs, *([] if self._target is None else [self._target])]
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
            target = None if self._target is None else rows(self._target, start)
            yield Batch([rows(column, start) for column in self._inputs], target)
