"""Sequences and optional values. Neither reaches TensorFlow, since TFLite has no lists."""

from collections.abc import Iterable, Sequence

import numpy as np
import tensorflow as tf

from outboard_workers.interchange.translation import TranslationError
from outboard_workers.tensorflow.onnx.ops.registry import common_order, translates
from outboard_workers.tensorflow.onnx.ops.shapes import reshaped
from outboard_workers.tensorflow.onnx.sizes import Tensor, is_known, vector
from outboard_workers.tensorflow.onnx.values import Computed, Constant, Sizes, Value


class Container(Value):
    shape, order = (), ()

    def held(self, order: Iterable[int]) -> Tensor:
        raise TranslationError(
            "it needs a tensor where the graph has a sequence or an empty optional"
        )


class Absent(Container):
    """An optional value that is empty. One that is not is just its element."""


class Items(Container):
    """A sequence whose length is known."""

    def __init__(self, items: Sequence[Value]) -> None:
        self.items = list(items)

    @property
    def rows(self) -> Value:
        return _concat([each.unsqueezed([0]) for each in self.items], 0)


class Stack(Container):
    """A sequence of tensors of one shape, as the rows of a tensor, of which any number may be."""

    def __init__(self, rows: Value) -> None:
        self.rows = rows

    @property
    def items(self) -> list[Value]:
        if (length := self.rows.shape[0]) is None:
            raise TranslationError("it needs the length of a sequence, which is dynamic")
        return [Computed(self.rows.plain[at]) for at in range(length)]


@translates("SequenceConstruct", "SequenceEmpty", ignores=("dtype",))
def construct(*items: Value) -> Value:
    return Items(items)


@translates("SequenceLength")
def length(sequence: Items | Stack) -> Value:
    size = len(sequence.items) if isinstance(sequence, Items) else sequence.rows.size(0)
    return Sizes.of([size], ())


@translates("SequenceAt")
def item_at(sequence: Items | Stack, position: Value) -> Value:
    (place,) = position.integers()
    if isinstance(sequence, Items) and is_known(place):
        return sequence.items[int(place)]
    rows = sequence.rows
    return Computed(tf.gather(rows.plain, tf.where(place < 0, place + rows.size(0), place)))


@translates("SequenceInsert")
def insert(sequence: Items | Stack, item: Value, position: int | None = None) -> Value:
    if isinstance(sequence, Stack) and position is None:
        return Stack(_concat([sequence.rows, item.unsqueezed([0])], 0))
    items = sequence.items
    if abs(place := len(items) if position is None else position) > len(items):
        raise TranslationError(f"a sequence of {len(items)} has no position {place}")
    return Items([*items[:place], item, *items[place:]])


@translates("SequenceErase")
def erase(sequence: Items | Stack, position: int | None = None) -> Value:
    if isinstance(sequence, Stack) and position in (None, -1, 0):
        rows = sequence.rows.plain
        return Stack(Computed(rows[1:] if position == 0 else rows[:-1]))
    items = list(sequence.items)
    del items[-1 if position is None else position]
    return Items(items)


@translates("SplitToSequence")
def split(x: Value, lengths: Value | None = None, *, axis: int, keepdims: int) -> Value:
    axis, size = x.axis(axis), x.shape[axis]
    if lengths and lengths.rank:
        sizes = lengths.integers()
    elif size is not None:
        step = lengths.array.item() if lengths else 1
        sizes = [min(step, size - start) for start in range(0, size, step)]
    elif not lengths or lengths.array == 1:
        rows = x.moved(axis, 0)
        return Stack(rows.unsqueezed([axis + 1]) if lengths or keepdims else rows)
    else:
        raise TranslationError("it cuts a dynamic axis into parts longer than 1; give input_shapes")
    parts = tf.split(x.tensor, vector(sizes), x.place(axis), len(sizes))
    dropped = [] if lengths or keepdims else [axis]
    return Items([Computed(part, x.order).squeezed(dropped) for part in parts])


@translates("ConcatFromSequence")
def concat(sequence: Items | Stack, *, axis: int, new_axis: int) -> Value:
    if new_axis:
        return sequence.rows.moved(0, axis)
    if isinstance(sequence, Items):
        return _concat(sequence.items, axis)
    axis %= sequence.rows.rank - 1
    rows = sequence.rows.moved(0, axis)
    merged = rows.size(axis) * rows.size(axis + 1)
    return reshaped(rows, [*rows.sizes(0, axis), merged, *rows.sizes(axis + 2)])


@translates("Optional", ignores=("type",))
def optional(value: Value | None = None) -> Value:
    return value or Absent()


@translates("OptionalHasElement")
def has_element(value: Value | None = None) -> Value:
    return Constant(np.array(value is not None and not isinstance(value, Absent)))


@translates("OptionalGetElement")
def element(value: Value) -> Value:
    if isinstance(value, Absent):
        raise TranslationError("its optional input is empty")
    return value


def packed(value: Value) -> Tensor:
    """As the one tensor that a loop carries, or a branch gives."""
    return (value.rows if isinstance(value, Items | Stack) else value).plain


def unpacked(tensor: Tensor, like: Value) -> Value:
    return Stack(Computed(tensor)) if isinstance(like, Items | Stack) else Computed(tensor)


def _concat(parts: Sequence[Value], axis: int) -> Value:
    if not parts:
        raise TranslationError("it needs the items of a sequence that is empty")
    order = common_order(parts)
    place = order.index(parts[0].axis(axis))
    return Computed(tf.concat([each.held(order) for each in parts], place), order)
