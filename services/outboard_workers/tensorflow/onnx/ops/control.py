"""If, Loop and Scan. What is known while translating leaves no control flow."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from outboard.errors import UnsupportedError
from outboard_workers.interchange.graph import Node
from outboard_workers.interchange.subgraphs import all_nodes
from outboard_workers.interchange.translation import Ints
from outboard_workers.tensorflow.onnx.ops.loops import repeated
from outboard_workers.tensorflow.onnx.ops.registry import translates
from outboard_workers.tensorflow.onnx.ops.sequences import Container, Items, packed, unpacked
from outboard_workers.tensorflow.onnx.sizes import LARGEST, Size, Tensor, is_known, reshape, vector
from outboard_workers.tensorflow.onnx.values import (
    Computed,
    Constant,
    ShapeMismatchError,
    Sizes,
    Value,
)

#: From the step's number and the states, the next states and then a row of each result.
_Step: TypeAlias = Callable[[Size, Sequence[Value]], Sequence[Value]]

#: A loop of a known length is written out if that takes no more nodes than this.
_MAX_UNROLLED_NODES = 512
#: One that carries a sequence may have to be, since its items can differ in shape.
_MAX_UNROLLED_SEQUENCE_NODES = 8192
_LOOPS = ("Loop", "Scan", "LSTM", "GRU", "RNN")
_TRUE = Constant(np.array(True))


@dataclass(frozen=True)
class Body:
    """A node's subgraph. Calling it, with its own inputs, translates it."""

    translate: Callable[[Mapping[str, Value], Sequence[Value]], Sequence[Value]]
    #: The values from outside that it reads.
    outer: Mapping[str, Value]

    def __call__(self, inputs: Sequence[Value]) -> Sequence[Value]:
        return self.translate(self.outer, inputs)


class RanksDifferError(UnsupportedError):
    """The branches of an If give tensors of different ranks."""


@translates("If")
def branch(condition: Value, *, then_branch: Body, else_branch: Body) -> Sequence[Value]:
    """Where the inputs' shapes fit only one branch, the model fails if it takes the other."""
    if isinstance(condition, Constant):
        return (then_branch if condition.array else else_branch)(())
    flag, sides = tf.reshape(condition.plain, []), (else_branch, then_branch)
    taken, translated, misfits = (~flag, flag), list[Sequence[Value]](), list[int]()

    def tensors(side: int) -> list[Tensor]:
        outer = {name: _late(taken[side], value) for name, value in sides[side].outer.items()}
        try:
            translated.append(results := replace(sides[side], outer=outer)(()))
        except UnsupportedError as error:  # TensorFlow drops its cause.
            if isinstance(error.__cause__, ShapeMismatchError):
                misfits.append(side)
            raise
        if [_rank(each) for each in results] != [_rank(each) for each in translated[0]]:
            raise RanksDifferError("the branches of an If give tensors of different ranks")
        return [*map(packed, results)]

    try:
        # The else branch is traced first: it is the one more often found not to fit.
        results = tf.cond(taken[0], partial(tensors, 0), partial(tensors, 1))
    except UnsupportedError:
        if not misfits:
            raise
    if misfits:
        failure, side = "an If took a branch that does not fit the inputs' shapes", 1 - misfits[0]
        return [_provided(taken[side], each, failure) for each in sides[side](())]
    return [*map(unpacked, tf.nest.flatten(results), translated[0])]


def _late(holds: Tensor, value: Value) -> Value:
    """TFLite prepares both branches, and one may not fit the dynamic sizes at hand. It puts that
    off until the branch runs if the sizes come from a computed number."""
    if not (isinstance(value, Computed) and None in value.shape):
        return value
    one, sizes = tf.cast(holds, tf.int32), map(value.size, value.order)
    target = vector([size if is_known(size) else size * one for size in sizes])
    return Computed(tf.slice(value.tensor, [0] * value.rank, target), value.order)


def _rank(value: Value) -> int | None:
    return None if isinstance(value, Container) else value.rank


def _provided(holds: Tensor, value: Value, failure: str) -> Value:
    """TFLite has no assertions, but an index that is out of range fails there too."""
    with tf.control_dependencies([tf.raw_ops.Assert(condition=holds, data=[failure])]):
        index = tf.cast(~holds, tf.int32)
    return unpacked(tf.gather(tf.expand_dims(packed(value), 0), index), value)


