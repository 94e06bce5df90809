"""The table of ops. An op is a function, and its signature says all else about it.

Positional parameters are the node's inputs. Those that are not annotated as tensors, such as a
shape or axes, are settings, and arrive as Python values. Other parameters are its attributes, of
which a ``Literal`` lists the values that have a translation. An op may also ask for ``training``,
for the model's ``device``, and for the node's number of ``outputs``.
"""

import inspect
import typing
from collections.abc import Callable, Sequence
from functools import wraps
from types import NoneType, UnionType
from typing import Any, Literal, TypeAlias, TypeVar

import torch
from torch import Tensor

from outboard_workers.interchange.graph import Node
from outboard_workers.interchange.precision import COMPUTED_IN_FLOAT32

Ints: TypeAlias = Sequence[int]
FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])

#: Attributes that change no result here.
_IGNORED = frozenset({"kernel_shape", "round_mode", "seed", "stash_type"})
#: These matter only in a mode of Resize that has no translation.
_IGNORED |= {"extrapolation_value"}


class Op:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        parameters = inspect.signature(function).parameters.values()
        #: The annotation of each parameter that can be given by name.
        self.keywords = {
            each.name: each.annotation
            for each in parameters
            if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
        }
        #: For each input that is a setting, by position, what reads it from its tensor.
        self.settings = {
            position: reader
            for position, each in enumerate(parameters)
            if each.kind is each.POSITIONAL_OR_KEYWORD and (reader := _reader(each.annotation))
        }

    def obstacle(self, node: Node) -> str | None:
        for name in (attribute.name for attribute in node.proto.attribute):
            if name not in self.keywords and name not in _IGNORED:
                return f"{node.op} with {name}"
            choices, value = self.keywords.get(name), node.attributes[name]
            if typing.get_origin(choices) is Literal and value not in typing.get_args(choices):
                return f"{node.op} with {name}={value}"
        return None


OPS: dict[str, Op] = {}


def op(*names: str) -> Callable[[FunctionT], FunctionT]:
    def register(function: FunctionT) -> FunctionT:
        for name in names:
            OPS[name] = Op(_in_float32(function) if name in COMPUTED_IN_FLOAT32 else function)
        return function

    return register


def _in_float32(function: Callable[..., Any]) -> Callable[..., Any]:
    """Its first result goes back to the type of its first input."""

    @wraps(function)
    def widened(*inputs: Any, **attributes: Any) -> Any:
        if (dtype := inputs[0].dtype) not in (torch.float16, torch.bfloat16):
            return function(*inputs, **attributes)
        wide = (each.float() if isinstance(each, Tensor) else each for each in inputs)
        results = function(*wide, **attributes)
        if isinstance(results, Tensor):
            return results.to(dtype)
        return [results[0].to(dtype), *results[1:]]

    return widened


def _reader(annotation: Any) -> Callable[[Tensor], Any] | None:
    if isinstance(annotation, UnionType):
        (annotation,) = set(typing.get_args(annotation)) - {NoneType}
    if annotation is Tensor:
        return None
    if typing.get_origin(annotation) is Sequence:
        return lambda tensor: tensor.tolist() if tensor.ndim else [tensor.item()]
    return Tensor.item
