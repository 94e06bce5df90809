"""A loop that TFLite can run at any length, which one with TensorFlow's lists is not."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import tensorflow as tf

from outboard_workers.interchange.translation import TranslationError
from outboard_workers.tensorflow.onnx.sizes import Size, Tensor, is_known, larger, smaller, vector
from outboard_workers.tensorflow.onnx.values import Computed

#: From the step's number and the states, the next states and the rows to add to each result.
Step: TypeAlias = Callable[[Size, Sequence[Tensor]], tuple[Sequence[Tensor], Sequence[Tensor]]]

#: Adding rows copies a result, so they are first collected for this many steps.
_BLOCK = 32


def repeated(
    step: Step, count: Size, states: Sequence[Tensor] = (), stops: bool = False
) -> tuple[list[Tensor], list[Tensor]]:
    """The last states and the joined results.

    With ``stops``, the first state is a truth value, and the loop also ends when that is false.
    """

    def until(end: Size, advance: Step, index: Size, states: Sequence[Tensor]) -> Any:
        """``advance`` gives the next index as its first state, and rows that are flat."""

        def goes_on(index: Size, states: Sequence[Tensor], _: object) -> Tensor:
            return (index < end) & states[0] if stops else index < end

        def body(index: Size, states: Sequence[Tensor], results: Sequence[Tensor]) -> list[object]:
            (index, *following), more = advance(index, states)
            for tensor, shape in zip(following, shapes, strict=True):
                tensor.set_shape(shape)
            return [
                index,
                following,
                [tf.concat(each, 0) for each in zip(results, more, strict=True)],
            ]

        # TFLite's loops fail on an empty tensor, so each result starts with a spare element.
        spares = [tf.zeros([1], each.dtype) for each in rows]
        invariants = [tf.TensorShape([]), shapes, [tf.TensorShape([None])] * len(rows)]
        index, states, results = tf.while_loop(goes_on, body, [index, states, spares], invariants)
        # Always 1. Grappler first takes a result to be as long as before the loop, and what it
        # concludes from that length stays, so a constant here would have it fold later ops away.
        start = tf.minimum(index, 0) + 1
        return [index, *states], [each[start:] for each in results]

    def one(index: Size, states: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        following, more = step(index, states[:carried])
        sizes = [Computed(more[at]).size(axis) for at, axis in dynamic]
        sizes = [tf.convert_to_tensor(each) for each in sizes]
        return [index + 1, *following, *sizes], [tf.reshape(each, [-1]) for each in more]

    def block(index: Size, states: Sequence[Tensor]) -> Any:
        return until(index + smaller(count - index, _BLOCK), one, index, list(states))

    shapes, rows = _settled(step, states)
    # The dynamic sizes of the rows ride along as more states.
    dynamic = [
        (at, a) for at, r in enumerate(rows) for a, n in enumerate(r.shape) if a and n is None
    ]
    carried, is_short = len(states), not rows or (is_known(count) and count <= _BLOCK)
    shapes += [tf.TensorShape([])] * len(dynamic)
    (_, *last), flat = until(count, one if is_short else block, 0, [*states, *[0] * len(dynamic)])
    found, results = dict(zip(dynamic, last[carried:], strict=True)), []
    for at, (result, spec) in enumerate(zip(flat, rows, strict=True)):
        sizes = [found.get((at, axis), spec.shape[axis]) for axis in range(1, spec.shape.rank)]
        length = -1 if is_known(*sizes) else tf.size(result) // larger(math.prod(sizes), 1)
        results.append(tf.reshape(result, vector([length, *sizes])))
    return last[:carried], results


def _settled(step: Step, states: Sequence[Tensor]) -> tuple[list[tf.TensorShape], list[Tensor]]:
    """Shapes that fit the states at every step, and what the rows are then like."""
    specs = [tf.TensorSpec(each.shape, each.dtype) for each in states]
    while True:
        trace = tf.function(step, autograph=False)  # It adds nothing to the graph.
        following, rows = trace.get_concrete_function(
            tf.TensorSpec([], tf.int32), specs
        ).structured_outputs
        shapes = []
        for old, new in zip(specs, following, strict=True):
            if old.shape.rank != new.shape.rank:
                raise TranslationError("a value changes its rank from one step to the next")
            shapes.append(old.shape.most_specific_compatible_shape(new.shape))
        if all(
            old.shape.as_list() == new.as_list() for old, new in zip(specs, shapes, strict=True)
        ):
            return shapes, list(rows)
        specs = [tf.TensorSpec(shape, old.dtype) for old, shape in zip(specs, shapes, strict=True)]
