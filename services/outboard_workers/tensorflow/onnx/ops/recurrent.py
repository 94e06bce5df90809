"""LSTM, GRU and RNN, in ops that TFLite has built in. A short sequence needs no loop."""

from collections.abc import Sequence
from typing import Unpack

import tensorflow as tf

from outboard_workers.interchange.graph import Node
from outboard_workers.interchange.recurrent import Attributes, Cell, Primitives, cells, obstacle
from outboard_workers.tensorflow.onnx.ops.control import element
from outboard_workers.tensorflow.onnx.ops.loops import repeated
from outboard_workers.tensorflow.onnx.ops.registry import translates
from outboard_workers.tensorflow.onnx.sizes import Size, Tensor, is_known, reshape, vector
from outboard_workers.tensorflow.onnx.values import Computed, ShapeMismatchError, Value

#: Up to this many steps are written out, so that a delegate can take the whole model.
_MAX_UNROLLED_STEPS = 32
_PRIMITIVES = Primitives(
    linear=lambda x, weights: tf.matmul(x, weights, transpose_b=True),
    split=lambda x, parts: tf.split(x, parts, x.shape.rank - 1),
    clip=lambda x, low, high: tf.minimum(tf.maximum(x, low), high),
    where=tf.where,
    sigmoid=tf.sigmoid,
    tanh=tf.tanh,
    relu=tf.nn.relu,
    exp=tf.exp,
    log=tf.math.log,
)


@translates("LSTM", "GRU", "RNN", check=obstacle)
def recurrent(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    hidden: Value | None = None,
    cell_state: Value | None = None,
    peepholes: Value | None = None,
    *,
    node: Node,
    **attributes: Unpack[Attributes],
) -> list[Value]:
    if x.rank != 3:
        raise ShapeMismatchError(f"it takes a tensor of rank 3, not {x.rank}")
    batch_first = attributes["layout"]
    x = x.moved(batch_first, 0)
    given = [hidden, cell_state] if node.op == "LSTM" else [hidden]
    weights = [each and each.plain for each in (w, r, bias, peepholes)]
    ends = None if lengths is None else tf.reshape(lengths.plain, [-1, 1])
    layers = []
    for at, cell in enumerate(cells(node.op, attributes, _PRIMITIVES, weights)):
        zeros = tf.zeros(vector([x.size(1), cell.hidden_size]), x.tensor.dtype)
        states = [element(v.moved(batch_first, 0).plain, at) if v else zeros for v in given]
        layers.append(_run(cell, x, states, ends))
    y, *last = map(_stacked, zip(*layers, strict=True))
    y = y.permuted([2, 1, 0, 3] if batch_first else [1, 0, 2, 3])
    return [y, *(each.moved(0, batch_first) for each in last)]


def _run(cell: Cell, x: Value, states: Sequence[Tensor], ends: Tensor | None) -> list[Value]:
    """The output of every step, and the last states."""

    def step(index: Size, states: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        time = count - 1 - index if cell.backward else index
        running = None if ends is None else time < ends
        following, output = cell.step(element(projected, time), states, running)
        return following, [Computed(output).unsqueezed([0]).tensor]

    count, batch, width = x.sizes()
    projected = cell.project(reshape(x.plain, [-1, width]))
    projected = reshape(projected, [count, batch, projected.shape[1]])
    if is_known(count) and 0 < count <= _MAX_UNROLLED_STEPS:
        outputs: list[Tensor] = []
        for index in range(count):
            states, rows = step(index, states)
            outputs += rows
        y = tf.concat(outputs[::-1] if cell.backward else outputs, 0)
    else:
        states, (y,) = repeated(step, count, states)
        y = reshape(tf.reverse(y, [0]) if cell.backward else y, [count, batch, cell.hidden_size])
    if ends is not None:  # As in onnxruntime, an empty sequence ends in zeros.
        states = [tf.where(ends > 0, each, 0.0) for each in states]
    last = (Computed(each, None, {0: x.measure(1)}) for each in states)
    return [Computed(y, None, {0: x.measure(0), 1: x.measure(1)}), *last]


def _stacked(directions: Sequence[Value]) -> Value:
    """Along a new first axis, which is held next to the last, since the two are often merged."""
    first = directions[0]
    if len(directions) == 1:
        return first.unsqueezed([0])
    both = tf.concat([each.plain for each in directions], first.rank - 1)
    both = reshape(both, [*first.sizes(0, -1), len(directions), first.size(-1)])
    shared = {axis: first.measure(axis) for axis in range(first.rank - 1)}
    return Computed(both, None, shared).moved(-2, 0)
