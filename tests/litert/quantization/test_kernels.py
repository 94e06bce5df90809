"""Each op that the quantizer would run in integers gives the float op's results on the runtime."""

import numpy as np
import pytest

from outboard.tflite.v1.quantize_pb2 import QUANTIZE_MODE_INTEGER
from outboard_workers.litert.formats import packing
from outboard_workers.litert.quantization import eligibility, layers
from outboard_workers.litert.quantization.builder import Builder
from outboard_workers.litert.quantization.calibration import calibrate
from outboard_workers.litert.quantization.kernels import KERNELS
from outboard_workers.litert.quantization.layers import Precision
from outboard_workers.litert.runner import Runner
from tests.litert.quantization.nets import STRIDES, Net, normal


def ints(*values):
    return np.int32(values)


X, Y, SHAPE = "x", "y", (1, 4, 4, 8)
POOL = {"Pool2D": {**STRIDES, "filterWidth": 2, "filterHeight": 2}}
REDUCE = {"shape": (1, 1, 1, 8), "Reducer": {"keepDims": True}}
BORDER, PADDED = np.int32([[0, 0], [1, 1], [1, 1], [0, 0]]), (1, 6, 6, 8)
INDEX = {"shape": (1, 4, 4), "dtype": "int32"}
#: Each op's inputs, and what `Net.add` must know of it. The others take x alone.
CASES = {
    "CONV_2D": ((X, normal(8, 3, 3, 8), normal(8)), {"Conv2D": STRIDES}),
    "DEPTHWISE_CONV_2D": (
        (X, normal(1, 3, 3, 16), normal(16)),
        {"shape": (1, 4, 4, 16), "DepthwiseConv2D": {**STRIDES, "depthMultiplier": 2}},
    ),
    "FULLY_CONNECTED": ((X, normal(5, 32), None), {"shape": (4, 5), "FullyConnected": {}}),
    "TRANSPOSE_CONV": (
        (ints(*SHAPE), normal(8, 3, 3, 8), X),
        {"shape": SHAPE, "TransposeConv": STRIDES},
    ),
    "BATCH_MATMUL": ((X, Y), {"shape": (1, 4, 4, 4), "BatchMatMul": {"adjY": True}}),
    "ADD": ((X, Y), {"Add": {}}),
    "SUB": ((X, normal(8)), {"Sub": {}}),
    "MUL": ((X, Y), {"Mul": {}}),
    **{op: ((X, Y), {}) for op in ("SQUARED_DIFFERENCE", "MAXIMUM", "MINIMUM")},
    **{op: ((X, ints(1, 2)), REDUCE) for op in ("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN")},
    **dict.fromkeys(("AVERAGE_POOL_2D", "MAX_POOL_2D"), ((X,), POOL)),
    "LEAKY_RELU": ((X,), {"LeakyRelu": {"alpha": 0.1}}),
    "PRELU": ((X, normal(8)), {}),
    "GELU": ((X,), {"Gelu": {}}),
    "RSQRT": (("positive",), {}),
    "SOFTMAX": ((X,), {"Softmax": {"beta": 1}}),
    "L2_NORMALIZATION": ((X,), {"L2Norm": {}}),
    "ARG_MAX": ((X, ints(3)), {**INDEX, "ArgMax": {"outputType": 2}}),
    "ARG_MIN": ((X, ints(3)), {**INDEX, "ArgMin": {"outputType": 2}}),
    "SHAPE": ((X,), {"shape": (4,), "dtype": "int32", "Shape": {"outType": 2}}),
    "RESIZE_BILINEAR": ((X, ints(6, 6)), {"shape": PADDED, "ResizeBilinear": {}}),
    "RESIZE_NEAREST_NEIGHBOR": ((X, ints(6, 6)), {"shape": PADDED, "ResizeNearestNeighbor": {}}),
    "RESHAPE": ((X, ints(16, 8)), {"shape": (16, 8)}),
    "SQUEEZE": ((X,), {"shape": SHAPE[1:], "Squeeze": {}}),
    "EXPAND_DIMS": ((X, ints(0)), {"shape": (1, *SHAPE)}),
    "TRANSPOSE": ((X, ints(0, 2, 1, 3)), {}),
    "SLICE": ((X, ints(0, 1, 0, 0), ints(1, 2, 4, 8)), {"shape": (1, 2, 4, 8)}),
    "STRIDED_SLICE": (
        (X, ints(0, 0, 0, 0), ints(*SHAPE), ints(1, 2, 1, 1)),
        {"shape": (1, 2, 4, 8), "StridedSlice": {}},
    ),
    "SPLIT": ((np.int32(3), X), {"shape": (1, 4, 4, 4), "count": 2, "Split": {"numSplits": 2}}),
    "SPLIT_V": (
        (X, ints(4, 4), np.int32(3)),
        {"shape": (1, 4, 4, 4), "count": 2, "SplitV": {"numSplits": 2}},
    ),
    "UNPACK": ((X,), {"shape": (1, 4, 8), "count": 4, "Unpack": {"num": 4, "axis": 1}}),
    "GATHER": ((X, ints(3, 2, 1, 0)), {"Gather": {"axis": 1}}),
    "TILE": ((X, ints(2, 1, 1, 1)), {"shape": (2, 4, 4, 8)}),
    "BROADCAST_TO": ((X, ints(2, 4, 4, 8)), {"shape": (2, 4, 4, 8), "version": 2}),
    "PAD": ((X, BORDER), {"shape": PADDED}),
    "PADV2": ((X, BORDER, np.float32(7)), {"shape": PADDED}),
    "MIRROR_PAD": ((X, BORDER), {"shape": PADDED, "MirrorPad": {}}),
    "DEPTH_TO_SPACE": ((X,), {"shape": (1, 8, 8, 2), "DepthToSpace": {"blockSize": 2}}),
    "SPACE_TO_DEPTH": ((X,), {"shape": (1, 2, 2, 32), "SpaceToDepth": {"blockSize": 2}}),
    "BATCH_TO_SPACE_ND": ((X, ints(1, 1), BORDER[1:3]), {"shape": (1, 2, 2, 8)}),
    "SPACE_TO_BATCH_ND": ((X, ints(2, 2), BORDER[1:3]), {"shape": (4, 3, 3, 8)}),
    "CONCATENATION": ((X, Y), {"shape": (2, 4, 4, 8), "Concatenation": {}}),
    "PACK": ((X, Y), {"shape": (2, *SHAPE), "Pack": {"valuesCount": 2}}),
}
SAMPLE = {X: normal(*SHAPE), Y: 2 * normal(*SHAPE, seed=1), "positive": 1 + normal(*SHAPE) ** 2}


