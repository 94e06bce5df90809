"""Friendly arguments, put into the messages that carry them."""

from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeVar

from google.protobuf.message import Message

from outboard._client.operands import Operands
from outboard._client.tensor import as_names, checked_arguments
from outboard.errors import InvalidArgumentError
from outboard.pytorch._options import OptimizerOptions
from outboard.pytorch.v1 import (
    autograd_pb2,
    optimizers_pb2,
    pytorch_pb2,
    schedulers_pb2,
    training_pb2,
)
from outboard.wire.tensors import dtype_named

MessageT = TypeVar("MessageT", bound=Message)


@dataclass(frozen=True)
class Loss:
    """A function of ``torch.nn.functional`` with its options. No name: the model's own loss."""

    name: str = ""
    _: KW_ONLY
    #: The model's output that the loss reads, or that is the loss.
    output: str = ""
    reduction: str | None = None
    weight: Any = None
    pos_weight: Any = None
    ignore_index: int | None = None
    label_smoothing: float | None = None
    beta: float | None = None
    delta: float | None = None
    margin: float | None = None
    log_target: bool | None = None
    log_input: bool | None = None


@dataclass(frozen=True)
class Group:
    """Parameters with options of their own. What these leave out comes from the optimizer's."""

    #: Shell-style patterns of parameter names, such as "*.bias".
    patterns: str | Sequence[str]
    options: OptimizerOptions


@dataclass(frozen=True)
class NamedArrays:
    """In place of ``inputs`` and ``target``: arrays, as in a .npz, for the worker to assign."""

    arrays: Mapping[str, Any]
    #: The name of the target, if it is not a usual one such as "y" or "labels".
    target: str | None = None


def loss_message(loss: str | Loss | None, operands: Operands) -> autograd_pb2.Loss:
    if not isinstance(loss, Loss):
        return autograd_pb2.Loss(name=loss or "")
    fields = {name: value for name, value in vars(loss).items() if value is not None}
    for name in fields.keys() & {"weight", "pos_weight"}:
        fields[name] = operands.tensor(fields[name])
    return autograd_pb2.Loss(**fields)


def data_set(inputs: Any, target: Any, operands: Operands) -> training_pb2.DataSet:
    data = training_pb2.DataSet(target=operands.optional(target))
    if isinstance(inputs, NamedArrays):
        data.arrays.extend(operands.inputs(inputs.arrays))
        data.target_name = inputs.target or ""
    else:
        data.inputs.extend(operands.inputs(inputs))
    return data


def model_options(
    device: str, frozen: str | Iterable[str], autocast: str | None, compiled: bool
) -> pytorch_pb2.ModelOptions:
    with checked_arguments():
        options = pytorch_pb2.ModelOptions(
            device=str(device), frozen=as_names(frozen), compile=compiled
        )
    if autocast:
        options.autocast = dtype_named(autocast)
    return options


def optimizer_options(options: OptimizerOptions) -> optimizers_pb2.OptimizerOptions:
    if not isinstance(options, OptimizerOptions):
        raise InvalidArgumentError(
            f"expected options such as outboard.pytorch.SGD(), not {options!r}"
        )
    return options.to_message()


def parameter_groups(groups: Iterable[Group]) -> list[training_pb2.ParameterGroup]:
    return [
        training_pb2.ParameterGroup(
            patterns=as_names(group.patterns), options=group.options.to_message()
        )
        for group in groups
    ]


def recipe(
    base: training_pb2.Recipe | None,
    scheduler: Message | None,
    interval: str | None,
    clip_norm: float | None,
    clip_value: float | None,
    accumulate: int | None,
) -> training_pb2.Recipe | None:
    """``base`` gives what the others leave out. None if nothing is given."""
    name = f"SCHEDULER_INTERVAL_{(interval or 'unspecified').upper()}"
    merged = copy(base or training_pb2.Recipe())
    merged.MergeFrom(
        training_pb2.Recipe(
            scheduler_interval=schedulers_pb2.SchedulerInterval.Value(name),
            clip_norm=clip_norm,
            clip_value=clip_value,
            accumulate=accumulate or 0,
        )
    )
    if scheduler is not None:
        merged.scheduler.CopyFrom(one_of(schedulers_pb2.Scheduler, scheduler))
    return merged if base or merged.ListFields() else None


def one_of(wrapper: type[MessageT], choice: Message) -> MessageT:
    """The wrapper whose ``kind`` is this message."""
    if isinstance(choice, wrapper):
        return choice
    for field in wrapper.DESCRIPTOR.fields:
        if field.message_type is getattr(choice, "DESCRIPTOR", None):
            return wrapper(**{field.name: choice})
    raise InvalidArgumentError(f"{choice!r} is not a {wrapper.__name__.lower()}")


def sequential(schedulers: Iterable[Message], milestones: Iterable[int]) -> Message:
    """``torch.optim.lr_scheduler.SequentialLR``: each takes over at its milestone."""
    wrapped = [one_of(schedulers_pb2.Scheduler, each) for each in schedulers]
    return schedulers_pb2.SequentialLR(schedulers=wrapped, milestones=milestones)
