"""Finds aten operators by name, and fits plain values to their schemas."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

import torch

from outboard.errors import ExecutionError, InvalidArgumentError, UnsupportedError
from outboard_workers.core.runtime.operations import failing_as
from outboard_workers.pytorch.base import private_api
from outboard_workers.pytorch.base.devices import find_device

# These reach files, the log or raw storage, or trust their arguments with memory.
_REFUSED_NAME = re.compile(
    r"^(save|from_file|_print|set_?|set_data|_reshape_alias.*|_test_.*|_?sparse_.*_tensor.*)$"
    r"|resize|unsafe|storage|^fbgemm_|^quantized_.*_cell$"
)
_REFUSED_TYPE = re.compile(r"Storage|Stream")
_PLAIN_TYPES: dict[str, tuple[type, ...]] = {
    "Tensor": (torch.Tensor,),
    "bool": (bool,),
    "SymBool": (bool,),
    "int": (int,),
    "SymInt": (int,),
    "float": (int, float),
    "complex": (int, float, complex),
    "number": (bool, int, float, complex),
    "str": (str,),
}
_NAMED_TYPES = {
    "ScalarType": torch.dtype,
    "Layout": torch.layout,
    "MemoryFormat": torch.memory_format,
}


class _MisfitError(Exception):
    pass


@cache
def _overload_names() -> dict[str, list[str]]:
    """Those that write to an ``out`` argument come last."""
    names = defaultdict(list)
    for full_name in private_api.operator_names():
        name, _, overload = full_name.removeprefix("aten::").partition(".")
        names[name].append(overload or "default")
    return {
        name: sorted(
            each, key=lambda overload: ("out" in overload, overload != "default", overload)
        )
        for name, each in sorted(names.items())
    }


def schema(operator: Any) -> torch.FunctionSchema:
    found = private_api.schema_of(operator)
    assert found
    return found


def _allowed_overloads(name: str) -> dict[str, Any]:
    if _REFUSED_NAME.search(name):
        return {}
    packet = getattr(torch.ops.aten, name)
    overloads = {overload: getattr(packet, overload) for overload in _overload_names()[name]}
    return {k: op for k, op in overloads.items() if not _REFUSED_TYPE.search(str(schema(op)))}


def _bare(name: str) -> str:
    return name.removeprefix("aten::").removeprefix("aten.")


def matching(pattern: str) -> Iterator[tuple[str, Any]]:
    """Each allowed overload's full name and operator."""
    pattern, _, overload_pattern = _bare(pattern).partition(".")
    for name in _overload_names():
        if fnmatchcase(name, pattern or "*"):
            for overload, operator in sorted(_allowed_overloads(name).items()):
                if fnmatchcase(overload, overload_pattern or "*"):
                    yield f"aten::{name}.{overload}", operator


def select(
    full_name: str, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Any, list[Any], dict[str, Any]]:
    """The overload that fits, with the arguments as it takes them."""
    name, _, overload = _bare(full_name).partition(".")
    known = _overload_names().get(name, [])
    if not _REFUSED_NAME.search(name) and (not known or (overload and overload not in known)):
        near = known or get_close_matches(name[:100], _overload_names())
        raise InvalidArgumentError(f"there is no operator {full_name!r}; the nearest are {near}")
    candidates = [op for key, op in _allowed_overloads(name).items() if overload in ("", key)]
    if not candidates:
        raise UnsupportedError(f"{full_name} reaches files or raw memory, so it cannot be called")
    for lenient in (False, True):
        for operator in candidates:
            try:
                return operator, *_bind(schema(operator), args, kwargs, lenient)
            except _MisfitError:
                continue
    schemas = "; ".join(str(schema(operator)) for operator in candidates)
    raise InvalidArgumentError(f"the arguments fit no form of {full_name}: {schemas}")


def check_result(tensor: torch.Tensor) -> None:
    """Some operators return what PyTorch itself cannot read, or would read out of bounds."""
    with failing_as(ExecutionError, "the result is not a tensor that can be kept"):
        if tensor.is_nested:
            raise ValueError("it is nested")
        if min(tensor.shape, default=0) < 0:
            raise ValueError(f"it has shape {list(tensor.shape)}")
        if tensor.layout == torch.strided:
            tensor.resolve_neg().untyped_storage()  # A stand-in, such as vmap's, has none.
        elif tensor.is_sparse:
            parts = tensor._indices(), tensor._values()  # Documented, despite their names.
            torch.sparse_coo_tensor(*parts, tensor.shape, check_invariants=True)


def _bind(
    signature: torch.FunctionSchema, args: Sequence[Any], kwargs: Mapping[str, Any], lenient: bool
) -> tuple[list[Any], dict[str, Any]]:
    positional = [each for each in signature.arguments if not each.kwarg_only]
    rest = {each.name: each for each in signature.arguments[len(args) :]}
    required = {name for name, each in rest.items() if not each.has_default_value()}
    if len(args) > len(positional) or not required <= kwargs.keys() <= rest.keys():
        raise _MisfitError
    # real_type, because type calls a dtype or a layout an int.
    return (
        [
            _fit(value, str(each.real_type), lenient)
            for value, each in zip(args, positional, strict=False)
        ],
        {name: _fit(value, str(rest[name].real_type), lenient) for name, value in kwargs.items()},
    )


def _fit(value: Any, kind: str, lenient: bool) -> Any:
    """Leniently, a number may stand for a tensor, and one item for a list."""
    outer, _, inner = kind.removesuffix("]").partition("[")
    if outer == "Optional":
        return None if value is None else _fit(value, inner, lenient)
    if outer == "List" and (isinstance(value, list) or lenient):
        return [
            _fit(item, inner, lenient) for item in (value if isinstance(value, list) else [value])
        ]
    if type(value) in _PLAIN_TYPES.get(kind, ()) or (kind == "Tensor" and torch.is_tensor(value)):
        return value
    if lenient and kind == "Tensor" and isinstance(value, int | float | complex):
        return torch.tensor(value)
    if isinstance(value, str):
        name = value.removeprefix("torch.")
        if kind in _NAMED_TYPES and isinstance(vars(torch).get(name), _NAMED_TYPES[kind]):
            return vars(torch)[name]
        if kind == "Device" and name.startswith(("cpu", "cuda", "auto")):
            return find_device(name)
    raise _MisfitError
