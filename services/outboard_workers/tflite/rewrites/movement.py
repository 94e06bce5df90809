"""Ops that only move elements, as RESHAPE, SLICE, CONCATENATION, TRANSPOSE and PAD. All exact."""

import math
from itertools import accumulate

import numpy as np

from outboard_workers.litert.formats.editable import Node, Tensor, options
from outboard_workers.tflite.rewrites.builder import Builder, fixed, require, sizes, with_size
from outboard_workers.tflite.rewrites.registry import rewrite
from outboard_workers.tflite.rewrites.selection import take

_FAN_IN = 4
_REFLECT = 0


@rewrite("SQUEEZE", "EXPAND_DIMS", "CAST")
def as_reshape(node: Node, b: Builder) -> Tensor:
    """A CAST fits if it is to its input's own type."""
    return b.reshape(node.operands[0], sizes(node.outputs[0]))


@rewrite("SPLIT", "SPLIT_V")
def split_as_slices(node: Node, b: Builder) -> list[Tensor]:
    if node.op == "SPLIT":
        which, x = node.operands
    else:
        x, given, which = node.operands
        b.values(given)  # Only then do the outputs' sizes hold.
    axis = b.axis(which, len(x.shape))
    lengths = [fixed(sizes(each)[axis]) for each in node.outputs]
    spans = zip(accumulate(lengths, initial=0), lengths, strict=False)
    return [b.window(x, {axis: span}) for span in spans]


@rewrite("UNPACK")
def unpack_as_slices(node: Node, b: Builder) -> list[Tensor]:
    (x,) = node.operands
    axis = b.axis(node.options.axis, len(x.shape))
    dims = with_size(sizes(x), axis)
    return [b.reshape(take(b, x, axis, [n]), dims) for n in range(len(node.outputs))]


@rewrite("PACK")
def pack_as_concatenation(node: Node, b: Builder) -> Tensor:
    dims = sizes(node.operands[0])
    axis = b.axis(node.options.axis, len(dims) + 1)
    packed = [*dims[:axis], len(node.operands), *dims[axis:]]
    if axis < len(dims):  # The same order in memory, with no higher rank.
        return b.reshape(b.concatenate(node.operands, axis), packed)
    return b.concatenate([b.reshape(each, [*dims, 1]) for each in node.operands], axis)


@rewrite("CONCATENATION")
def concatenate_in_groups(node: Node, b: Builder) -> Tensor:
    """For one input, or for more than a delegate joins at once."""
    parts, axis = node.operands, b.axis(node.options.axis, len(node.outputs[0].shape))
    require(len(parts) == 1 or len(parts) > _FAN_IN)
    require(not node.options.fusedActivationFunction)
    require(all(each.quantization == node.outputs[0].quantization for each in parts))
    while len(parts) > 1:
        parts = [b.concatenate(parts[n : n + _FAN_IN], axis) for n in range(0, len(parts), _FAN_IN)]
    return parts[0]


@rewrite("GATHER")
def gather_as_slices(node: Node, b: Builder) -> Tensor:
    x, indices = node.operands
    require(not (node.options and node.options.batchDims))
    axis = b.axis(node.options.axis if node.options else 0, len(x.shape))
    return b.reshape(
        take(b, x, axis, b.integers(indices)), with_size(sizes(x), axis, *indices.shape)
    )


@rewrite("GATHER_ND")
def gather_nd_as_slices(node: Node, b: Builder) -> Tensor:
    x, given = node.operands
    indices, dims = b.values(given), sizes(x)
    *shape, depth = indices.shape
    rows = [fixed(size) for size in dims[:depth]]
    require(((indices >= 0) & (indices < rows)).all())
    flat = np.ravel_multi_index(tuple(indices.reshape(-1, depth).T), rows)
    table = b.reshape(x, [1, math.prod(rows), math.prod(dims[depth:])])
    return b.reshape(take(b, table, 1, np.ravel(flat).tolist()), [*shape, *dims[depth:]])


@rewrite("STRIDED_SLICE")
def strided_slice_as_slices(node: Node, b: Builder) -> Tensor:
    x, *bounds = node.operands
    masks, dims = node.options, sizes(x)
    require(not masks.offset)
    entries = list(zip(*map(b.integers, bounds), strict=True))
    # What the ellipsis, written or implied at the end, stands for.
    spare = len(dims) - len(entries) + (masks.newAxisMask | masks.ellipsisMask).bit_count()
    result: list[int] = []
    picks: dict[int, range] = {}
    axis = 0
    for place, (begin, end, step) in enumerate(entries):
        if masks.ellipsisMask >> place & 1:
            result, axis = result + dims[axis : axis + spare], axis + spare
        elif masks.newAxisMask >> place & 1:
            result.append(1)
        else:
            start = None if masks.beginMask >> place & 1 else begin
            stop = None if masks.endMask >> place & 1 else end
            require(step and axis < len(dims))
            if masks.shrinkAxisMask >> place & 1:
                picks[axis] = range(fixed(dims[axis]))[start:][:1]
            elif start or stop is not None or step != 1:
                picks[axis] = range(fixed(dims[axis]))[start:stop:step]
                result.append(len(picks[axis]))
            else:
                result.append(dims[axis])
            axis += 1
    require(all(picks.values()))
    plain = {n: (run[0], len(run)) for n, run in picks.items() if run.step == 1 or len(run) == 1}
    x = b.window(x, plain)
    for n in sorted(picks.keys() - plain.keys()):
        x = take(b, x, n, picks[n])
    return b.reshape(x, result + dims[axis:])