@translates("Loop")
def loop(
    most: Value | None = None,
    condition: Value | None = None,
    *states: Value,
    body: Body,
    node: Node,
) -> list[Value]:
    def step(index: Size, states: Sequence[Value]) -> Sequence[Value]:
        going, *results = body([Sizes.of([index], ()), *states])
        return [going.squeezed(range(going.rank)), *results]

    if isinstance(most, Computed):  # Exporters write the largest int64 for a loop with no count.
        count = tf.cast(tf.minimum(tf.reshape(most.plain, []), LARGEST), tf.int32)
    else:
        count = most.integers()[0] if most else LARGEST
    going = condition.squeezed(range(condition.rank)) if condition else _TRUE
    return _iterated(node, step, count, [going, *states])[1:]


@translates("Scan")
def scan(
    *inputs: Value,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Ints = (),
    scan_input_directions: Ints = (),
    scan_output_axes: Ints = (),
    scan_output_directions: Ints = (),
    node: Node,
) -> list[Value]:
    def step(index: Size, states: Sequence[Value]) -> Sequence[Value]:
        elements = (Computed(element(tensor, index)) for tensor in tensors)
        return [_TRUE, *body([*states[1:], *elements])]

    states, sequences = inputs[:-num_scan_inputs], list(inputs[-num_scan_inputs:])
    for at, axis in enumerate(scan_input_axes):
        sequences[at] = sequences[at].moved(axis, 0)
    tensors = [each.plain for each in _directed(sequences, scan_input_directions)]
    _, *results = _iterated(node, step, sequences[0].size(0), [_TRUE, *states])
    stacks = _directed(results[len(states) :], scan_output_directions)
    for at, axis in enumerate(scan_output_axes):
        stacks[at] = stacks[at].moved(0, axis)
    return [*results[: len(states)], *stacks]


def element(tensor: Tensor, index: Size) -> Tensor:
    """Of the first axis. XNNPACK takes a slice and a reshape, but no gather."""
    if is_known(index):
        return Computed(tensor[index : index + 1]).squeezed([0]).tensor
    return tf.gather(tensor, index)


def _directed(sequences: Sequence[Value], backward: Ints) -> list[Value]:
    return [
        Computed(tf.reverse(x.plain, [0])) if backward and backward[at] else x
        for at, x in enumerate(sequences)
    ]


def _iterated(node: Node, step: _Step, count: Size, states: Sequence[Value]) -> list[Value]:
    """The last states, and then the stacked rows. The first state is whether to go on."""
    ops = [each.op_type for each in all_nodes(node.attributes["body"].node)]
    if any(isinstance(each, Container) for each in states):
        most = _MAX_UNROLLED_SEQUENCE_NODES // (len(ops) + 1)
    else:
        most = 0 if set(ops).intersection(_LOOPS) else _MAX_UNROLLED_NODES // (len(ops) + 1)
    is_short = is_known(count) and 0 < count <= most
    return (is_short and _unrolled(step, count, states)) or _in_a_loop(step, count, states)


def _unrolled(step: _Step, count: int, states: Sequence[Value]) -> list[Value] | None:
    """None if it is not known when the loop stops, or if it takes no step."""
    steps: list[Sequence[Value]] = []
    while len(steps) < count:
        if not isinstance(states[0], Constant):
            return None
        if not states[0].array:
            break
        results = step(len(steps), states)
        states = results[: len(states)]
        steps.append(results[len(states) :])
    return [*states, *(Items(rows).rows for rows in zip(*steps, strict=True))] if steps else None


def _in_a_loop(step: _Step, count: Size, states: Sequence[Value]) -> list[Value]:
    def on_tensors(index: Size, tensors: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        results = step(index, [*map(unpacked, tensors, states)])
        rows = [each.unsqueezed([0]).plain for each in results[len(states) :]]
        return [*map(packed, results[: len(states)])], rows

    if not any(isinstance(each, Items) and not each.items for each in states):
        last, stacks = repeated(on_tensors, count, [*map(packed, states)], stops=True)
        return [*map(unpacked, last, states), *map(Computed, stacks)]
    # An empty sequence has no shape, so the step that gives it one is taken outside the loop.
    runs, carried = states[0].plain & (count > 0), len(states)
    first = [_provided(runs, each, "a Loop left its sequence empty") for each in step(0, states)]
    rest = _in_a_loop(lambda index, states: step(index + 1, states), count - 1, first[:carried])
    for at, row in enumerate(first[carried:], carried):
        others = reshape(rest[at].plain, [rest[at].size(0), *row.sizes()])
        rest[at] = Computed(tf.concat([row.unsqueezed([0]).plain, others], 0))
    return rest
