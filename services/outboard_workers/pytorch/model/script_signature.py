"""A TorchScript method's typed arguments and results, as flat inputs and outputs.

Its schema gives the types. A dict's keys and a list's length are found in its graph.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch

from outboard.errors import InvalidArgumentError, InvalidModelError
from outboard.v1 import tensor_pb2
from outboard.v1.tensor_pb2 import TensorSpec
from outboard.wire.structures import KeyPath, leaves, name_of
from outboard_workers.core.common.optional_inputs import find_input
from outboard_workers.core.runtime.operations import failing_as
from outboard_workers.pytorch.base.arrays import from_python

_SCALARS = {
    "BoolType": (tensor_pb2.DATA_TYPE_BOOL, bool),
    "IntType": (tensor_pb2.DATA_TYPE_INT64, int),
    "FloatType": (tensor_pb2.DATA_TYPE_FLOAT64, float),
    "NumberType": (tensor_pb2.DATA_TYPE_FLOAT64, float),
    "ComplexType": (tensor_pb2.DATA_TYPE_COMPLEX128, complex),
    "StringType": (tensor_pb2.DATA_TYPE_STRING, str),
}
#: In a path, any key or index.
_ANY = "*"
_NUMBERS = count()


class Signature:
    def __init__(self, schema: torch.FunctionSchema, graph: torch.Graph) -> None:
        self._arguments: Sequence[Any] = schema.arguments[1:]
        self.result_type: Any = schema.returns[0].type
        self._unconditional = {value.unique() for node in graph.nodes() for value in node.outputs()}
        self.inputs: list[TensorSpec] = []
        self._paths: dict[str, KeyPath] = {}
        for argument, value in zip(self._arguments, list(graph.inputs())[1:], strict=True):
            self._declare(argument.type, (argument.name,), [value], argument.has_default_value())
        self._only_tensors = all(each.type.kind() == "TensorType" for each in self._arguments)

    def arguments(
        self, inputs: Mapping[str, Any], convert: Callable[[Any, Any, str], Any] | None = None
    ) -> Mapping[str, Any]:
        """The keyword arguments. ``convert`` takes each leaf's type, value and name."""
        if self._only_tensors:
            return inputs
        given: dict[Any, Any] = {}
        for name, value in inputs.items():
            found = find_input(self.inputs, name)
            assert found
            keys, parts = iter(found[1]), given
            *parents, last = (next(keys) if k is _ANY else k for k in self._paths[found[0].name])
            for key in parents:
                parts = parts.setdefault(str(key), {})
            parts[str(last)] = value
        return {
            each.name: _assemble(each.type, given.get(each.name), each.name, convert or _to_python)
            for each in self._arguments
            if each.name in given or not each.has_default_value()
        }

    def _declare(
        self, kind: Any, path: KeyPath, values: Sequence[torch.Value] | None, optional: bool
    ) -> None:
        """``values`` hold it in the graph. They are None if it goes where it cannot be followed."""
        optional |= kind.kind() == "OptionalType"
        if spec := leaf_spec(kind := required(kind)):
            spec.name, spec.optional = name_of(path), optional
            while spec.name in self._paths:
                spec.name += "_"
            self._paths[spec.name] = path
            self.inputs.append(spec)
        elif kind.kind() == "TupleType":
            read, escapes = _reads(values)
            escapes |= min(read, default=0) < 0
            for at, (key, part) in enumerate(fields(kind)):
                self._declare(part, (*path, key), None if escapes else read.get(at, []), optional)
        elif kind.kind() in ("ListType", "DictType"):
            read, escapes = _reads(values)
            if kind.kind() == "ListType":
                escapes |= set(read) != set(range(len(read)))
                read = {at: read[at] for at in sorted(read) if at >= 0}
            part = kind.containedTypes()[-1]
            for key, found in read.items():
                # A dict that escapes may have been given the key by the model itself.
                is_optional = optional or escapes or not any(map(self._is_required, found))
                self._declare(part, (*path, key), None if escapes else found, is_optional)
            if escapes:
                self._declare(part, (*path, _ANY), None, optional=True)
        elif not (optional or kind.kind() == "NoneType"):
            raise InvalidModelError(
                f"the model's argument {name_of(path)!r} is a {kind}, and only tensors, numbers, "
                "text and structures of them can be sent; wrap the model in one that takes those"
            )

    def _is_required(self, value: torch.Value) -> bool:
        return value.unique() in self._unconditional and value.node().kind() != "aten::get"


def required(kind: Any) -> Any:
    return kind.getElementType() if kind.kind() == "OptionalType" else kind


def leaf_spec(kind: Any) -> TensorSpec | None:
    """For a type that travels as one tensor, as lists of numbers or of strings also do."""
    if kind.kind() == "TensorType":
        return TensorSpec(unknown_rank=True)
    shape: list[int] = []
    while kind.kind() == "ListType":
        kind, shape = kind.getElementType(), [*shape, -1]
    scalar = _SCALARS.get(kind.kind())
    return TensorSpec(dtype=scalar[0], shape=shape) if scalar else None


