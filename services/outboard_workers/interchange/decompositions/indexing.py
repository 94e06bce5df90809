"""Ops that mark, reorder or scatter elements by their places."""

from functools import reduce
from operator import mul
from typing import Literal

from onnx import helper

from outboard_workers.interchange.decompositions.symbols import INT64, Symbol, decomposes
from outboard_workers.interchange.graph import Node
from outboard_workers.interchange.translation import Ints, Specs, TranslationError
from outboard_workers.interchange.windows import sliding


@decomposes("Hardmax")
def hardmax(x: Symbol, *, axis: int) -> Symbol:
    axis = x.axis(axis)
    first = x.apply("ArgMax", dtype=INT64, axis=axis, keepdims=1)
    marked = first.equals(x.counting(x.size(axis), axis, x.rank))
    return marked.cast(x.dtype)


def _has_a_known_axis(node: Node, specs: Specs) -> str | None:
    is_lost = node.attributes["axis"] >= 0 and specs[node.inputs[0]].unknown_rank
    return "with an input of unknown rank" if is_lost else None


@decomposes("OneHot", ranks=(0, 0, 1), check=_has_a_known_axis)
def one_hot(indices: Symbol, depth: Symbol, values: Symbol, *, axis: int) -> Symbol:
    count, places = depth.reshaped().cast(INT64), indices.cast(INT64)
    places = (places + count).where(places < 0, places).unsqueezed(axis)
    marked = places.equals(
        places.counting(count, 0, -axis if axis < 0 else indices.rank + 1 - axis)
    )
    return values.pick(1).where(marked, values.pick(0))


@decomposes("EyeLike", ranks=(2,))
def eye_like(x: Symbol, *, k: int, dtype: int | None = None) -> Symbol:
    marked = (x.counting(x.size(0), 0, 2) + k).equals(x.counting(x.size(1), 1, 2))
    return marked.cast(helper.tensor_dtype_to_np_dtype(dtype) if dtype else x.dtype)


@decomposes("ReverseSequence")
def reverse_sequence(
    x: Symbol, lengths: Symbol, *, batch_axis: Literal[0, 1], time_axis: Literal[0, 1]
) -> Symbol:
    steps, ends = (
        x.counting(x.size(time_axis), time_axis, x.rank),
        lengths.along(batch_axis, x.rank),
    )
    sources = (ends - 1 - steps).where(steps < ends, steps)
    return x.apply("GatherElements", sources.expanded(*x.sizes()), axis=time_axis)


@decomposes("TensorScatter")
def tensor_scatter(
    cache: Symbol,
    update: Symbol,
    starts: Symbol | None = None,
    *,
    axis: int,
    mode: Literal["linear", "circular"],
) -> Symbol:
    axis = cache.axis(axis)
    places = cache.counting(update.size(axis), axis, cache.rank)
    if starts:
        places += starts.along(0, cache.rank)
    if mode == "circular":
        places %= cache.size(axis)
    return cache.apply("ScatterElements", places.expanded(*update.sizes()), update, axis=axis)


@decomposes("MaxUnpool")
def max_unpool(
    x: Symbol,
    places: Symbol,
    shape: Symbol | None = None,
    *,
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints = (),
) -> Symbol:
    windows = sliding(x.shape, {"kernel_shape": kernel_shape, "pads": pads, "strides": strides})
    if shape:
        sizes = [shape.pick(axis) for axis in range(x.rank)]
    else:
        sizes = [x.size(0), x.size(1)]
        for size, w in zip(x.sizes(2), windows, strict=True):
            sizes.append((size - 1) * w.stride + (w.kernel - w.before - w.after))
    zeros = x.filled(0, reduce(mul, sizes))
    return zeros.apply("ScatterElements", places.reshaped(-1), x.reshaped(-1)).reshaped(*sizes)


def _has_known_axes(node: Node, specs: Specs) -> str | None:
    shape = specs[node.inputs[1]].shape
    return None if len(shape) == 1 and shape[0] > 0 else "with an image_shape of unknown length"


@decomposes("Col2Im", ranks=(3, 1, 1), check=_has_known_axes)
def columns_to_image(
    x: Symbol,
    image: Symbol,
    block: Symbol,
    *,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Symbol:
    """Adds each number to its place in the padded image, and then crops that."""
    if x.rank != 3:
        raise TranslationError(f"its input has rank {x.rank}, and not 3")
    count = image.shape[0]
    windows = sliding(
        [None] * (2 + count),
        {"dilations": dilations, "pads": pads, "strides": strides},
        [1] * count,
    )
    places, taps, sizes = x.constant(0), x.constant(1), []
    for axis, w in enumerate(windows):
        size, kernel = image.pick(axis) + (w.before + w.after), block.pick(axis)
        steps = (size - (kernel - 1) * w.dilation - 1) / w.stride + 1
        inside = x.counting(kernel, axis, 2 * count) * w.dilation
        places = places * size + inside + x.counting(steps, count + axis, 2 * count) * w.stride
        taps *= kernel
        sizes.append(size)
    channels = x.size(1) / taps
    planes, length = x.size(0) * channels, taps * x.size(2)
    summed = x.filled(0, planes, reduce(mul, sizes)).apply(
        "ScatterElements",
        places.reshaped(1, length).expanded(planes, length),
        x.reshaped(planes, length),
        axis=1,
        reduction="add",
    )
    crops = [0, 0, *(-w.before for w in windows), 0, 0, *(-w.after for w in windows)]
    return summed.reshaped(x.size(0), channels, *sizes).apply("Pad", x.constant(crops))