@pytest.mark.parametrize("op", KERNELS)
def test_an_op_in_integers_agrees_with_the_float_one(op):
    net, (inputs, described) = Net(), CASES.get(op, ((X,), {}))
    net.add(op, *(net.input(i, *SHAPE) if isinstance(i, str) else i for i in inputs), **described)
    model = net.model()
    wanted = Runner(packing.pack(model)).run(SAMPLE)
    calibration = calibrate(model, 0, "", [SAMPLE], lambda: None)
    eligible = eligibility.all_nodes(model.subgraphs, calibration)
    (layer,) = layers.find(net.graph, eligible, QUANTIZE_MODE_INTEGER, {})
    for precision in (Precision.INT8, Precision.INT16):
        built = Builder(model, 0, calibration, eligible).build({layer: precision}, True)
        assert not [t.name for t in built.subgraphs[0].tensors() if "float" in t.dtype]
        is_wide = precision == Precision.INT16 and (KERNELS[op].int16 or op == "HARD_SWISH")
        for xnnpack in (True, False):
            got = Runner(packing.pack(built), xnnpack=xnnpack).run_real(SAMPLE)
            for name, truth in wanted.items():
                if truth.dtype.kind == "i":
                    assert np.mean(got[name] == truth) > 0.8
                    continue
                bound = 0.04 if not is_wide else 0.015 if layer.weights else 0.005
                assert np.abs(got[name] - truth).max() < bound * np.abs(truth).max(), precision
