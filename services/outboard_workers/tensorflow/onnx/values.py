"""ONNX's values, as they are held while a graph is translated.

A value has ONNX's axes, and its tensor may have them in any order. Each op asks for the order that
it needs, or takes the one that it finds. So a Transpose costs nothing, and an image that one
convolution leaves channels-last reaches the next as it is.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial, reduce
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from outboard.wire.tensors import Array
from outboard_workers.interchange.translation import TranslationError
from outboard_workers.tensorflow.onnx.sizes import LARGEST, Size, Tensor, is_known, reshape

#: For each axis of a tensor, which of its value's axes that is.
Order: TypeAlias = tuple[int, ...]
#: Gives a size. Few are ever asked for, and each costs several ops.
Measure: TypeAlias = Callable[[], Size]


class ShapeMismatchError(TranslationError):
    """A node cannot take values of these shapes, in any runtime."""


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1) if rank > 1 else tuple(range(rank))


class Value(ABC):
    #: In ONNX's order. None is a size that is free.
    shape: tuple[int | None, ...]
    #: The order in which it costs nothing.
    order: Order
    #: Whether it is sure to have no number below 0.
    never_negative = False
    #: Makes the variable that holds it, if it is a weight.
    store: Callable[[Array], Tensor] | None = None
    #: The value with the same elements, if it is a Reshape's result.
    reshaped_from: "Value | None" = None

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> tf.DType:
        return self.tensor.dtype

    @property
    def tensor(self) -> Tensor:
        return self.held(self.order)

    @property
    def plain(self) -> Tensor:
        return self.held(range(self.rank))

    @property
    def array(self) -> Array:
        raise TranslationError("it needs a constant where the graph computes a value")

    @abstractmethod
    def held(self, order: Iterable[int]) -> Tensor:
        """The tensor with its axes in this order."""

    def measure(self, axis: int) -> Measure:
        return lambda: self.shape[axis]

    def size(self, axis: int) -> Size:
        """A dynamic size is the same object wherever it is known to be the same number."""
        return self.measure(axis)()

    def sizes(self, start: int = 0, end: int | None = None) -> list[Size]:
        return [self.size(axis) for axis in range(self.rank)[start:end]]

    def integers(self) -> list[Size]:
        """Its elements, which are sizes, axes or the like."""
        return list(tf.unstack(tf.reshape(tf.cast(self.plain, tf.int32), [-1])))

    def axis(self, axis: int) -> int:
        if not -self.rank <= axis < self.rank:
            raise ShapeMismatchError(f"a tensor of rank {self.rank} has no axis {axis}")
        return axis % self.rank

    def place(self, axis: int) -> int:
        """Where an axis is in ``tensor``."""
        return self.order.index(self.axis(axis))

    def ending_with(self, axis: int) -> Order:
        return (*(each for each in self.order if each != self.axis(axis)), self.axis(axis))

    def like(self, tensor: Tensor, order: Order | None = None) -> "Computed":
        """A result with the same number of items."""
        return Computed(tensor, order or self.order, {0: self.measure(0)} if self.rank else {})

    def permuted(self, axes: Sequence[int]) -> "Value":
        order = tuple(map(axes.index, self.order))
        return Computed(self.tensor, order, dict(enumerate(map(self.measure, axes))))

    def moved(self, source: int, destination: int) -> "Value":
        axes = [axis for axis in range(self.rank) if axis != self.axis(source)]
        axes.insert(self.axis(destination), self.axis(source))
        return self.permuted(axes)

    def squeezed(self, axes: Sequence[int]) -> "Value":
        if not axes:
            return self
        kept = [axis for axis in range(self.rank) if axis not in axes]
        if self.shape.count(None) <= 1:  # XNNPACK takes a reshape, and no squeeze.
            tensor = reshape(self.tensor, [self.size(axis) for axis in self.order if axis in kept])
        else:
            tensor = tf.squeeze(self.tensor, [self.place(axis) for axis in axes])
        return Computed(tensor, without(self.order, axes), dict(enumerate(map(self.measure, kept))))

    def unsqueezed(self, axes: Sequence[int]) -> "Value":
        if not axes:
            return self
        kept = [axis for axis in range(self.rank + len(axes)) if axis not in axes]
        order, tensor = with_units([kept[axis] for axis in self.order], axes), self.tensor
        if self.shape.count(None) <= 1:
            tensor = reshape(tensor, [1 if a in axes else self.size(kept.index(a)) for a in order])
        else:
            tensor = reduce(tf.expand_dims, sorted(map(order.index, axes)), tensor)
        return Computed(tensor, order, {new: self.measure(old) for old, new in enumerate(kept)})


class Computed(Value):
    """``measures`` has the dynamic sizes that it shares with other values, by axis."""

    def __init__(
        self,
        tensor: Tensor,
        order: Order | None = None,
        measures: Mapping[int, Measure] | None = None,
    ) -> None:
        if tensor.shape.rank is None:
            raise TranslationError("the rank of its result is not known until it runs")
        self.order = order or tuple(range(tensor.shape.rank))
        places = [self.order.index(axis) for axis in range(tensor.shape.rank)]
        self.shape = tuple(tensor.shape[place] for place in places)
        self._tensors = {self.order: tensor}
        own = {axis: cache(partial(_measure, tensor, place)) for axis, place in enumerate(places)}
        self._measures: dict[int, Measure] = {**own, **(measures or {})}

    def held(self, order: Iterable[int]) -> Tensor:
        if (order := tuple(order)) not in self._tensors:
            with _beside(self.tensor):
                if self.lies_as(order) and self.shape.count(None) <= 1:
                    tensor = reshape(self.tensor, [*map(self.size, order)])
                else:
                    tensor = _transposed(self.tensor, [*map(self.order.index, order)])
            self._tensors[order] = tensor
        return self._tensors[order]

    def lies_as(self, order: Iterable[int]) -> bool:
        """Whether the two orders differ only in axes of size 1."""
        ours, theirs = ([a for a in each if self.shape[a] != 1] for each in (self.order, order))
        return ours == theirs

    def measure(self, axis: int) -> Measure:
        return (
            self._measures[self.axis(axis)] if self.shape[axis] is None else super().measure(axis)
        )


class Constant(Value):
    def __init__(self, array: Array, store: Callable[[Array], Tensor] | None = None) -> None:
        self._array, self.store = np.asarray(array), store
        self.shape, self.order = self._array.shape, tuple(range(self._array.ndim))

    @property
    def array(self) -> Array:
        return self._array

    @property
    def dtype(self) -> tf.DType:
        return tf.as_dtype(self._array.dtype)

    def held(self, order: Iterable[int]) -> Tensor:
        return self.held_as(order, None)

    def held_as(self, order: Iterable[int], shape: Sequence[int] | None) -> Tensor:
        """In this order, and then reshaped."""
        array = self._array.transpose(tuple(order))
        array = array if shape is None else array.reshape(shape)
        return (
            self.store(array) if self.store and not tf.executing_eagerly() else tf.constant(array)
        )

    def integers(self) -> list[Size]:
        return [max(-LARGEST, min(int(number), LARGEST)) for number in self._array.ravel()]

    def permuted(self, axes: Sequence[int]) -> "Constant":
        return Constant(self._array.transpose(axes), self.store)

    def squeezed(self, axes: Sequence[int]) -> "Constant":
        return Constant(self._array.squeeze(tuple(axes)), self.store)

    def unsqueezed(self, axes: Sequence[int]) -> "Constant":
        return Constant(np.expand_dims(self._array, tuple(axes)), self.store)


class Sizes(Value):
    """A few integers that come of Shape nodes, of which each known one stays known."""

    def __init__(self, elements: Sequence[Size], shape: tuple[int, ...], dtype: tf.DType) -> None:
        self._elements, self._dtype = elements, dtype
        self.shape, self.order = shape, tuple(range(len(shape)))

    @staticmethod
    def of(elements: Sequence[Size], shape: tuple[int, ...], dtype: tf.DType = tf.int64) -> Value:
        if is_known(*elements):
            return Constant(np.array(elements, dtype.as_numpy_dtype).reshape(shape))
        return Sizes(elements, shape, dtype)

    @property
    def dtype(self) -> tf.DType:
        return self._dtype

    def held(self, order: Iterable[int]) -> Tensor:
        tensor = tf.reshape(tf.cast(tf.stack(self._elements), self._dtype), self.shape)
        return Computed(tensor).held(order)

    def integers(self) -> list[Size]:
        return list(self._elements)


def without(order: Order, axes: Sequence[int]) -> Order:
    """The order that is left when these axes are gone."""
    kept = sorted(axis for axis in order if axis not in axes)
    return tuple(kept.index(axis) for axis in order if axis not in axes)


def with_units(order: Sequence[int], axes: Iterable[int]) -> Order:
    """Adds axes of size 1, each just before the axis that follows it in ONNX."""
    places = list(order)
    for axis in sorted(axes, reverse=True):
        places.insert(places.index(axis + 1) if axis + 1 in places else len(places), axis)
    return tuple(places)


def _transposed(tensor: Tensor, axes: Sequence[int]) -> Tensor:
    """The GPU delegate takes four axes at most, so neighbours that stay together are merged."""
    if len(axes) <= 4 or not tensor.shape[1:].is_fully_defined() or axes[0]:
        return tf.transpose(tensor, axes)
    sizes = Computed(tensor).sizes()
    runs = [[0]]
    for axis in (each for each in axes[1:] if sizes[each] != 1):
        if runs[1:] and axis > runs[-1][-1] and math.prod(sizes[runs[-1][-1] + 1 : axis]) == 1:
            runs[-1].append(axis)
        else:
            runs.append([axis])
    merged = reshape(
        tensor, [sizes[0], *(math.prod(sizes[a] for a in r) for r in sorted(runs)[1:])]
    )
    moved = tf.transpose(merged, [*map(sorted(runs).index, runs)])
    return reshape(moved, [sizes[axis] for axis in axes])


def _measure(tensor: Tensor, place: int) -> Size:
    with _beside(tensor):
        return tf.shape(tensor)[place]


def _beside(tensor: Tensor) -> AbstractContextManager[object]:
    """What is kept for later is made in the tensor's own graph, not in a loop's or a branch's."""
    return tensor.graph.as_default() if tf.is_symbolic_tensor(tensor) else nullcontext()
