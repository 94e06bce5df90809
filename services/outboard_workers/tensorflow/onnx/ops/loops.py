"""A loop that TFLite can run at any length, which one with TensorFlow's lists is not."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import tensorflow as tf

from outboard_workers.tensorflow.onnx.ops.registry import translates
from outboard_workers.tensorflow.onnx.sizes import Size, Tensor
from outboard_workers.tensorflow.onnx.values import Computed, Value

#: From the step's number and the states, the next states and the rows to add to each result.
Step: TypeAlias = Callable[[Size, Sequence[Tensor]], tuple[Sequence[Tensor], Sequence[Tensor]]]


@translates("Scan")
def scan(
    *inputs: Value, body: Callable[[Sequence[Value]], Sequence[Value]], num_scan_inputs: int
) -> list[Value]:
    count = len(inputs) - num_scan_inputs
    sequences = [each.plain for each in inputs[count:]]

    def step(index: Size, states: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        elements = (tf.gather(sequence, index) for sequence in sequences)
        results = [each.plain for each in body([*map(Computed, (*states, *elements))])]
        return results[:count], [tf.expand_dims(row, 0) for row in results[count:]]

    states, stacks = repeated(step, inputs[-1].size(0), [each.plain for each in inputs[:count]])
    return [*map(Computed, (*states, *stacks))]


def repeated(
    step: Step, count: Size, states: Sequence[Tensor] = ()
) -> tuple[list[Tensor], list[Tensor]]:
    """The last states and the joined results, of one step or more.

    The first step is taken outside the loop. That shows the results' shapes, and makes whatever
    a step takes from outer values, such as their transposes, in the outer graph.
    """

    def body(index: Size, states: Sequence[Tensor], results: Sequence[Tensor]) -> list[object]:
        following, rows = step(index, states)
        for new, old in zip(following, states, strict=True):
            new.set_shape(old.shape)
        joined = [tf.concat(pair, 0) for pair in zip(results, rows, strict=True)]
        return [index + 1, list(following), joined]

    states, results = map(list, step(0, states))
    shapes = [each.shape for each in states], [[None, *each.shape[1:]] for each in results]
    _, states, results = tf.while_loop(
        lambda index, *_: index < count,
        body,
        [1, states, results],
        [tf.TensorShape([]), *([*map(tf.TensorShape, each)] for each in shapes)],
    )
    return list(states), list(results)
