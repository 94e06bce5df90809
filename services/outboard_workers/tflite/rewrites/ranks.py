"""Ops on five or more dimensions, done on four. All exact.

Each is a RESHAPE down, the op, and a RESHAPE back up. Where its neighbours are rewritten too,
the RESHAPEs between them merge, and the deep tensor is gone.
"""

import math
from collections.abc import Hashable, Sequence
from itertools import groupby

from outboard_workers.litert.formats.editable import Node, Tensor
from outboard_workers.tflite.rewrites.builder import (
    PORTABLE_RANK,
    Builder,
    is_one,
    require,
    sizes,
)
from outboard_workers.tflite.rewrites.registry import rewrite

_ELEMENTWISE = """
ABS ADD CAST COS DEQUANTIZE DIV ELU EXP FLOOR GELU HARD_SWISH LEAKY_RELU LOG LOGISTIC MAXIMUM
MINIMUM MUL NEG POW QUANTIZE RELU RELU6 RSQRT SIN SQRT SQUARE SQUARED_DIFFERENCE SUB TANH
"""


@rewrite(*_ELEMENTWISE.split())
def elementwise_in_fewer_axes(node: Node, b: Builder) -> Tensor:
    dims = sizes(node.outputs[0])
    require(all(len(x.quantization.scales) == 1 for x in node.operands if x.quantization))
    shapes = [[1] * (len(dims) - len(x.shape)) + sizes(x) for x in node.operands]
    groups = _groups(dims, [tuple(map(is_one, column)) for column in zip(*shapes, strict=True)])
    inputs = [b.reshape(x, _merged(s, groups)) for x, s in zip(node.operands, shapes, strict=True)]
    return b.reshape(b.again(inputs, _merged(dims, groups)), dims)


@rewrite("CONCATENATION")
def concatenation_in_fewer_axes(node: Node, b: Builder) -> Tensor:
    dims = sizes(node.outputs[0])
    axis = b.axis(node.options.axis, len(dims))
    groups = _groups(dims, [n == axis for n in range(len(dims))], kept=[axis])
    parts = [b.reshape(x, _merged(sizes(x), groups)) for x in node.operands]
    return b.reshape(b.again(parts, _merged(dims, groups), axis=groups.index([axis])), dims)


@rewrite("SOFTMAX", "BATCH_MATMUL")
def batch_in_fewer_axes(node: Node, b: Builder) -> Tensor:
    dims = sizes(node.outputs[0])
    shapes = [[1] * (len(dims) - len(x.shape)) + sizes(x) for x in node.operands]
    kinds: list[Hashable] = [tuple(map(is_one, column)) for column in zip(*shapes, strict=True)]
    groups = _groups(dims, [*kinds[:-2], "rows", "columns"], kept=range(len(dims))[-2:])
    inputs = [b.reshape(x, _merged(s, groups)) for x, s in zip(node.operands, shapes, strict=True)]
    return b.reshape(b.again(inputs, _merged(dims, groups)), dims)


@rewrite("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN")
def reduction_in_fewer_axes(node: Node, b: Builder) -> Tensor:
    x, given = node.operands
    dims = sizes(x)
    axes = {b.axis(each, len(dims)) for each in b.integers(given)}
    groups = _groups(dims, [n in axes for n in range(len(dims))], kept=sorted(axes))
    reduced = [place for place, group in enumerate(groups) if axes.intersection(group)]
    view = _merged(dims, groups)
    inputs = [b.reshape(x, view), b.constant(reduced, "int32")]
    kept = [1 if place in reduced else size for place, size in enumerate(view)]
    return b.reshape(b.again(inputs, kept, keepDims=True), sizes(node.outputs[0]))


@rewrite("SLICE", "PAD")
def window_in_fewer_axes(node: Node, b: Builder) -> Tensor:
    """One axis at a time."""
    x, given, *lengths = node.operands
    wanted, bounds = sizes(node.outputs[0]), b.values(given).tolist()
    require(len(wanted) > PORTABLE_RANK and all(each.is_readable for each in lengths))
    for axis, bound in enumerate(bounds):
        if (dims := sizes(x))[axis] != wanted[axis]:
            view = b.reshape(x, [math.prod(dims[:axis]), dims[axis], math.prod(dims[axis + 1 :])])
            if node.op == "PAD":
                view = b.pad(view, [(0, 0), bound, (0, 0)])
            else:
                view = b.window(view, {1: (bound, wanted[axis])})
            x = b.reshape(view, [*wanted[: axis + 1], *dims[axis + 1 :]])
    return x


@rewrite("TRANSPOSE")
def transpose_in_fewer_axes(node: Node, b: Builder) -> Tensor:
    x, given = node.operands
    dims = sizes(x)
    require(len(dims) > PORTABLE_RANK)
    order = [b.axis(each, len(dims)) for each in b.integers(given)]
    result = [dims[axis] for axis in order]
    order = [axis for axis in order if not is_one(dims[axis])]
    # Axes that stay side by side move as one.
    rank = {axis: place for place, axis in enumerate(sorted(order))}
    runs = groupby(enumerate(order), key=lambda pair: rank[pair[1]] - pair[0])
    wanted = [[axis for _, axis in run] for _, run in runs]
    present = sorted(wanted)
    if len(wanted) <= PORTABLE_RANK:
        x = b.transpose(b.reshape(x, _merged(dims, present)), list(map(present.index, wanted)))
        return b.reshape(x, result)
    for place, group in enumerate(wanted):  # Each in turn is brought forward.
        if (at := present.index(group)) > place:
            parts = present[:place], present[place:at], [group], present[at + 1 :]
            view = [math.prod(_merged(dims, part)) for part in parts]
            x = b.transpose(b.reshape(x, view), (0, 2, 1, 3))
            present.insert(place, present.pop(at))
    return b.reshape(x, result)


def _groups(
    dims: Sequence[int], kinds: Sequence[Hashable], kept: Sequence[int] = ()
) -> list[list[int]]:
    """The axes to merge: neighbours of one kind. Those of size 1 are left out, unless ``kept``."""
    require(len(dims) > PORTABLE_RANK)
    groups = [[axis] for axis, size in enumerate(dims) if axis in kept or not is_one(size)]
    for place in reversed(range(len(groups) - 1)):
        if len(groups) > PORTABLE_RANK and kinds[groups[place][0]] == kinds[groups[place + 1][0]]:
            groups[place] += groups.pop(place + 1)
    require(len(groups) <= PORTABLE_RANK)
    return [[] for _ in range(PORTABLE_RANK - len(groups))] + groups


def _merged(dims: Sequence[int], groups: Sequence[Sequence[int]]) -> list[int]:
    return [math.prod(dims[axis] for axis in group) for group in groups]
