"""Float ops in terms of simpler ones. Results differ only by rounding."""

import math
from functools import reduce

import numpy as np

from outboard_workers.litert.formats.editable import Node, Tensor, options
from outboard_workers.tflite.rewrites.builder import ACTIVATIONS, Builder, fixed, require, sizes
from outboard_workers.tflite.rewrites.registry import rewrite

_RANGES = {"RELU": (0, None), "RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1), "RELU_0_TO_1": (0, 1)}
_MAX_EXPONENT = 8
#: A running sum as a product takes this many multiplications for each element.
_MAX_SUMMED = 256
#: The least norm that L2_NORMALIZATION divides by.
_EPSILON = 1e-6


@rewrite(*_RANGES)
def clamp_as_maximum_and_minimum(node: Node, b: Builder) -> Tensor:
    (x,), (low, high) = _floats(node), _RANGES[node.op]
    x = b.binary("MAXIMUM", x, low)
    return x if high is None else b.binary("MINIMUM", x, high)


@rewrite("HARD_SWISH")
def hard_swish_as_product(node: Node, b: Builder) -> Tensor:
    (x,) = _floats(node)
    gate = b.binary("ADD", x, 3, ACTIVATIONS["RELU6"])
    return b.binary("MUL", x, b.binary("MUL", gate, 1 / 6))


@rewrite("PRELU", "LEAKY_RELU")
def leaky_relu_as_sum(node: Node, b: Builder) -> Tensor:
    x, *slopes = _floats(node)
    below = b.binary("MUL", b.binary("MINIMUM", x, 0), slopes[0] if slopes else node.options.alpha)
    return b.binary("ADD", b.binary("MAXIMUM", x, 0), below)


@rewrite("SQUARE", "SQUARED_DIFFERENCE", "NEG")
def as_multiplication(node: Node, b: Builder) -> Tensor:
    x, *other = _floats(node)
    x = b.binary("SUB", x, other[0]) if other else x
    return b.binary("MUL", x, -1 if node.op == "NEG" else x)


@rewrite("POW")
def power_as_products(node: Node, b: Builder) -> Tensor:
    """For an exponent that is a small whole number, or a half."""
    x, given = _floats(node)
    exponent, *others = np.unique(b.values(given)).tolist()
    require(not others)
    if abs(exponent) == 0.5:
        return b.add("SQRT" if exponent > 0 else "RSQRT", [x])
    require(exponent in range(-_MAX_EXPONENT, _MAX_EXPONENT + 1) and exponent)
    power = x
    for bit in f"{abs(int(exponent)):b}"[1:]:
        power = b.binary("MUL", power, power)
        power = b.binary("MUL", power, x) if bit == "1" else power
    return power if exponent > 0 else b.binary("DIV", b.constant(1, "float32"), power)


@rewrite("ADD_N")
def sum_in_pairs(node: Node, b: Builder) -> Tensor:
    return reduce(lambda total, x: b.binary("ADD", total, x), _floats(node))


@rewrite("FLOOR_DIV")
def divide_then_floor(node: Node, b: Builder) -> Tensor:
    x, y = _floats(node)
    return b.add("FLOOR", [b.binary("DIV", x, y)])


@rewrite("SOFTMAX")
def scale_before_softmax(node: Node, b: Builder) -> Tensor:
    (x,) = _floats(node)
    require(node.options.beta != 1)
    return b.again([b.binary("MUL", x, node.options.beta)], beta=1.0)


@rewrite("LOG_SOFTMAX")
def log_softmax_in_steps(node: Node, b: Builder) -> Tensor:
    (x,) = _floats(node)
    last = len(x.shape) - 1
    shifted = b.binary("SUB", x, b.reduce("REDUCE_MAX", x, last))
    total = b.reduce("SUM", b.add("EXP", [shifted]), last)
    return b.binary("SUB", shifted, b.add("LOG", [total]))


@rewrite("L2_NORMALIZATION")
def normalization_in_steps(node: Node, b: Builder) -> Tensor:
    (x,) = _floats(node)
    norm = b.add("SQRT", [b.reduce("SUM", b.binary("MUL", x, x), len(x.shape) - 1)])
    return b.binary("DIV", x, b.binary("MAXIMUM", norm, _EPSILON))


@rewrite("CUMSUM")
def running_sum_as_product(node: Node, b: Builder) -> Tensor:
    """With a triangle of ones. It holds for finite values."""
    x, given = node.operands
    dims, axis = sizes(x), b.axis(given, len(x.shape))
    require(x.dtype == "float32" and fixed(count := dims[axis]) <= _MAX_SUMMED)
    ones = np.tri(count, k=-node.options.exclusive)
    triangle = b.constant(ones.T if node.options.reverse else ones, "float32")
    order = [*range(axis), *range(axis + 1, len(dims)), axis]
    moved = b.transpose(x, order)
    rows = b.reshape(moved, view := [math.prod(sizes(moved)[:-1]), count])
    zeros = b.constant(np.zeros(count), "float32")
    sums = b.add("FULLY_CONNECTED", [rows, triangle, zeros], view, options("FullyConnected"))
    return b.transpose(b.reshape(sums, sizes(moved)), np.argsort(order).tolist())


@rewrite("FULLY_CONNECTED")
def computed_weights_as_product(node: Node, b: Builder) -> Tensor:
    x, weights, *bias = _floats(node)
    activation = node.options.fusedActivationFunction
    require(not weights.is_constant and b.made_by(weights) != "DEQUANTIZE")
    require(not activation or activation in ACTIVATIONS.values())
    dims = sizes(node.outputs[0])
    rows = b.reshape(x, [math.prod(dims[:-1]), sizes(weights)[1]])
    result = b.multiply_matrices(rows, weights, transposed=True)
    if bias or activation:
        result = b.binary("ADD", result, bias[0] if bias else 0, activation)
    return b.reshape(result, dims)


def _floats(node: Node) -> list[Tensor]:
    require(all(each.dtype == "float32" for each in node.operands))
    return node.operands
