"""Picks known indices along an axis, with ops that every delegate has."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from outboard_workers.litert.formats.editable import Tensor
from outboard_workers.tflite.rewrites.builder import (
    PORTABLE_RANK,
    Builder,
    fixed,
    is_one,
    require,
    sizes,
    with_size,
)

_MAX_PARTS = 64
#: Picking one of so few columns, from so many elements, is faster after a TRANSPOSE.
_MAX_COLUMNS, _MIN_TRANSPOSED = 4, 256


def take(b: Builder, x: Tensor, axis: int, wanted: Sequence[int]) -> Tensor:
    """As ``np.take``."""
    dims, indices = sizes(x), [int(each) for each in wanted]
    require(indices and min(indices) >= 0 and max(indices) < fixed(dims[axis]))
    if indices == list(range(dims[axis])):
        return x
    result = with_size(dims, axis, len(indices))
    if len(dims) > PORTABLE_RANK:
        view = [*_leading(dims[:axis], 2), dims[axis], math.prod(dims[axis + 1 :])]
        return b.reshape(take(b, b.reshape(x, view), len(view) - 2, indices), result)
    if (copies := _repeats(indices)) > 1:
        return b.reshape(_repeat(b, take(b, x, axis, indices[::copies]), axis, copies), result)
    if groups := _shuffled_groups(indices, dims[axis]):
        view = [math.prod(dims[:axis]), groups, dims[axis] // groups, math.prod(dims[axis + 1 :])]
        return b.reshape(b.transpose(b.reshape(x, view), (0, 2, 1, 3)), result)
    runs = list(_progressions(indices))
    require(len(runs) <= _MAX_PARTS)
    return b.concatenate([_every(b, x, axis, run) for run in runs], axis)


def _leading(dims: Sequence[int], most: int) -> list[int]:
    """At most this many axes, with the same elements. The first stays, as it is the batch."""
    rest = [size for size in dims[1:] if not is_one(size)]
    if len(rest) >= most:
        rest = [*rest[: most - 2], math.prod(rest[most - 2 :])]
    return [*dims[:1], *rest] or [1]


def _repeats(indices: list[int]) -> int:
    """How many times in a row each index comes."""
    changes = np.flatnonzero(np.diff(indices)) + 1
    return math.gcd(len(indices), *changes.tolist())


def _repeat(b: Builder, x: Tensor, axis: int, copies: int) -> Tensor:
    require(copies <= _MAX_PARTS**2)
    dims = sizes(x)
    x = b.reshape(x, view := [*_leading(dims[: axis + 1], 3), math.prod(dims[axis + 1 :])])
    while copies > 1:  # In steps, since delegates join only a few tensors at once.
        step = next((n for n in (4, 3, 2) if copies % n == 0), copies)
        require(step <= _MAX_PARTS)
        x, copies = b.concatenate([x] * step, len(view) - 1), copies // step
    return x


def _shuffled_groups(indices: list[int], size: int) -> int:
    """The number of groups, if this is a channel shuffle."""
    if len(indices) != size or size < 4 or indices[1] < 2 or size % indices[1]:
        return 0
    groups = size // indices[1]
    return groups if indices == np.arange(size).reshape(groups, -1).T.ravel().tolist() else 0


def _progressions(indices: list[int]) -> Iterator[range]:
    """Rising runs with an even step."""
    start = 0
    while start < len(indices):
        end = start + 1
        step = indices[end] - indices[start] if end < len(indices) else 0
        while step > 0 and end < len(indices) and indices[end] - indices[end - 1] == step:
            end += 1
        if step > 1 and end - start < 3:  # The second may begin a longer run.
            end = start + 1
        yield range(indices[start], indices[end - 1] + 1, step if end - start > 1 else 1)
        start = end


def _every(b: Builder, x: Tensor, axis: int, run: range) -> Tensor:
    """A strided slice: each step becomes a row, and one column is kept."""
    dims, count, step = sizes(x), len(run), run.step
    inner = math.prod(dims[axis + 1 :])
    if count == 1 and is_one(inner) and dims[axis] <= _MAX_COLUMNS:
        step = dims[axis]
    if step == 1:
        return b.window(x, {axis: (run.start, count)})
    if count * step > dims[axis]:  # The last row would be short.
        last = b.window(x, {axis: (run[-1], 1)})
        return b.concatenate([_every(b, x, axis, run[:-1]), last], axis)
    first = min(run.start, dims[axis] - count * step)
    view = [*_leading([*dims[:axis], count], 3), step * fixed(inner)]
    rows, last_axis = b.reshape(b.window(x, {axis: (first, count * step)}), view), len(view) - 1
    if inner == 1 and step <= _MAX_COLUMNS and math.prod(view) >= _MIN_TRANSPOSED:
        # A SLICE would copy one element at a time. The other columns share the TRANSPOSE.
        columns = b.transpose(rows, (0, last_axis, *range(1, last_axis)))
        column = b.window(columns, {1: (run.start - first, 1)})
    else:
        column = b.window(rows, {last_axis: ((run.start - first) * inner, inner)})
    return b.reshape(column, with_size(dims, axis, count))