def fields(kind: Any) -> list[tuple[Any, Any]]:
    """A tuple's indices, or a named tuple's names, each with its type."""
    # Only the type's text has the names: "NamedTuple(a : Tensor, b : int)".
    if not (text := kind.str()).startswith("NamedTuple("):
        return list(enumerate(kind.elements()))
    named, text = [], text.removeprefix("NamedTuple(")
    for part in kind.elements():
        name, _, text = text.partition(f" : {part.str()}")
        named.append((name.removeprefix(", "), part))
    return named


def packed(kind: Any, result: Any) -> Any:
    """A result with each number, string and list of them as one tensor or array."""
    if result is None or isinstance(result, torch.Tensor):
        return result
    if spec := leaf_spec(kind := required(kind)):
        with suppress(ValueError):  # Its rows differ in length, so each is an output.
            return from_python(result, spec.dtype)
    if kind.kind() == "TupleType":
        return {key: packed(t, part) for (key, t), part in zip(fields(kind), result, strict=True)}
    if kind.kind() in ("ListType", "DictType"):
        items = result.items() if isinstance(result, dict) else enumerate(result)
        return {key: packed(kind.containedTypes()[-1], part) for key, part in items}
    return result


def _reads(values: Sequence[torch.Value] | None) -> tuple[dict[Any, list[torch.Value]], bool]:
    """What the graph takes out of a container by constant keys, and whether it does more."""
    read: dict[Any, list[torch.Value]] = defaultdict(list)
    escapes, uses = values is None, [use for value in values or () for use in value.uses()]
    for use in uses:
        user: Any = use.user
        operands, kind = list(user.inputs()), user.kind()
        if kind in ("prim::unchecked_cast", "aten::_unwrap_optional"):
            uses += user.output().uses()
        elif kind in ("prim::TupleUnpack", "prim::ListUnpack"):
            for at, value in enumerate(user.outputs()):
                read[at].append(value)
        elif (
            kind in ("prim::TupleIndex", "aten::__getitem__", "aten::get", "aten::__contains__")
            and operands[1].node().kind() == "prim::Constant"
        ):
            read[operands[1].toIValue()] += [] if "contains" in kind else [user.output()]
        elif kind not in ("aten::__is__", "aten::__isnot__"):
            escapes = True
    return read, escapes


def _assemble(kind: Any, given: Any, name: str, convert: Callable[[Any, Any, str], Any]) -> Any:
    """``given`` is a leaf, a dict of parts by the text of their keys, or None."""
    if given is None and kind.kind() in ("OptionalType", "NoneType"):
        return None
    if leaf_spec(kind := required(kind)):
        if given is None:
            raise InvalidArgumentError(f"no tensor is given for {name!r}")
        return convert(kind, given, name)
    given = given or {}

    def part(kind: Any, key: Any) -> Any:
        return _assemble(kind, given.get(str(key)), f"{name}_{key}", convert)

    if kind.kind() == "TupleType":
        parts = [part(t, key) for key, t in fields(kind)]
        return python_type(kind)(*parts) if kind.str().startswith("Named") else tuple(parts)
    if kind.kind() == "ListType":
        return [part(kind.getElementType(), at) for at in range(len(given))]
    with failing_as(InvalidArgumentError, f"{name!r} has keys of type {kind.getKeyType()}"):
        keys = {key: python_type(kind.getKeyType())(key) for key in given}
    return {typed: part(kind.getValueType(), key) for key, typed in keys.items()}


def _to_python(kind: Any, value: Any, name: str) -> Any:
    if kind.kind() == "TensorType":
        return value
    if isinstance(value, np.ndarray):
        with failing_as(InvalidArgumentError, f"input {name!r} is not UTF-8 text"):
            value = np.array([each.decode() for _, each in leaves(value.tolist())], object).reshape(
                value.shape
            )
    return value.tolist()


def python_type(kind: Any) -> Any:
    """The annotation that TorchScript reads as this type."""
    parts = tuple(map(python_type, kind.containedTypes()))
    match kind.kind():
        case "TupleType" if kind.str().startswith("Named"):
            return _named_tuple(tuple(zip((key for key, _ in fields(kind)), parts, strict=True)))
        case "TupleType" | "ListType" | "DictType":
            containers: Any = {"TupleType": tuple, "ListType": list, "DictType": dict}
            return containers[kind.kind()][parts]
        case "OptionalType":
            return parts[0] | None
    return _SCALARS[kind.kind()][1] if kind.kind() in _SCALARS else torch.Tensor


@cache
def _named_tuple(typed_fields: tuple[tuple[str, Any], ...]) -> Any:
    make: Any = NamedTuple
    return make(f"NamedTuple{next(_NUMBERS)}", typed_fields)  # TorchScript knows a class by name.
