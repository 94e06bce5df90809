"""Convolutions over one to three axes, and their transposes."""

from collections.abc import Callable, Sequence
from typing import TypeAlias, Unpack

import tensorflow as tf

from outboard_workers.interchange.translation import TranslationError
from outboard_workers.interchange.windows import (
    Geometry,
    TransposedGeometry,
    Window,
    halves,
    sliding,
    transposed,
)
from outboard_workers.tensorflow.onnx.ops.registry import cropped, growth, padded, translates
from outboard_workers.tensorflow.onnx.ops.windows import image_pads, padding_of
from outboard_workers.tensorflow.onnx.sizes import Size, Tensor, is_known, reshape, same, vector
from outboard_workers.tensorflow.onnx.values import Computed, Value, channels_last

#: Takes the input, the weights, the windows and the number of groups.
_Convolve: TypeAlias = Callable[[Value, Value, Sequence[Window], int], Tensor]


@translates("Conv")
def convolution(
    x: Value, weights: Value, bias: Value | None = None, *, group: int, **geometry: Unpack[Geometry]
) -> Value:
    windows = sliding(x.shape, geometry, weights.shape[2:], x.size)
    return _with_bias(_forward, x, weights, bias, windows, group)


@translates("ConvTranspose")
def transposed_convolution(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    group: int,
    **geometry: Unpack[TransposedGeometry],
) -> Value:
    windows = transposed(x.shape, geometry, weights.shape[2:], x.size)
    return _with_bias(_backward, x, weights, bias, windows, group)


def _with_bias(
    convolve: _Convolve,
    x: Value,
    weights: Value,
    bias: Value | None,
    windows: Sequence[Window],
    groups: int,
) -> Value:
    if len(windows) == 1:  # TensorFlow and TFLite have no kernels for one axis.
        x, weights = x.unsqueezed([2]), weights.unsqueezed([2])
        return _with_bias(convolve, x, weights, bias, [Window(), *windows], groups).squeezed([2])
    y = convolve(x, weights, windows, groups)
    return x.like(tf.nn.bias_add(y, bias.plain) if bias else y, channels_last(x.rank))


def _forward(x: Value, weights: Value, windows: Sequence[Window], groups: int) -> Tensor:
    image, kernel = _image(x, weights.size(1) * groups), weights.held((*range(2, x.rank), 1, 0))
    return _slide(image, kernel, windows, groups)


def _image(x: Value, channels: Size) -> Tensor:
    """TFLite has to know how many channels it has."""
    if x.shape[1] is None:
        return reshape(x.held(channels_last(x.rank)), [x.size(0), *x.sizes(2), channels])
    if is_known(channels) and x.shape[1] != channels:
        raise TranslationError(
            f"its weights are for {channels} channels, and its input has {x.shape[1]}"
        )
    return x.held(channels_last(x.rank))


def _slide(image: Tensor, kernel: Tensor, windows: Sequence[Window], groups: int) -> Tensor:
    if not (padding := padding_of(windows)):
        image, padding = padded(image, image_pads(windows)), "VALID"
    strides = [1, *(window.stride for window in windows), 1]
    dilations = [1, *(window.dilation for window in windows), 1]
    if len(windows) == 3:  # On a CPU, Conv3D has neither dilations nor groups.
        kernel = _spread(kernel, dilations[1:-1], first_axis=0)
        pairs = zip(tf.split(image, groups, -1), tf.split(kernel, groups, -1), strict=True)
        return tf.concat([tf.nn.conv3d(*pair, strides, padding) for pair in pairs], -1)
    if kernel.shape[2] == 1 < groups and strides[1] == strides[2] and max(dilations) == 1:
        kernel = tf.reshape(kernel, [*kernel.shape[:2], groups, -1])
        return tf.compat.v1.nn.depthwise_conv2d_native(image, kernel, strides, padding)
    y = tf.nn.conv2d(image, kernel, strides, padding, dilations=dilations)
    # TensorFlow would fuse the bias into a kernel that has no groups. This op stands between.
    return y if groups == 1 else tf.ensure_shape(y, y.shape)


def _backward(x: Value, weights: Value, windows: Sequence[Window], groups: int) -> Tensor:
    image, spatial = _image(x, weights.size(0)), range(2, x.rank)
    strides = [window.stride for window in windows]
    if groups == 1 and len(windows) == 2 and all(window.dilation == 1 for window in windows):
        return _transposed_2d(image, weights.held((*spatial, 1, 0)), windows)
    # Otherwise it is a convolution, with the kernel turned round, of the input spread by zeros.
    kernel = tf.reverse(weights.held((*spatial, 0, 1)), list(range(len(windows))))
    kernel = tf.concat(tf.split(kernel, groups, -2), -1)
    pads = [(0, 0), *((w.extent - 1 - w.before, w.extent - 1 - w.after) for w in windows), (0, 0)]
    image = cropped(padded(_spread(image, strides, first_axis=1), growth(pads)), pads)
    plain = [Window(None, window.kernel, 1, window.dilation) for window in windows]
    return _slide(image, kernel, plain, groups)


def _transposed_2d(image: Tensor, kernel: Tensor, windows: Sequence[Window]) -> Tensor:
    def result(padding: str, extras: Sequence[int]) -> Tensor:
        batch, *sizes = Computed(image).sizes(0, 3)
        sizes = [sizes[axis] * strides[axis] + extras[axis] for axis in range(2)]
        shape = vector([batch, *sizes, kernel.shape[2]])
        return tf.nn.conv2d_transpose(image, kernel, shape, strides, padding)

    strides = [window.stride for window in windows]
    extras = [window.kernel - window.stride for window in windows]
    cuts: list[tuple[Size, Size]] = [window.pads for window in windows]
    if min(extras) >= 0 and all(
        all(map(same, cut, halves(extra, True))) for cut, extra in zip(cuts, extras, strict=True)
    ):
        return result("SAME", [0, 0])
    pads = [(0, 0), *((-before, -after) for before, after in cuts), (0, 0)]
    return cropped(padded(result("VALID", extras), growth(pads)), pads)


def _spread(tensor: Tensor, steps: Sequence[int], first_axis: int) -> Tensor:
    """Puts zeros between the elements, so that they lie ``steps`` apart."""
    for axis, step in enumerate(steps, first_axis):
        if step > 1:
            sizes = Computed(tensor).sizes()
            rest = tf.reduce_prod(sizes[axis + 1 :])
            rows = tf.pad(tf.reshape(tensor, [-1, 1, rest]), [(0, 0), (0, step - 1), (0, 0)])
            sizes[axis] *= step
            tensor = reshape(rows, sizes)[(*[slice(None)] * axis, slice(1 - step))]
    return tensor
