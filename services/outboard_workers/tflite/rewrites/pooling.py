"""Pools, in the forms that delegates take."""

import numpy as np

from outboard_workers.litert.formats.editable import Node, Quantization, Tensor, options
from outboard_workers.tflite.rewrites.builder import (
    Builder,
    fixed,
    is_quantized,
    quantization_of,
    require,
    sizes,
)
from outboard_workers.tflite.rewrites.registry import rewrite
from outboard_workers.tflite.rewrites.selection import take

_SAME, _VALID = 0, 1
_REFLECT = 0
#: Past this window, weights would add much to the file, and a sum is seldom halfway anyway.
_MAX_WINDOW = 256


@rewrite("MAX_POOL_2D", after=("MIRROR_PAD", "PADV2"))
def max_pool_with_own_padding(node: Node, b: Builder) -> Tensor:
    """Padding that no maximum can come from is left to the pool, if SAME puts it there."""
    pad, pool = b.producer(node.operands[0], "MIRROR_PAD", "PADV2"), node.options
    x, given, *value = pad.operands
    widths = b.values(given).tolist()
    require(pool.padding == _VALID and not any(widths[0] + widths[3]))
    if value:
        lowest = np.iinfo(x.dtype).min if is_quantized(x) else np.finfo(np.float32).min
        require(b.values(value[0]).item() <= lowest)
    for axis, (window, stride) in enumerate(_windows(node), 1):
        size, count = fixed(sizes(x)[axis]), node.outputs[0].shape[axis]
        before = widths[axis][0]
        overhang = max((count - 1) * stride + window - size, 0)
        require(count == -(-size // stride) and before == overhang // 2)
        if not value:  # What is mirrored into a window must be in that window anyway.
            require(2 * (overhang - before) <= window - (pad.options.mode == _REFLECT))
    return b.again([x], padding=_SAME)


@rewrite("MAX_POOL_2D", "AVERAGE_POOL_2D")
def pool_then_subsample(node: Node, b: Builder) -> Tensor:
    """For a stride that is longer than the window."""
    (x,), windows = node.operands, _windows(node)
    require(any(stride > window for window, stride in windows))
    if any(window > 1 for window, _ in windows) or node.options.fusedActivationFunction:
        require(node.options.padding == _VALID)
        batch, *image, channels = sizes(x)
        image = [fixed(size) - window + 1 for size, (window, _) in zip(image, windows, strict=True)]
        x = b.again([x], [batch, *image, channels], strideH=1, strideW=1)
    for axis, (_, stride) in enumerate(windows, 1):
        x = take(b, x, axis, range(0, x.shape[axis], stride))
    return x


@rewrite("AVERAGE_POOL_2D")
def average_pool_as_mean(node: Node, b: Builder) -> Tensor:
    """For a pool of the whole image. Where a quantized mean can often be halfway between two
    steps, MEAN would round it the other way, so that is left to the convolution."""
    (x,), (result,) = node.operands, node.outputs
    (height, _), (width, _) = _windows(node)
    require([height, width] == list(map(fixed, sizes(x)[1:3])) and result.shape[1:3] == (1, 1))
    require(not node.options.fusedActivationFunction)
    require(not is_quantized(x) or height * width % 2 or height * width > _MAX_WINDOW)
    return b.reduce("MEAN", x, 1, 2)


@rewrite("AVERAGE_POOL_2D")
def average_pool_as_convolution(node: Node, b: Builder) -> Tensor:
    """For a pool whose windows are all inside the image."""
    (x,), (result,), windows = node.operands, node.outputs, _windows(node)
    for axis, (window, stride) in enumerate(windows, 1):
        inside = (result.shape[axis] - 1) * stride + window <= x.shape[axis]
        require(node.options.padding == _VALID or (inside and fixed(sizes(x)[axis])))
    (height, down), (width, across), channels = *windows, fixed(sizes(x)[3])
    shape, count = (1, height, width, channels), height * width
    require(count <= _MAX_WINDOW)
    if x.dtype == "float32":
        weights = b.constant(np.full(shape, 1 / count), "float32")
        bias = b.constant(np.zeros(channels), "float32")
    else:
        given = quantization_of(x)
        require(result.quantization == given)
        # The pool rounds a half away from a stored 0, and a convolution to an even number. A bias
        # of a quarter of one element settles it as the pool does for values near the zero point.
        unit = Quantization.of(1 / (4 * count))
        weights = b.constant(np.full(shape, 4), x.dtype, unit)
        nudge = np.full(channels, -1 if given.zero_point < 0 else 1)
        bias = b.constant(nudge, "int32", Quantization.of(given.scale * unit.scale))
    settings = options(
        "DepthwiseConv2D",
        padding=_VALID,
        strideH=down,
        strideW=across,
        depthMultiplier=1,
        fusedActivationFunction=node.options.fusedActivationFunction,
    )
    return b.add("DEPTHWISE_CONV_2D", [x, weights, bias], sizes(result), settings)


@rewrite("MEAN")
def mean_as_average_pool(node: Node, b: Builder) -> Tensor:
    x, axes = node.operands
    require(len(x.shape) == 4 and {b.axis(each, 4) for each in b.integers(axes)} == {1, 2})
    batch, height, width, channels = sizes(x)
    window = {"filterHeight": fixed(height), "filterWidth": fixed(width)}
    settings = options("Pool2D", padding=_VALID, strideH=1, strideW=1, **window)
    pooled = b.add("AVERAGE_POOL_2D", [x], [batch, 1, 1, channels], settings)
    return b.reshape(pooled, sizes(node.outputs[0]))


def _windows(node: Node) -> list[tuple[int, int]]:
    """The window and the stride, down and then across."""
    pool = node.options
    return [(pool.filterHeight, pool.strideH), (pool.filterWidth, pool.strideW)]