@rewrite("REVERSE_V2")
def reverse_as_slices(node: Node, b: Builder) -> Tensor:
    x, axes = node.operands
    for axis in [b.axis(each, len(x.shape)) for each in b.integers(axes)]:
        x = take(b, x, axis, range(x.shape[axis])[::-1])
    return x


@rewrite("TILE", "BROADCAST_TO")
def tile_as_concatenation(node: Node, b: Builder) -> Tensor:
    x, given = node.operands
    counts = b.integers(given)
    x = b.reshape(x, [1] * (len(counts) - len(x.shape)) + sizes(x))
    for axis in reversed(range(len(counts))):
        dims = sizes(x)
        copies = counts[axis] if node.op == "TILE" else counts[axis] // fixed(dims[axis])
        if copies != 1:
            block = b.reshape(x, [math.prod(dims[:axis]), 1, math.prod(dims[axis:])])
            x = b.reshape(
                take(b, block, 1, [0] * copies), with_size(dims, axis, dims[axis] * copies)
            )
    return x


@rewrite("RESIZE_NEAREST_NEIGHBOR")
def resize_as_copies(node: Node, b: Builder) -> Tensor:
    x, size = node.operands
    given = node.options or options("ResizeNearestNeighbor")  # Old files have none.
    corners, centers = given.alignCorners, given.halfPixelCenters
    for axis, new in reversed(list(enumerate(b.integers(size), 1))):
        old, ends = fixed(sizes(x)[axis]), int(corners and new > 1)
        scale = np.float32(old - ends) / np.float32(new - ends)  # In the kernel's precision.
        places = (np.arange(new, dtype=np.float32) + np.float32(centers / 2)) * scale
        nearest = np.floor(places.astype(np.float64) + corners / 2)
        x = take(b, x, axis, nearest.clip(0, old - 1).tolist())
    return x


@rewrite("MIRROR_PAD")
def mirror_pad_as_slices(node: Node, b: Builder) -> Tensor:
    x, widths = node.operands
    reflects = node.options.mode == _REFLECT
    for axis, width in reversed(list(enumerate(b.values(widths).tolist()))):
        if any(width):
            mirrored = np.pad(
                np.arange(x.shape[axis]), width, "reflect" if reflects else "symmetric"
            )
            x = take(b, x, axis, mirrored.tolist())
    return x


@rewrite("PADV2")
def pad_with_zeros_then_add(node: Node, b: Builder) -> Tensor:
    x, given, value = node.operands
    require(x.dtype == "float32")
    widths, fill = b.values(given), b.values(value).item()
    require(math.isfinite(fill))  # The stock ADD clamps an infinity.
    inside = [size if any(width) else 1 for size, width in zip(x.shape, widths, strict=True)]
    border = np.pad(np.zeros(inside), widths, constant_values=fill)
    return b.binary("ADD", b.pad(x, widths), border) if fill else b.pad(x, widths)


@rewrite("PADV2")
def pad_as_concatenation(node: Node, b: Builder) -> Tensor:
    x, widths, value = node.operands
    fill = b.values(value).item()
    for axis, (before, after) in enumerate(b.values(widths).tolist()):
        shapes = [with_size(list(map(fixed, sizes(x))), axis, n) for n in (before, after)]
        first, last = (b.constant(np.full(s, fill), x.dtype, x.quantization) for s in shapes)
        x = b.concatenate([each for each in (first, x, last) if 0 not in each.shape], axis)
    return x


@rewrite("PAD", "SLICE")
def narrow_indices(node: Node, b: Builder) -> Tensor:
    """Bounds in 64 bits become bounds in 32."""
    x, *bounds = node.operands
    require(any(each.dtype == "int64" for each in bounds))
    return b.again([x, *(b.constant(b.values(each), "int32") for each in bounds)])


@rewrite("SPACE_TO_BATCH_ND")
def space_to_batch_as_transpose(node: Node, b: Builder) -> Tensor:
    x, block, widths = node.operands
    require(len(x.shape) == 4)
    down, across = b.integers(block)
    x = b.pad(x, np.pad(b.values(widths), ((1, 1), (0, 0))))
    batch, height, width, channels = sizes(x)
    rows, columns = fixed(height) // down, fixed(width) // across
    blocks = b.reshape(x, [batch, rows, down, columns, across, channels])
    moved = b.transpose(blocks, (2, 4, 0, 1, 3, 5))
    return b.reshape(moved, [down * across * batch, rows, columns, channels])


@rewrite("BATCH_TO_SPACE_ND")
def batch_to_space_as_transpose(node: Node, b: Builder) -> Tensor:
    x, block, crops = node.operands
    require(len(x.shape) == 4)
    (down, across), (top, _, left, _) = b.integers(block), b.integers(crops)
    (_, rows, columns, channels), (batch, height, width, _) = sizes(x), sizes(node.outputs[0])
    blocks = b.reshape(x, [down, across, batch, rows, columns, channels])
    moved = b.transpose(blocks, (2, 3, 0, 4, 1, 5))
    whole = b.reshape(moved, [batch, rows * down, columns * across, channels])
    return b.window(whole, {1: (top, height), 2: (left, width)})
