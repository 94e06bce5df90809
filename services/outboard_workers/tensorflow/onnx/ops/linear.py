"""Products of matrices."""

import math

import tensorflow as tf

from outboard_workers.interchange.graph import Node
from outboard_workers.tensorflow.onnx.ops.registry import translates
from outboard_workers.tensorflow.onnx.sizes import is_known, reshape
from outboard_workers.tensorflow.onnx.values import Computed, Constant, Value


@translates("Gemm")
def gemm(node: Node, a: Value, b: Value, c: Value | None = None) -> Value:
    attributes = node.attributes
    a = a.permuted([1, 0]) if attributes["transA"] else a
    y = _product(a, b.permuted([1, 0]) if attributes["transB"] else b).tensor
    if attributes["alpha"] != 1:
        y *= attributes["alpha"]
    if c and attributes["beta"]:
        y += c.plain if attributes["beta"] == 1 else c.plain * attributes["beta"]
    return a.like(y, (0, 1))


@translates("MatMul")
def matmul(node: Node, a: Value, b: Value) -> Value:
    if b.rank == 1:
        y = matmul(node, a, b.unsqueezed([1]))
        return y.squeezed([y.rank - 1])
    if a.rank == 1:
        y = _product(a.unsqueezed([0]), b)
        return y.squeezed([y.rank - 2])
    return _product(a, b)


@translates("Einsum")
def einsum(node: Node, *operands: Value) -> Value:
    return Computed(tf.einsum(node.attributes["equation"], *(each.plain for each in operands)))


def _product(a: Value, b: Value) -> Value:
    if b.rank != 2:
        return Computed(tf.matmul(a.plain, b.plain))
    if isinstance(b, Constant):
        a, b = _as_it_lies(a, b)
    # The weights are held as TFLite stores them, which spares its converter a slow transpose.
    y = tf.matmul(a.held(order := a.ending_with(-1)), b.held((1, 0)), transpose_b=True)
    return a.like(y, order)


def _as_it_lies(rows: Value, weights: Constant) -> tuple[Value, Constant]:
    """For rows that are flattened images, moves the weights about and not the images."""
    image = rows.reshaped_from
    if not isinstance(image, Computed) or rows.rank != 2 or image.lies_as(range(image.rank)):
        return rows, weights
    if image.order[0] or not is_known(*image.shape[1:]):
        return rows, weights
    length, width = weights.array.shape
    if math.prod(image.sizes(1)) != length:
        return rows, weights
    moved = weights.array.T.reshape(width, *image.sizes(1)).transpose(image.order)
    flat = image.like(reshape(image.tensor, [-1, length]), (0, 1))
    return flat, Constant(moved.reshape(width, length).T, weights.store)
