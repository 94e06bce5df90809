"""The converter writes everyday patterns in forms that XNNPACK takes."""

import numpy as np
import pytest
from onnx import TensorProto

from tests.tensorflow.onnx.graphs import assert_translated, numbers, op, write

END = 2**63 - 1


def convolved(x, channels, inputs=4):
    return op("Conv", x, numbers(channels, inputs, 1, 1), numbers(channels))


def between_convolutions():
    """Each pattern, with the number of channels that it gives."""
    x = convolved("x", 8)
    yield op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4), 8
    yield op("MaxPool", x, kernel_shape=[5, 4], strides=[3, 2], pads=[2, 0, 2, 3]), 8
    for mode in ("reflect", "edge", "wrap"):
        yield op("Pad", x, [0, 0, 1, 3, 0, 0, 2, 0], mode=mode), 8
    for source in (x, convolved("x", 8)):  # The second has no other reader.
        yield op("DepthToSpace", source, blocksize=2, mode="CRD"), 2
    pairs = op("Transpose", op("Reshape", x, [4, 2, 48]), perm=[1, 0, 2])
    halves = op("Reshape", pairs, [2, -1, 4, 8, 6])
    yield op("Add", op("Gather", halves, 0), op("Neg", op("Gather", halves, -1))), 4
    groups = op("Transpose", op("Reshape", x, [1, 2, 4, 8, 6]), perm=[0, 2, 1, 3, 4])
    yield op("Split", op("Reshape", groups, [1, 8, 8, 6]), [3, 5], axis=1, outputs=2), 3
    corners = [
        op("Slice", op("Slice", x, [top], [END], [2], [2]), [left], [END], [3], [2])
        for left in (0, 1)
        for top in (0, 1)
    ]
    yield op("Concat", *corners, axis=1), 32
    yield op("Slice", x, [1, 3, 0], [END, 7, 6], [1, 2, 3], [3, 3, 4]), 3
    yield op("Gather", x, [2, 4, 6], axis=1), 3


def test_moving_elements_about_splits_no_delegate(ob, tmp_path):
    outputs = [convolved(x, 2, channels) for x, channels in between_convolutions()]
    sample = {"x": numbers(1, 4, 8, 6)}
    lite = assert_translated(ob, write(tmp_path / "net.onnx", outputs, sample), sample)
    assert len(lite.partition(delegate="xnnpack").subsets) == 1
    assert "SPACE_TO_DEPTH" in lite.subgraphs[0].ops


@pytest.mark.large
def test_a_dynamic_batch_that_is_counted_in_int32_splits_no_delegate(ob, tmp_path):
    """tf2onnx and Paddle2ONNX write each shape so."""
    pooled = op("GlobalAveragePool", convolved("x", 8))
    sizes = op("Cast", op("Shape", pooled), to=TensorProto.INT32)
    target = op("Concat", op("Slice", sizes, [0], [1]), np.int32([8]), axis=0)
    rows = op("Reshape", pooled, op("Cast", target, to=TensorProto.INT64))
    y = op("MatMul", rows, numbers(8, 2))
    shapes, sample = {"x": ("batch", 4, 8, 6)}, {"x": numbers(3, 4, 8, 6)}
    lite = assert_translated(ob, write(tmp_path / "net.onnx", [y], shapes), sample)
    assert len(lite.partition(delegate="xnnpack").subsets) == 1
    counts = [target, op("Mul", sizes, np.int32(2)), op("Gather", sizes, 1)]
    assert_translated(ob, write(tmp_path / "counts.onnx", counts, shapes), sample)


@pytest.mark.large
def test_every_slice_of_a_short_axis(ob, tmp_path):
    cuts = [(start, end, step) for start in range(4) for end in (5, 7) for step in (1, 2, 3, 6)]
    outputs = [op("Slice", "x", [a], [b], [axis], [c]) for axis in (1, 4) for a, b, c in cuts]
    path = write(tmp_path / "net.onnx", outputs, {"x": ("batch", 7, 2, 1, 7)})
    assert_translated(ob, path, {"x": numbers(3, 7, 2, 1, 7)})
