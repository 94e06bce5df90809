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
from outboard_workers.pytorch.dispatch.modes import Memory

_ELEMENTS = ("first", "second", "third")
_MAY_BE_NEGATIVE = ("beta2_decay", "ns_coefficients")
# These decide on which device the state lives.
_FIXED_ONCE_STEPPED = ("fused", "capturable")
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
    #: The temporary tensors of a step, in sizes of the parameters that it works on together.
    scratch_copies: float = 0.0
    updates_all_at_once: bool = False

    def can_follow(self, earlier: "Options") -> bool:
        """Whether the state that was built up under other options serves these too."""
        # SGD alone makes missing state when it finds that it needs it.
        return (self.kind == "sgd" or self.state_keys <= earlier.state_keys) and all(
            bool(self.arguments.get(name)) == bool(earlier.arguments.get(name))
            for name in _FIXED_ONCE_STEPPED
        )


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
    # Two, because the temporaries for one parameter live on while the next one's are made.
    probe, _ = probes = [torch.ones(32, 32, device=device, requires_grad=True) for _ in range(2)]
    with failing_as(InvalidArgumentError, f"PyTorch refuses these {kind} options"):
        native = CLASSES[kind](probes, **arguments)
        if kind == "lbfgs":
            if arguments["line_search_fn"] not in (None, "strong_wolfe"):
                raise ValueError("the only line_search_fn is 'strong_wolfe'")
            resolved = {**arguments, "max_eval": native.defaults["max_eval"]}
            return Options(kind, resolved, frozenset(), 2 * arguments["history_size"] + 2)
        for each in probes:
            gradient = torch.ones_like(each)
            each.grad = gradient.to_sparse(1) if kind == "sparse_adam" else gradient
        native.step()
        memory = Memory()
        with memory:
            native.step()
    state = native.state[probe]
    copies = sum(torch.is_tensor(each) and each.shape == probe.shape for each in state.values())
    foreach = arguments.get("foreach", False)
    at_once = device.type != "cpu" if foreach is None else foreach
    scratch = memory.report.peak_bytes / probe.nbytes / (len(probes) if at_once else 1)
    return Options(kind, arguments, frozenset(state), copies, scratch, at_once)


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
