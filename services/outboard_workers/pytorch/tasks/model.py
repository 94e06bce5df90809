"""A task as an ordinary model of a lease or a job."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch

from outboard.errors import InvalidModelError, UnsupportedError
from outboard.pytorch.v1 import pytorch_pb2 as pb
from outboard.v1.tensor_pb2 import Tensor, TensorSpec
from outboard.wire.tensors import Array
from outboard_workers.core.common.casting import convert_column
from outboard_workers.core.common.inputs import listing
from outboard_workers.core.runtime.context import Context
from outboard_workers.pytorch.base.arrays import to_numpy, to_torch, to_value
from outboard_workers.pytorch.model.model import Model
from outboard_workers.pytorch.tasks import bundles
from outboard_workers.pytorch.tasks.task import Task

T = TypeVar("T")


class TaskModel(Model):
    """``run`` gives the answers. Calling it gives the logits, for a loss."""

    def __init__(self, task: Task, device: torch.device, options: pb.ModelOptions) -> None:
        if options.compile:
            raise UnsupportedError(
                "a task model is not compiled; publish it with engine 'auto' to make it faster"
            )
        task.to(device)
        super().__init__({True: task, False: task}, device, options)
        self.task = task
        self.labels, self.default_loss = task.head.labels, task.head.loss

    def describe(self) -> pb.ModelInfo:
        info = super().describe()
        info.task, info.source, info.labels[:] = self.task.name, self.task.source, self.labels
        return info

    def formats(self) -> list[str]:
        return ["bundle", "safetensors"]

    def save(self, path: Path, as_bundle: bool = True) -> None:
        bundles.write(self.task, path)

    def targets(self, given: Array) -> torch.Tensor:
        """From label names, indices or numbers, to what ``default_loss`` takes. On the CPU."""
        return to_torch(self.task.head.targets(given))

    def target(self, message: Tensor, context: Context) -> torch.Tensor:
        return self.targets(context.array(message, what="the target"))

    def _input(self, message: Tensor, context: Context, what: str, spec: TensorSpec) -> Any:
        if not self.task.takes_columns:
            return super()._input(message, context, what, spec)
        column = convert_column(context.array(message, what=what), spec.dtype, what)
        return to_value(column, self.device, copy=True)

    def take(
        self, message: Tensor, context: Context, what: str, spec: TensorSpec | None = None
    ) -> torch.Tensor:
        if spec:
            return super().take(message, context, what, spec)
        return self.target(message, context).to(self.device)

    def run(self, inputs: Mapping[str, Any], learning: bool) -> dict[str, Any]:
        if learning:
            return self(inputs, learning)
        refuse_untrained(self.task)
        if self.task.takes_columns:
            self.task.check({name: to_numpy(value) for name, value in inputs.items()})
        (values,) = self(inputs, learning).values()
        answers = zip(self.outputs, self.task.head.answers(to_numpy(values.float())), strict=True)
        return {spec.name: to_value(answer, self.device) for spec, answer in answers}

    def __call__(self, inputs: Mapping[str, Any], learning: bool) -> dict[str, torch.Tensor]:
        return super().run(inputs, learning)

    def dry_run(self, learning: bool, work: Callable[[], T]) -> T:
        raise UnsupportedError("a task model has no dry run, since its shapes depend on its inputs")


def refuse_untrained(task: Task) -> None:
    if task.is_untrained():
        raise InvalidModelError(
            f"the model's head ({listing(task.drawn)}) is new, so its answers would be random; "
            "train it first, or load trained weights"
        )
