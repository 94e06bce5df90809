"""Optimizer options: between messages and PyTorch's arguments, with its own checks and more."""

import inspect
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from outboard.errors import InvalidArgumentError
from outboard.pytorch.v1.optimizers_pb2 import OptimizerOptions, Tuple
from outboard_workers.core.runtime.operations import failing_as

_ELEMENTS = ("first", "second", "third")
_MAY_BE_NEGATIVE = ("beta2_decay", "ns_coefficients")
_BY_NAME = {name.lower(): value for name, value in vars(torch.optim).items() if name[0].isupper()}
#: The class for each field of OptimizerOptions.
CLASSES: dict[str, Any] = {
    field.name: _BY_NAME[field.name.replace("_", "")]
    for field in OptimizerOptions.DESCRIPTOR.fields
}


@dataclass(frozen=True)
class Options:
    """Complete, valid arguments for one kind of optimizer."""

    kind: str
    arguments: dict[str, Any]
    #: What it keeps for each parameter, and how many times that parameter's size it all is.
    state_keys: frozenset[str]
    state_copies: int


def kind_of(message: OptimizerOptions) -> str:
    if not (kind := message.WhichOneof("kind")):
        raise InvalidArgumentError(f"the options name no optimizer; use one of {list(CLASSES)}")
    return kind


def defaults_of(kind: str) -> dict[str, Any]:
    _, *arguments = inspect.signature(CLASSES[kind]).parameters.values()
    return {argument.name: argument.default for argument in arguments}


def resolve(
    message: OptimizerOptions, kind: str, base: Mapping[str, Any], device: torch.device
) -> Options:
    """The message's fields over ``base``."""
    if kind_of(message) != kind:
        raise InvalidArgumentError(f"these are options for {kind_of(message)}, not for {kind}")
    arguments = dict(base)
    for field, value in getattr(message, kind).ListFields():
        if isinstance(value, Tuple):
            if len(base[field.name]) < len(_ELEMENTS) and value.HasField("third"):
                raise InvalidArgumentError(f"{field.name} takes two numbers")
            given = {element.name: number for element, number in value.ListFields()}
            value = tuple(map(given.get, _ELEMENTS, base[field.name]))
        arguments[field.name] = value
    return validate(kind, arguments, device)


def validate(kind: str, arguments: dict[str, Any], device: torch.device) -> Options:
    """PyTorch checks only a constructor's arguments, and some of those only when it steps."""
    for name, value in arguments.items():
        for number in value if isinstance(value, tuple) else [value]:
            check_number(name, number, may_be_negative=name in _MAY_BE_NEGATIVE)
    if arguments.get("differentiable"):
        raise InvalidArgumentError("no call can differentiate through a step; leave it false")
    probe = torch.ones(2, 2, device=device, requires_grad=True)
    with failing_as(InvalidArgumentError, f"PyTorch refuses these {kind} options"):
        native = CLASSES[kind]([probe], **arguments)
        if kind == "lbfgs":
            if arguments["line_search_fn"] not in (None, "strong_wolfe"):
                raise ValueError("the only line_search_fn is 'strong_wolfe'")
            resolved = {**arguments, "max_eval": native.defaults["max_eval"]}
            return Options(kind, resolved, frozenset(), 2 * arguments["history_size"] + 2)
        gradient = torch.ones_like(probe)
        probe.grad = gradient.to_sparse(1) if kind == "sparse_adam" else gradient
        native.step()
    state = native.state[probe]
    copies = sum(torch.is_tensor(each) and each.shape == probe.shape for each in state.values())
    return Options(kind, arguments, frozenset(state), copies)


def to_message(kind: str, group: Mapping[str, Any]) -> OptimizerOptions:
    fields = {}
    for name in getattr(OptimizerOptions(), kind).DESCRIPTOR.fields_by_name:
        value = group[name]
        fields[name] = (
            dict(zip(_ELEMENTS, value, strict=False)) if isinstance(value, tuple) else value
        )
    arguments: dict[str, Any] = {kind: fields}
    return OptimizerOptions(**arguments)


def check_number(name: str, value: Any, may_be_negative: bool = False) -> None:
    if not isinstance(value, int | float):
        return
    if not math.isfinite(value):
        raise InvalidArgumentError(f"{name} must be finite, not {value}")
    if value < 0 and not may_be_negative:
        raise InvalidArgumentError(f"{name} cannot be negative, and {value} is")
