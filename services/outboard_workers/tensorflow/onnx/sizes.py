"""A size is an int where it is known, and otherwise an int32 scalar. Arithmetic takes both."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import tensorflow as tf

Tensor: TypeAlias = Any
Size: TypeAlias = Any

LARGEST = 2**31 - 1


def is_known(*sizes: Size) -> bool:
    return all(isinstance(size, int) for size in sizes)


def same(first: Size, second: Size) -> bool:
    """Whether they are sure to be equal."""
    return bool(first == second) if is_known(first, second) else first is second


def larger(first: Size, second: Size) -> Size:
    return max(first, second) if is_known(first, second) else tf.maximum(first, second)


def smaller(first: Size, second: Size) -> Size:
    return min(first, second) if is_known(first, second) else tf.minimum(first, second)


def divided_up(size: Size, divisor: Size) -> Size:
    return (size + (divisor - 1)) // divisor


def counting(size: Size, axis: int, rank: int) -> Tensor:
    """0, 1, 2 and so on, along one of ``rank`` axes."""
    return along(tf.range(size), axis, rank)


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    return tf.reshape(vector, [-1] + [1] * (rank - axis - 1))


def reshape(tensor: Tensor, sizes: Sequence[Size]) -> Tensor:
    """A lone dynamic size is written as -1, since an op that measures it would run on the CPU."""
    free = [axis for axis, size in enumerate(sizes) if not is_known(size) or size < 0]
    if len(free) == 1 and not any(same(size, 0) for size in sizes):
        sizes = [-1 if axis in free else size for axis, size in enumerate(sizes)]
    return tf.reshape(tensor, vector(sizes))


def vector(sizes: Sequence[Size]) -> Tensor:
    return tf.constant(sizes, tf.int32) if is_known(*sizes) else tf.stack(list(sizes))
