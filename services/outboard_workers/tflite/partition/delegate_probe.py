"""Asks the TFLite runtime about its own plan, by posing as a delegate.

This module holds all that is private or native: the layout of the C structs, which the runtime
keeps stable by only ever appending to them, and the interpreter's inner object.
"""

import ctypes
from collections.abc import Callable, Sequence
from ctypes import POINTER, byref, c_int, c_int32, c_int64, c_void_p
from typing import Any, TypeVar

from outboard.errors import UnsupportedError

T = TypeVar("T")

_DELEGATE_OP = 51
_ALLOW_DYNAMIC_TENSORS = 1
# Places of function pointers in TfLiteContext, whose members all take 8 bytes.
_GET_EXECUTION_PLAN, _GET_NODE, _PREVIEW_PARTITIONING, _ACQUIRE_SUBGRAPH, _RELEASE_SUBGRAPH = (
    1,
    7,
    19,
    23,
    24,
)

_Prepare = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p)
_IntArray = POINTER(c_int)  # Its length, then its items.


class _Delegate(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("prepare", _Prepare),
        ("buffer_functions", c_void_p * 3),
        ("flags", c_int64),
        ("later_members", c_void_p * 8),
    )


class _Params(ctypes.Structure):
    _fields_ = (
        ("delegate", c_void_p),
        ("nodes", _IntArray),
        ("inputs", _IntArray),
        ("outputs", _IntArray),
    )


class _Node(ctypes.Structure):
    _fields_ = (("arrays_and_user_data", c_void_p * 5), ("builtin_data", POINTER(_Params)))


class _Registration(ctypes.Structure):
    _fields_ = (("functions", c_void_p * 5), ("builtin_code", c_int32))


def delegated_nodes(interpreter: Any, subgraph: int) -> list[int]:
    """The nodes that the delegates applied so far have taken."""

    def read(context: int) -> list[int]:
        plan, taken = _IntArray(), []
        _call(context, _GET_EXECUTION_PLAN, byref(plan))
        for index in _items(plan):
            node, registration = POINTER(_Node)(), POINTER(_Registration)()
            _call(context, _GET_NODE, c_int(index), byref(node), byref(registration))
            if registration[0].builtin_code == _DELEGATE_OP:
                taken += _items(node[0].builtin_data[0].nodes)
        return sorted(taken)

    return _inside(interpreter, subgraph, read)


def preview(interpreter: Any, subgraph: int, supported: Sequence[int]) -> list[list[list[int]]]:
    """The nodes, inputs and outputs of each subset that the runtime itself would delegate."""

    def read(context: int) -> list[list[list[int]]]:
        nodes = (c_int * (len(supported) + 1))(len(supported), *supported)
        subsets, count = POINTER(_Params)(), c_int()
        _call(context, _PREVIEW_PARTITIONING, nodes, byref(subsets), byref(count))
        found = (subsets[index] for index in range(count.value))
        return [[_items(each.nodes), _items(each.inputs), _items(each.outputs)] for each in found]

    return _inside(interpreter, subgraph, read)


def _inside(interpreter: Any, subgraph: int, read: Callable[[int], T]) -> T:
    """Run ``read`` on a subgraph's context, which answers only while a delegate is applied."""
    outcomes: list[T | Exception] = []

    def prepare(first_context: int, _: int) -> int:
        if not outcomes:  # It is called for each subgraph, and can reach all from the first.
            try:
                outcomes.append(_in_subgraph(first_context, subgraph, read))
            except Exception as error:  # ctypes would only print it.
                outcomes.append(error)
        return 0

    probe = _Delegate(prepare=_Prepare(prepare), flags=_ALLOW_DYNAMIC_TENSORS)
    vars(interpreter).setdefault("outboard_probes", []).append(probe)  # It keeps the pointer.
    try:
        interpreter._interpreter.ModifyGraphWithDelegate(ctypes.addressof(probe))
    except (RuntimeError, ValueError) as refusal:
        if not outcomes:
            raise UnsupportedError(f"the runtime does not show its plan: {refusal}") from None
    if isinstance(outcomes[0], Exception):
        raise outcomes[0]
    return outcomes[0]


def _in_subgraph(context: int, subgraph: int, read: Callable[[int], T]) -> T:
    if subgraph == 0:
        return read(context)
    other = c_void_p()
    _call(context, _ACQUIRE_SUBGRAPH, c_int(subgraph), byref(other))
    try:
        return read(other.value or 0)
    finally:
        _call(context, _RELEASE_SUBGRAPH, c_int(subgraph))


def _call(context: int, place: int, *arguments: Any) -> None:
    function = ctypes.CFUNCTYPE(c_int)(ctypes.cast(context, POINTER(c_void_p))[place])
    if status := function(c_void_p(context), *arguments):
        raise UnsupportedError(
            f"the runtime answered a question about its plan with status {status}"
        )


def _items(array: Any) -> list[int]:
    return list(array[1 : array[0] + 1])
