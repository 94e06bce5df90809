"""The table of translations (see ``interchange.translation``), and what many of them share."""

from collections.abc import Callable, Collection, Sequence
from itertools import dropwhile
from typing import Any

import tensorflow as tf

from outboard_workers.interchange.element_types import FLOAT8, ElementTypes
from outboard_workers.interchange.registry import Check, FunctionT, Registry
from outboard_workers.tensorflow.onnx.sizes import (
    Size,
    Tensor,
    is_known,
    larger,
    reshape,
    same,
    smaller,
    vector,
)
from outboard_workers.tensorflow.onnx.values import Computed, Constant, Order, Value, without

_FLOAT8 = FLOAT8 & {"float8_e4m3fn", "float8_e5m2"}
#: TensorFlow has kernels for these in some ops only, and TFLite in fewer.
_PATCHY = _FLOAT8 | {"bfloat16", "int8", "int16", "uint8", "uint16", "uint32", "uint64"}
_COMPLETE = {"bool", "complex64", "complex128", "float16", "float32", "float64", "int32", "int64"}
_TYPES = ElementTypes(_PATCHY | _COMPLETE | {"string"}, _PATCHY, _FLOAT8 | {"uint16"})

TRANSLATIONS = Registry("TensorFlow", _TYPES, static_settings=True)
#: For some ops, the inputs whose elements they only move about.
MOVES: dict[str, slice] = {}


def translates(
    *ops: str, moves: slice | None = None, ignores: Collection[str] = (), check: Check | None = None
) -> Callable[[FunctionT], FunctionT]:
    if moves:
        MOVES.update(dict.fromkeys(ops, moves))
    return TRANSLATIONS.register(*ops, ignores=ignores, check=check)


def common_order(values: Sequence[Value]) -> Order:
    """The order of the value that would cost most to transpose. Of equals, one that has moved."""

    def cost(value: Value) -> tuple[bool, int, bool]:
        moved = value.order != tuple(range(value.rank))
        return isinstance(value, Computed), value.rank - value.shape.count(1), moved

    return max(values, key=cost).order


def combined(function: Callable[..., Tensor], *values: Value) -> Computed:
    """An elementwise function of values that broadcast."""
    rank = max(value.rank for value in values)
    whole = [value.unsqueezed(range(rank - value.rank)) for value in values]
    order = common_order(whole)
    has_rank = any(isinstance(value, Computed) and value.rank == rank for value in values)

    def operand(value: Value, padded: Value) -> Tensor:
        if isinstance(padded, Constant) and has_rank:
            # TFLite fuses a constant into the op before it only if it is a vector.
            sizes = dropwhile(lambda size: size == 1, (padded.array.shape[a] for a in order))
            return padded.held_as(order, list(sizes))
        return value.plain if not value.rank or order == tuple(range(rank)) else padded.held(order)

    result = function(*map(operand, values, whole))
    measures = {}
    for axis in range(rank):
        spanning = {value.measure(axis) for value in whole if value.shape[axis] != 1}
        if len(spanning) == 1:
            measures[axis] = spanning.pop()
    return Computed(result, order, measures)


def multiplied(a: Value, b: Value) -> Computed:
    """TFLite's converter turns a product with zeros into a constant, even of a dynamic size."""
    for x, factor in ((a, b), (b, a)):
        if None in x.shape and isinstance(factor, Constant) and not factor.array.any():
            return combined(lambda tensor, zeros: tf.zeros_like(tensor) + zeros, x, factor)
    return combined(tf.multiply, a, b)


def reduced(
    function: Callable[..., Tensor], x: Value, axes: Sequence[int], keepdims: bool = True
) -> Computed:
    result = function(x.tensor, sorted(map(x.place, axes)), keepdims=keepdims)
    order = x.order if keepdims else without(x.order, axes)
    return Computed(result, order, {} if 0 in axes or not x.rank else {0: x.measure(0)})


def per_channel(value: Value, rank: int) -> Value:
    """A vector, shaped to broadcast along the second of ``rank`` axes."""
    return value.unsqueezed(range(1, rank - 1))


def padded(
    tensor: Tensor, pads: Sequence[tuple[Size, Size]], fill: Any = 0, mode: str = "CONSTANT"
) -> Tensor:
    """A negative pad crops, if it is known."""

    def crop(pad: Size) -> int:
        return int(min(pad, 0)) if is_known(pad) else 0

    if any(crop(pad) for pair in pads for pad in pair):
        if mode == "CONSTANT":  # It may crop past the tensor, into the other side's pad.
            grown = [(0 if crop(a) else a, 0 if crop(b) else b) for a, b in pads]
            tensor, pads = padded(tensor, grown, fill), [(crop(a), crop(b)) for a, b in pads]
        tensor = tensor[tuple(slice(-crop(before), crop(after) or None) for before, after in pads)]
    pairs = [[0 if crop(pad) else pad for pad in pair] for pair in pads]
    if all(same(pad, 0) for pair in pairs for pad in pair):
        return tensor
    result = tf.pad(tensor, tf.stack([*map(vector, pairs)]), mode, constant_values=fill)
    if all(is_known(*pair) for pair in pairs):
        return result
    # One free pad hides every size from TensorFlow, and a reshape shows them again.
    sizes = zip(Computed(tensor).sizes(), pairs, strict=True)
    return reshape(result, [size + sum(pair) for size, pair in sizes])


def growth(pads: Sequence[tuple[Size, Size]]) -> list[tuple[Size, Size]]:
    return [(larger(before, 0), larger(after, 0)) for before, after in pads]


def cropped(tensor: Tensor, pads: Sequence[tuple[Size, Size]]) -> Tensor:
    """By the pads that are negative, which may not be known until the model runs."""
    crops = [(smaller(before, 0), smaller(after, 0)) for before, after in pads]
    if all(is_known(*pair) for pair in crops):
        return padded(tensor, crops)
    sizes = zip(Computed(tensor).sizes(), crops, strict=True)
    cuts = (
        slice(None) if is_known(*c) and not any(c) else slice(-c[0], n + c[1]) for n, c in sizes
    )
    return tensor[tuple(cuts)]
