"""Indices that an ARG_MAX finds, computed in float, as the decoders of keypoints need.

Delegates have no integers, but float32 holds small ones exactly. These hold for finite values.
"""

import math
from typing import NamedTuple

import numpy as np

from outboard_workers.litert.formats.editable import Node, Tensor
from outboard_workers.tflite.rewrites.builder import (
    ACTIVATIONS,
    Builder,
    fixed,
    is_quantized,
    quantization_of,
    require,
    sizes,
)
from outboard_workers.tflite.rewrites.registry import rewrite

_MOVES = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS", "PACK", "CONCATENATION")
_ARITHMETIC = ("ADD", "SUB", "MUL")
_DIVISIONS = ("FLOOR_DIV", "FLOOR_MOD")
#: Up to here, float32 also holds the halves that division adds.
_LARGEST = 1 << 22
_MAX_NODES = 200


class _Whole(NamedTuple):
    floats: Tensor
    #: No value's magnitude is more.
    bound: int


@rewrite("CAST")
def index_in_float(node: Node, b: Builder) -> Tensor:
    return _in_float(b, node.operands[0]).floats


@rewrite("GATHER_ND")
def gather_as_products(node: Node, b: Builder) -> Tensor:
    """Each coordinate becomes a one-hot row, whose product with the data removes one axis."""
    x, given = node.operands
    require(not given.is_constant and (x.dtype == "float32" or is_quantized(x)))
    dims, (*shape, depth) = list(map(fixed, sizes(x))), map(fixed, sizes(given))
    count = math.prod(shape)
    indices = b.reshape(_in_float(b, given).floats, [count, 1, depth])
    result, batch = b.dequantize(x) if is_quantized(x) else x, 1
    for axis in range(depth):
        if dims[axis] > 1:
            gaps = b.binary("SUB", b.window(indices, {2: (axis, 1)}), np.arange(dims[axis]))
            one = b.constant(1, "float32")
            one_hot = b.binary("SUB", one, b.add("ABS", [gaps]), ACTIVATIONS["RELU"])
            table = b.reshape(result, [batch, dims[axis], math.prod(dims[axis + 1 :])])
            rows = b.reshape(one_hot, [batch, count // batch, dims[axis]])
            result, batch = b.multiply_matrices(rows, table), count
    result = b.reshape(result, [*shape, *dims[depth:]])
    return b.quantize(result, x) if is_quantized(x) else result


def _in_float(b: Builder, x: Tensor) -> _Whole:
    require(x.dtype in ("int32", "int64") and len(b.consulted) < _MAX_NODES)
    if x.is_constant:
        whole = _Whole(b.constant(values := b.values(x), "float32"), int(np.abs(values).max()))
    else:
        whole = _computed(b, b.producer(x, "ARG_MAX", "CAST", *_MOVES, *_ARITHMETIC, *_DIVISIONS))
    require(whole.bound <= _LARGEST)
    return whole


def _computed(b: Builder, node: Node) -> _Whole:
    dims = sizes(node.outputs[0])
    if node.op == "ARG_MAX":
        return _arg_max(b, node)
    require(not getattr(node.options, "fusedActivationFunction", 0))
    if node.op in ("PACK", "CONCATENATION"):
        floats, bounds = zip(*(_in_float(b, each) for each in node.operands), strict=True)
        return _Whole(b.add(node.op, floats, dims, node.options), max(bounds))
    x, bound = _in_float(b, node.operands[0])
    if node.op in _ARITHMETIC:
        y, other = _in_float(b, node.operands[1])
        return _Whole(b.binary(node.op, x, y), bound * other if node.op == "MUL" else bound + other)
    if node.op in _DIVISIONS:
        divisor = b.values(node.operands[1])
        require(((divisor > 0) & (divisor <= _LARGEST)).all())
        quotient = b.add("FLOOR", [b.binary("DIV", b.binary("ADD", x, 0.5), divisor)])
        if node.op == "FLOOR_DIV":
            return _Whole(quotient, bound // int(divisor.min()) + 1)
        return _Whole(b.binary("SUB", x, b.binary("MUL", quotient, divisor)), int(divisor.max()))
    return _Whole(b.reshape(x, dims), bound)


def _arg_max(b: Builder, node: Node) -> _Whole:
    """Each element's position, plus a penalty that only a maximum escapes. The least wins."""
    x, given = node.operands
    axis = b.axis(given, len(x.shape))
    count = fixed(sizes(x)[axis])
    if x.dtype == "float32":
        factors = [2.0**100, 2.0**100]  # Enough for the least gap between two floats.
    else:
        x, factors = b.dequantize(x), [2 * count / quantization_of(x).scale]
    penalty = b.binary("SUB", b.reduce("REDUCE_MAX", x, axis), x)
    for factor in factors:
        penalty = b.binary("MUL", penalty, factor)
    positions = np.arange(count).reshape(count, *[1] * (len(x.shape) - axis - 1))
    first = b.reduce("REDUCE_MIN", b.binary("ADD", penalty, positions), axis)
    return _Whole(b.reshape(first, sizes(node.outputs[0])), count)
