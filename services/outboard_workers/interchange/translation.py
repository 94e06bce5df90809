"""A translation of an op is a function, and its signature declares what it handles.

Positional parameters are the node's inputs. One that is annotated as a number or a sequence, such
as a shape or axes, is a setting, and arrives as a Python value. Named parameters are the attributes
that it handles, and a ``Literal`` lists the values that it handles. ``**rest: Unpack[T]`` stands
for the keys of ``T``. A node with anything else is refused by name, before any work starts.

A translation may also ask for the ``node``, for its number of ``outputs``, and for what its own
importer offers.
"""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from types import NoneType, UnionType
from typing import Any, Literal, TypeAlias, TypeVar, Unpack, get_args, get_origin, get_type_hints

import onnx

from outboard.v1.tensor_pb2 import TensorSpec
from outboard_workers.interchange.graph import Node
from outboard_workers.interchange.values import attribute_value

Ints: TypeAlias = Sequence[int]
#: Each value's type and shape by name, as far as they are known. The rest have an empty spec.
Specs: TypeAlias = Mapping[str, TensorSpec]
#: For what a signature cannot say. It gives the words after the op's name, such as "of rank 6".
Check: TypeAlias = Callable[[Node, Specs], str | None]
FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])


class TranslationError(ValueError):
    """Says in the user's terms what is wrong with a node, as in "its strides must be positive"."""


class Translation:
    def __init__(
        self, function: Callable[..., Any], ignores: Collection[str], check: Check | None
    ) -> None:
        self.function, self._ignores, self._check = function, ignores, check
        #: The annotation of each parameter that can be given by name.
        self.keywords: dict[str, Any] = {}
        #: For each input that is a setting, by position, what reads it from its tensor or array.
        self.settings: dict[int, Callable[[Any], Any]] = {}
        self._most_inputs: float = 0
        for position, each in enumerate(inspect.signature(function).parameters.values()):
            if each.kind is each.VAR_POSITIONAL:
                self._most_inputs = float("inf")
            elif each.kind is each.VAR_KEYWORD:
                assert get_origin(each.annotation) is Unpack, "it would take any attribute"
                self.keywords |= get_type_hints(get_args(each.annotation)[0])
            elif each.kind is each.KEYWORD_ONLY:
                self.keywords[each.name] = each.annotation
            else:
                self._most_inputs += 1
                if reader := _reader(each.annotation):  # Older opsets have some as attributes.
                    self.settings[position], self.keywords[each.name] = reader, each.annotation

    def arguments(self, node: Node, **offered: Any) -> dict[str, Any]:
        """What to pass it by name."""
        offered = {**node.attributes, "node": node, "outputs": len(node.outputs), **offered}
        return {name: offered[name] for name in offered.keys() & self.keywords}

    def obstacles(self, node: Node, opset: int, specs: Specs) -> Iterator[str]:
        """What the node has that this does not handle."""
        for name, value in node.attributes.items():
            if name in self.keywords:
                choices = self.keywords[name]
                handled = get_origin(choices) is not Literal or value in get_args(choices)
            else:
                handled = name in self._ignores or _is_default(node, name, opset)
            if not handled:
                yield f"with {name}={value}" if isinstance(value, int | str) else f"with {name}"
        for position, name in enumerate(node.inputs):
            if name and position >= self._most_inputs:
                yield f"with the input {input_name(node, position, opset)}"
        if self._check and (obstacle := self._check(node, specs)):
            yield obstacle


def _reader(annotation: Any) -> Callable[[Any], Any] | None:
    if isinstance(annotation, UnionType):
        annotation = next(each for each in get_args(annotation) if each is not NoneType)
    if get_origin(annotation) is Sequence:
        return lambda tensor: tensor.tolist() if tensor.ndim else [tensor.item()]
    return (lambda tensor: tensor.item()) if annotation in (bool, int, float) else None


def _is_default(node: Node, name: str, opset: int) -> bool:
    """An attribute that ONNX adds to an op keeps the op's old meaning by default."""
    if not onnx.defs.has(node.op, opset):
        return False
    declared = onnx.defs.get_schema(node.op, opset).attributes.get(name)
    if not (declared and declared.default_value.name):
        return False
    return bool(attribute_value(declared.default_value) == node.attributes[name])


def input_name(node: Node, position: int, opset: int) -> str:
    declared = onnx.defs.get_schema(node.op, opset).inputs if onnx.defs.has(node.op, opset) else []
    return repr(declared[position].name) if declared[position:] else f"number {position + 1}"
