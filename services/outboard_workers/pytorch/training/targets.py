"""Targets as people store them: which loss they call for, and the form that it needs.

A ``shape`` here is that of the model's output for one example, with the classes first.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch

from outboard.errors import InvalidArgumentError
from outboard.wire.tensors import Array
from outboard_workers.pytorch.base.arrays import to_numpy

# How far from 1 a row of probabilities may add up to, after rounding to half precision.
_SUM_TOLERANCE = 2e-3


def values(target: torch.Tensor) -> Array:
    narrow = target.is_floating_point() and target.itemsize < 4  # NumPy lacks most of these.
    return to_numpy(target.float() if narrow else target)


def choose_loss(target: Array, shape: Sequence[int], after_sigmoid: bool) -> str:
    binary = "binary_cross_entropy" if after_sigmoid else "binary_cross_entropy_with_logits"
    are_labels = after_sigmoid or target.dtype.kind in "biu"
    if _is_one_hot_pair(target, shape):
        return binary
    if squeezed(target.shape[1:]) != squeezed(shape):
        return "cross_entropy"
    low, high = target.min(), target.max()
    if low >= 0 and high <= 1 and _classes(shape) > 1:
        totals = target.reshape(len(target), *shape).sum(1, np.float64)
        if np.allclose(totals, 1, atol=_SUM_TOLERANCE):
            return "cross_entropy"
    if (are_labels or low < high) and _holds_only(target, 0, 1):
        return binary
    if are_labels and (low, high) in ((1, 2), (-1, 1)) and _holds_only(target, low, high):
        raise InvalidArgumentError(
            f"the labels are {low} and {high}, but two classes count from 0; make them 0 and 1, "
            "or name the mse loss if they are quantities"
        )
    return "mse"


def class_indices(target: Array, shape: Sequence[int], ignored: int | None) -> Array:
    """From integers of any type or whole floats, also in a column, or from one-hot rows."""
    classes, rest = _classes(shape), shape[1:]
    if squeezed(target.shape[1:]) == squeezed(rest):
        labels = target.reshape(len(target), *rest)
    elif is_one_hot(target, shape):
        labels = target.reshape(len(target), *shape).argmax(1)
    else:
        raise InvalidArgumentError(
            f"the labels have shape {list(target.shape)}, and the model's output "
            f"{[len(target), *shape]}; they must be class indices, or one-hot rows of {classes}"
        )
    counted = labels if ignored is None else labels[labels != ignored]
    if counted.dtype.kind == "f" and (fractions := counted[counted != np.rint(counted)]).size:
        raise InvalidArgumentError(f"labels must be whole numbers, and one is {fractions[0]:g}")
    if counted.size:
        _check_range(int(counted.min()), int(counted.max()), classes)
    return labels.astype(np.int64, copy=False)


def like_output(target: Array, shape: Sequence[int], binary: bool) -> Array:
    """For a loss that compares the two element by element."""
    if binary and _is_one_hot_pair(target, shape):
        target = target[:, 1]
    if binary and not 0 <= target.min() <= target.max() <= 1:
        raise InvalidArgumentError(
            f"the labels go from {target.min()} to {target.max()}, but two classes count from 0; "
            "make them 0 and 1"
        )
    if squeezed(target.shape[1:]) == squeezed(shape):
        return target.reshape(len(target), *shape)
    return target


def is_one_hot(target: Array, shape: Sequence[int]) -> bool:
    return (
        _classes(shape) > 1
        and squeezed(target.shape[1:]) == squeezed(shape)
        and _holds_only(target, 0, 1)
        and bool((np.count_nonzero(target.reshape(len(target), *shape), axis=1) == 1).all())
    )


def _check_range(low: int, high: int, classes: int) -> None:
    if low >= 0 and high < classes:
        return
    advice = "classes count from 0"
    if low >= 1 and high == classes:
        advice += ", so subtract 1 if these count from 1"
    raise InvalidArgumentError(
        f"the labels go from {low} to {high}, and the model has scores for {classes} "
        f"class{'es' * (classes != 1)}; {advice}"
    )


def _is_one_hot_pair(target: Array, shape: Sequence[int]) -> bool:
    """Two classes, for a model that gives one score."""
    return math.prod(shape) == 1 and target.shape[1:] == (2,) and is_one_hot(target, (2,))


def _holds_only(target: Array, first: float, second: float) -> bool:
    return bool(((target == first) | (target == second)).all())


def _classes(shape: Sequence[int]) -> int:
    return shape[0] if shape else 1


def squeezed(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]
