"""The ops with which detectors choose boxes and look inside them."""

from collections.abc import Sequence
from typing import Literal

import tensorflow as tf

from outboard_workers.interchange.registry import Ints
from outboard_workers.tensorflow.onnx.ops.loops import repeated
from outboard_workers.tensorflow.onnx.ops.registry import translates
from outboard_workers.tensorflow.onnx.sizes import Size, Tensor, counting, smaller
from outboard_workers.tensorflow.onnx.values import Computed, Value, channels_last


@translates("NonMaxSuppression")
def non_max_suppression(
    boxes: Value,
    scores: Value,
    most: Value | None = None,
    overlap: Value | None = None,
    floor: Value | None = None,
    *,
    center_point_box: Literal[0, 1],
) -> Value:
    corners, all_scores, classes = boxes.plain, scores.plain, scores.size(1)
    if center_point_box:
        centres, sides = tf.split(corners, 2, -1)
        corners = tf.concat([centres - sides / 2, centres + sides / 2], -1)
    limit = smaller(most.integers()[0], scores.size(2)) if most else 0
    threshold = tf.reshape(overlap.plain, []) if overlap else 0.0
    lowest = tf.reshape(floor.plain, []) if floor else tf.float32.min

    def choose(index: Size, _: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        image, label = index // classes, index % classes
        chosen, count = tf.raw_ops.NonMaxSuppressionV4(
            boxes=corners[image],
            scores=all_scores[image, label],
            max_output_size=limit,
            # TFLite drops a box that is at the threshold, and ONNX one that is past it.
            iou_threshold=tf.minimum(threshold * (1 + 2**-23) + 2**-100, 1.0),
            score_threshold=lowest,
            pad_to_max_output_size=True,
        )
        return [], [chosen[:count, None] * [0, 0, 1] + tf.stack([image, label, 0])]

    _, (rows,) = repeated(choose, scores.size(0) * classes)
    return Computed(tf.cast(rows, tf.int64))


@translates("MaxRoiPool")
def max_roi_pool(x: Value, regions: Value, *, pooled_shape: Ints, spatial_scale: float) -> Value:
    order, (height, width) = channels_last(4), x.sizes(2)
    images, rows, (tall, wide) = x.held(order), regions.plain, pooled_shape

    def pool(index: Size, _: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        scaled = rows[index, 1:] * spatial_scale
        left, top, right, bottom = tf.unstack(tf.sign(scaled) * tf.floor(tf.abs(scaled) + 0.5), 4)
        down, across = _bins(top, bottom, tall, height), _bins(left, right, wide, width)
        image, lowest = images[tf.cast(rows[index, 0], tf.int32)], images.dtype.min
        strips = tf.reduce_max(tf.where(down[:, :, None, None], image[None], lowest), 1)
        cells = tf.reduce_max(tf.where(across[None, :, :, None], strips[:, None], lowest), 2)
        filled = tf.reduce_any(down, 1)[:, None, None] & tf.reduce_any(across, 1)[:, None]
        return [], [tf.where(filled, cells, 0.0)[None]]

    _, (pooled,) = repeated(pool, regions.size(0))
    return Computed(pooled, order)


def _bins(first: Tensor, last: Tensor, count: int, size: Size) -> Tensor:
    """For each bin, which places along an axis are in it."""
    length = tf.maximum(last - first + 1, 1) / count
    bins = tf.cast(counting(count, 0, 2), length.dtype)
    places = tf.cast(tf.range(size), length.dtype) - first
    return (places >= tf.floor(bins * length)) & (places < tf.math.ceil((bins + 1) * length))
