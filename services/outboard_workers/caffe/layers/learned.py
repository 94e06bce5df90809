"""Layers with learned blobs, other than convolutions."""

import math
from collections.abc import Sequence

from outboard.caffe.v1.schema_pb2 import LayerParameter
from outboard_workers.caffe.layers.registry import (
    Shape,
    Shapes,
    canonical_axis,
    layer_type,
    require,
)


@layer_type("InnerProduct")
def inner_product(layer: LayerParameter, bottoms: Sequence[Shape]) -> Shapes:
    settings, (bottom,) = layer.inner_product_param, bottoms
    axis = canonical_axis(settings.axis, bottom)
    outputs, inputs = settings.num_output, math.prod(bottom[axis:])
    weights = (inputs, outputs) if settings.transpose else (outputs, inputs)
    return Shapes([(*bottom[:axis], outputs)], [weights, *[(outputs,)] * settings.bias_term])


@layer_type("Embed")
def embed(layer: LayerParameter, bottoms: Sequence[Shape]) -> Shapes:
    settings = layer.embed_param
    outputs = settings.num_output
    require(outputs and settings.input_dim, "num_output and input_dim must be positive")
    params: list[Shape] = [(settings.input_dim, outputs), *[(outputs,)] * settings.bias_term]
    return Shapes([(*bottoms[0], outputs)], params)


@layer_type("BatchNorm")
def batch_norm(layer: LayerParameter, bottoms: Sequence[Shape]) -> Shapes:
    """The blobs are the mean, the variance, and the factor by which both are to be divided."""
    channels = _channels(bottoms[0])
    return Shapes([bottoms[0]], [(channels,), (channels,), (1,)])


@layer_type("PReLU")
def parametric_relu(layer: LayerParameter, bottoms: Sequence[Shape]) -> Shapes:
    channels = bottoms[0][canonical_axis(1, bottoms[0])]
    return Shapes([bottoms[0]], [() if layer.prelu_param.channel_shared else (channels,)])


@layer_type("Scale", bottoms=range(1, 3))
def scale(layer: LayerParameter, bottoms: Sequence[Shape]) -> Shapes:
    settings = layer.scale_param
    operand = _broadcast_operand(settings.axis, settings.num_axes, bottoms)
    return Shapes([bottoms[0]], [operand] * ((len(bottoms) == 1) + settings.bias_term))


@layer_type("Bias", bottoms=range(1, 3))
def bias(layer: LayerParameter, bottoms: Sequence[Shape]) -> Shapes:
    operand = _broadcast_operand(layer.bias_param.axis, layer.bias_param.num_axes, bottoms)
    return Shapes([bottoms[0]], [operand] * (len(bottoms) == 1))


@layer_type("LSTM", "RNN", bottoms=range(2, 6), tops=range(1, 4))
def recurrent(layer: LayerParameter, bottoms: Sequence[Shape]) -> Shapes:
    """The bottoms are the input, the continuation flags, a static input, and the initial state."""
    hidden, is_lstm = layer.recurrent_param.num_output, layer.type == "LSTM"
    states = (2 if is_lstm else 1) * layer.recurrent_param.expose_hidden
    require(hidden, "num_output must be positive")
    require(len(bottoms) - states in (2, 3), f"it takes {2 + states} or {3 + states} bottoms")
    require(len(layer.top) == 1 + states, f"it takes {1 + states} tops")
    require(
        len(bottoms[1]) == 2 and bottoms[0][:2] == bottoms[1],
        "its first two bottoms must start with the same steps and streams",
    )
    gates = hidden * (4 if is_lstm else 1)
    params: list[Shape] = [(gates, math.prod(bottoms[0][2:])), (gates,)]
    if len(bottoms) - states == 3:
        params.append((gates, math.prod(bottoms[2][1:])))
    params += [(gates, hidden)] if is_lstm else [(hidden, hidden), (hidden, hidden), (hidden,)]
    steps, streams = bottoms[1]
    return Shapes([(steps, streams, hidden), *[(1, streams, hidden)] * states], params)


def _channels(shape: Shape) -> int:
    return 1 if len(shape) == 1 else shape[canonical_axis(1, shape)]


def _broadcast_operand(axis: int, num_axes: int, bottoms: Sequence[Shape]) -> Shape:
    """The shape of what Scale or Bias applies: its second bottom, or else a learned blob."""
    bottom = bottoms[0]
    if len(bottoms) == 2 and not bottoms[1]:
        return ()
    start = canonical_axis(axis, bottom)
    if len(bottoms) == 2:
        require(
            bottom[start : start + len(bottoms[1])] == bottoms[1],
            f"its bottom {list(bottoms[1])} does not match {list(bottom)} from axis {start}",
        )
        return bottoms[1]
    require(-1 <= num_axes <= len(bottom) - start, f"num_axes {num_axes} is out of range")
    return bottom[start:] if num_axes == -1 else bottom[start : start + num_axes]
