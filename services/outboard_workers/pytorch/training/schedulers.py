"""Learning-rate schedulers from their messages."""

import inspect
import math
import warnings
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

import torch
from torch.optim import lr_scheduler

from outboard.errors import InvalidArgumentError
from outboard.pytorch.v1 import schedulers_pb2 as pb
from outboard_workers.core.runtime.operations import failing_as
from outboard_workers.pytorch.training.optimizer_options import check_number

# PyTorch divides by these, some of them only after an update has been applied.
_POSITIVE = ("step_size", "t_max", "total_iters", "step_size_up", "step_size_down")


class InverseLR(lr_scheduler.LRScheduler):
    """Caffe's "inv" policy."""

    def __init__(self, optimizer: torch.optim.Optimizer, gamma: float, power: float) -> None:
        self.gamma, self.power = gamma, power
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        return [base * (1 + self.gamma * self.last_epoch) ** -self.power for base in self.base_lrs]


class SigmoidLR(lr_scheduler.LRScheduler):
    """Caffe's "sigmoid" policy."""

    def __init__(self, optimizer: torch.optim.Optimizer, gamma: float, midpoint: int) -> None:
        self.gamma, self.midpoint = gamma, midpoint
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        # By tanh, which cannot overflow.
        factor = (1 + math.tanh(self.gamma * (self.last_epoch - self.midpoint) / 2)) / 2
        return [base * factor for base in self.base_lrs]


#: The class for each message.
CLASSES: dict[str, Any] = {**vars(lr_scheduler), "InverseLR": InverseLR, "SigmoidLR": SigmoidLR}


class Schedule:
    def __init__(
        self,
        message: pb.Scheduler,
        interval: pb.SchedulerInterval.ValueType,
        optimizer: torch.optim.Optimizer,
    ) -> None:
        with failing_as(InvalidArgumentError, "PyTorch refuses this scheduler"):
            self.native = _build(message, optimizer, nested=False)
        self.needs_metric = message.HasField("on_plateau")
        self.per_epoch = interval == pb.SCHEDULER_INTERVAL_EPOCH or (
            self.needs_metric and not interval
        )

    def step(self, metric: float | None) -> None:
        if self.needs_metric and metric is None:
            raise InvalidArgumentError("ReduceLROnPlateau needs a metric, such as the loss")
        # The warning is about stepping before the optimizer, which is the client's choice.
        # The error is OneCycleLR's past its end, where the rate should just stay.
        with warnings.catch_warnings(action="ignore"), suppress(ValueError):
            self.native.step(*[metric] * self.needs_metric)


def change_rates(
    state: dict[str, Any],
    change: Callable[[int, float], float],
    keys: Collection[str] = ("base_lrs", "_last_lr"),
) -> None:
    """In a scheduler's saved state. ``change`` takes a group's number and one of its rates."""
    for key in state.keys() & keys:
        state[key] = [change(number, rate) for number, rate in enumerate(state[key])]
    for nested in state.get("_schedulers", ()):
        change_rates(nested, change, keys)


def _build(message: pb.Scheduler, optimizer: torch.optim.Optimizer, nested: bool) -> Any:
    kind = message.WhichOneof("kind")
    if not kind or (nested and kind in ("sequential", "on_plateau")):
        raise ValueError(f"{kind or 'a scheduler with no kind'} cannot be used here")
    settings = getattr(message, kind)
    native = CLASSES[settings.DESCRIPTOR.name]
    spelling = {name.lower(): name for name in inspect.signature(native).parameters}
    arguments = {}
    for field, value in settings.ListFields():
        check_number(field.name, value, may_be_negative=kind == "sigmoid")
        if field.name in _POSITIVE and not value:
            raise ValueError(f"{field.name} must be above 0")
        if field.name == "schedulers":
            value = [_build(each, optimizer, nested=True) for each in value]
        arguments[spelling[field.name]] = list(value) if field.name == "milestones" else value
    return native(optimizer, **arguments)
