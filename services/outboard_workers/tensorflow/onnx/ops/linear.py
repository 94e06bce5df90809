"""Products of matrices."""

import math

import tensorflow as tf

from outboard_workers.tensorflow.onnx.ops.registry import combined, translates
from outboard_workers.tensorflow.onnx.sizes import Tensor, is_known, reshape
from outboard_workers.tensorflow.onnx.values import Computed, Constant, Value


@translates("Gemm")
def gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float,
    beta: float,
    transA: int,  # noqa: N803
    transB: int,  # noqa: N803
) -> Value:
    y = matmul(_turned(a) if transA else a, _turned(b) if transB else b)
    # Of integers, the factors may still be fractions.
    wide = tf.float64 if y.dtype.is_integer and (alpha, beta) != (1, 1) else y.dtype

    def scaled(term: Tensor, factor: float) -> Tensor:
        return tf.cast(term, wide) if factor == 1 else tf.cast(term, wide) * factor

    if c and beta:
        return combined(
            lambda p, bias: tf.cast(scaled(p, alpha) + scaled(bias, beta), p.dtype), y, c
        )
    return combined(lambda p: tf.cast(scaled(p, alpha), p.dtype), y)


@translates("Det")
def determinant(x: Value) -> Value:
    wide = tf.float64 if x.dtype == tf.float64 else tf.float32
    return Computed(tf.cast(tf.linalg.det(tf.cast(x.plain, wide)), x.dtype))


@translates("MatMul")
def matmul(a: Value, b: Value) -> Value:
    if b.rank == 1:
        y = matmul(a, b.unsqueezed([1]))
        return y.squeezed([y.rank - 1])
    if a.rank == 1:
        y = _product(a.unsqueezed([0]), b)
        return y.squeezed([y.rank - 2])
    return _product(a, b)


@translates("Einsum")
def einsum(*operands: Value, equation: str) -> Value:
    return Computed(tf.einsum(equation, *(each.plain for each in operands)))


def _turned(x: Value) -> Value:
    return x.permuted([*range(x.rank - 2), x.rank - 1, x.rank - 2]) if x.rank > 1 else x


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
