"""A model and an optimizer as objects of a lease."""

import math
from collections.abc import Callable, Sequence

import torch
from torch.nn import functional

from outboard.errors import ExecutionError, InvalidArgumentError
from outboard.pytorch.v1.pytorch_pb2 import OptimizerOptions
from outboard_workers.core.runtime.handles import Held
from outboard_workers.core.runtime.inputs import choose
from outboard_workers.core.runtime.operations import failing_as
from outboard_workers.pytorch.exported import Exported

_LOSSES: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "binary_cross_entropy": functional.binary_cross_entropy,
    "binary_cross_entropy_with_logits": functional.binary_cross_entropy_with_logits,
    "cross_entropy": functional.cross_entropy,
    "huber": functional.huber_loss,
    "l1": functional.l1_loss,
    "mse": functional.mse_loss,
    "nll": functional.nll_loss,
    "smooth_l1": functional.smooth_l1_loss,
}


class Model(Held):
    noun = "a model"

    def __init__(self, graph: Exported) -> None:
        self.graph = graph

    def nbytes(self) -> int:
        module = self.graph.module
        return sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))


class Optimizer(Held):
    noun = "an optimizer"

    def __init__(self, model: Model, options: OptimizerOptions) -> None:
        if not options.HasField("sgd"):
            raise InvalidArgumentError("the options name no optimizer")
        self.model = model
        self.parents = (model,)
        arguments = {field.name: value for field, value in options.sgd.ListFields()}
        for name, value in arguments.items():
            check_rate(name, value)
        trainable = [p for p in model.graph.module.parameters() if p.requires_grad]
        with failing_as(InvalidArgumentError, "PyTorch refuses this optimizer"):
            self.native = torch.optim.SGD(trainable, **arguments)

    def nbytes(self) -> int:
        state = (value for entry in self.native.state.values() for value in entry.values())
        return sum(value.nbytes for value in state if isinstance(value, torch.Tensor))

    def train_step(self, inputs: Sequence[torch.Tensor], target: torch.Tensor, name: str) -> float:
        loss_function = choose(_LOSSES, name.removesuffix("_loss"), "loss")
        self.native.zero_grad()
        with failing_as(ExecutionError, "the training step failed"):
            prediction = next(iter(self.model.graph(inputs).values()))
            loss = loss_function(prediction, target)
            if not math.isfinite(value := loss.item()):
                raise ExecutionError(f"the loss is {value}, so no weight was changed")
            loss.backward()
            self.native.step()
        return value


def check_rate(name: str, value: float) -> None:
    if not 0 <= value < math.inf:
        raise InvalidArgumentError(f"{name} must be finite and not negative, and {value} is not")
