"""Friendly arguments, put into the messages that carry them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeVar

from google.protobuf.message import Message

from outboard._client.operands import Operands
from outboard.errors import InvalidArgumentError
from outboard.pytorch._options import OptimizerOptions
from outboard.pytorch.v1 import autograd_pb2, schedulers_pb2, training_pb2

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
