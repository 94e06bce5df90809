"""Arithmetic in int8 and uint8. A result may be one step from the stock kernel's."""

import math

import numpy as np

from outboard_workers.litert.formats.editable import Node, Quantization, Tensor
from outboard_workers.tflite.rewrites.builder import (
    ACTIVATIONS,
    Builder,
    fixed,
    quantization_of,
    require,
    sizes,
)
from outboard_workers.tflite.rewrites.registry import rewrite

_SAME_IN_FLOAT = """
ABS ADD AVERAGE_POOL_2D BATCH_MATMUL DIV ELU EXP GELU HARD_SWISH L2_NORMALIZATION LEAKY_RELU LOG
LOGISTIC LOG_SOFTMAX MAXIMUM MEAN MINIMUM MUL NEG PRELU QUANTIZE RELU RELU6 RELU_0_TO_1
RELU_N1_TO_1 RESIZE_BILINEAR RSQRT SOFTMAX SQRT SQUARED_DIFFERENCE SUB SUM TANH
"""
#: A constant grows fourfold in float, so weights stay as they are.
_MAX_CONSTANT = 1 << 16


@rewrite(*_SAME_IN_FLOAT.split())
def through_float(node: Node, b: Builder) -> Tensor:
    """DEQUANTIZE, the op in float, and QUANTIZE."""
    (result,) = node.outputs
    require(all(len(each.data) <= _MAX_CONSTANT for each in node.operands))
    inputs = [x if x.dtype == "int32" else b.dequantize(x) for x in node.operands]
    if node.op == "QUANTIZE":
        return b.quantize(inputs[0], result)
    return b.quantize(b.add(node.op, inputs, sizes(result), node.options), result)


@rewrite(*ACTIVATIONS, "QUANTIZE")
def as_fused_addition(node: Node, b: Builder) -> Tensor:
    """Adding zero changes the scale, and carries an activation."""
    return _rescale(b, node.operands[0], node.outputs[0], ACTIVATIONS.get(node.op, 0))


@rewrite("CONCATENATION")
def rescale_before_concatenation(node: Node, b: Builder) -> Tensor:
    """In uint8, the inputs may each have a scale of their own."""
    (result,), wanted = node.outputs, quantization_of(node.outputs[0])
    require(any(each.quantization != wanted for each in node.operands))
    return b.again(
        [x if x.quantization == wanted else _rescale(b, x, result) for x in node.operands]
    )


@rewrite("ADD", "SUB")
def drop_added_zero(node: Node, b: Builder) -> Tensor:
    """A constant of zeros gets so small a scale that delegates refuse it."""
    x, other = node.operands
    require(not (node.options and node.options.fusedActivationFunction))
    require((b.values(other) == quantization_of(other).zero_point).all())
    return x


@rewrite("ADD", "SUB", "MUL")
def negligible_result_as_zero(node: Node, b: Builder) -> Tensor:
    """Inputs with tiny scales may be unable to move the result by half a step."""
    (result,), wanted = node.outputs, quantization_of(node.outputs[0])
    reaches = [255 * quantization_of(each).scale for each in node.operands]
    require((math.prod(reaches) if node.op == "MUL" else sum(reaches)) < wanted.scale / 2)
    shape = list(map(fixed, sizes(result)))
    return b.constant(np.full(shape, wanted.zero_point), result.dtype, wanted)


@rewrite("HARD_SWISH")
def hard_swish_in_integers(node: Node, b: Builder) -> Tensor:
    """x * clip(x / 6 + 1 / 2, 0, 1), where the ends of the quantized range do the clipping."""
    (x,), (result,) = node.operands, node.outputs
    quantization_of(x)
    top = int(np.iinfo(x.dtype).max)
    centered, positive = (Quantization.of(1 / 254, top - steps) for steps in (127, 254))
    sixth = b.constant(127, x.dtype, Quantization.of(1 / 6 / 127))
    half = b.constant(127, x.dtype, Quantization.of(1 / 254))
    slope = b.binary("MUL", x, sixth, quantization=centered)
    gate = b.binary("ADD", slope, half, ACTIVATIONS["RELU"], quantization=positive)
    return b.binary("MUL", x, gate, quantization=result.quantization)


def _rescale(b: Builder, x: Tensor, like: Tensor, activation: int = 0) -> Tensor:
    wanted = quantization_of(like)
    require(quantization_of(x) and x.dtype == like.dtype)
    zero = b.constant(0, x.dtype, Quantization.of(wanted.scale))
    return b.binary("ADD", x, zero, activation, quantization=wanted)
