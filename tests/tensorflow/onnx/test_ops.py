"""Each ONNX op, in TensorFlow and in TFLite, against onnxruntime. A family is one graph."""

from itertools import product

import numpy as np
import onnx
import pytest

from tests.tensorflow.onnx.graphs import assert_translated, numbers, op, write

LAST = np.iinfo(np.int64).max
# A pool of one changes nothing, but leaves its result channels-last.
X = op("MaxPool", "image", kernel_shape=[1, 1])
LINE = op("MaxPool", "line", kernel_shape=[1])
CUBE = op("MaxPool", "cube", kernel_shape=[1, 1, 1])
POSITIVE = op("Add", op("Abs", X), 0.5)
STEPPED = op("Round", op("Mul", X, 2.0))  # It has ties.
WHOLE = op("Cast", op("Mul", X, 9.0), to=onnx.TensorProto.INT32)
ABOVE, BELOW = op("Greater", X, 0.2), op("Less", "image", numbers(4, 1, 1))
SHAPE = op("Shape", X)
BATCH, HEIGHT, WIDTH = (op("Unsqueeze", op("Gather", SHAPE, axis), [0]) for axis in (0, 2, -1))


def sample(batch, height, width):
    return {
        "image": numbers(batch, 4, height, width),
        "line": numbers(batch, 4, width),
        "cube": numbers(batch, 4, 5, height, width),
        "rows": numbers(batch, 6),
        "boxes": np.abs(numbers(batch, 3 * height, 4)),
        "scores": numbers(batch, 2, 3 * height),
    }


FREE = {
    "image": ("n", 4, "h", "w"),
    "line": ("n", 4, "w"),
    "cube": ("n", 4, 5, "h", "w"),
    "rows": ("n", 6),
    "boxes": ("n", "b", 4),
    "scores": ("n", 2, "b"),
}


def joined(*parts):
    return op("Concat", *parts, axis=0)


def elementwise():
    names = "Abs Ceil Celu Cos Elu Erf Floor Gelu HardSigmoid HardSwish Identity LeakyRelu Mish Neg"
    names += " Relu Round Selu Sigmoid Sign Sin Softsign Tanh ThresholdedRelu"
    wide = op("Mul", X, 4.0)
    yield from (op(name, wide) for name in names.split())
    yield from (op(name, POSITIVE) for name in ("Exp", "Log", "Reciprocal", "Sqrt"))
    yield op("Softplus", op("Mul", X, 200.0))
    yield op("Gelu", X)
    yield op("Gelu", wide, approximate="tanh")
    yield from (op(name, wide, alpha=1.5) for name in ("Elu", "LeakyRelu", "Celu"))
    yield from (op("PRelu", X, slope) for slope in (numbers(4, 1, 1), numbers(1), POSITIVE))
    yield from (op("Clip", op("Mul", X, 9.0), *limits) for limits in ([0.0, 6.0], [None, 1.0]))
    yield op("Clip", X, 0.5, -0.5)
    yield op("Dropout", X, 0.5, outputs=2)
    yield op("IsNaN", op("Sqrt", X))
    yield op("CastLike", WHOLE, X)
    for name in ("Add", "Sub", "Mul", "Div", "Max", "Min", "Sum", "Mean"):
        yield op(name, "image", POSITIVE)
    yield op("Sub", numbers(4, 1, 1), X)
    yield op("Mul", X, op("ReduceMean", "image", [0, 1], keepdims=0))
    yield op("Add", op("ReduceMax", X, keepdims=0), numbers(1, 1, 3))
    yield from (op("Mul", X, 0.0), op("Mul", np.int32([0]), WHOLE))
    yield op("Max", X, 0.1, "image")
    yield from (op("Pow", POSITIVE, power) for power in (2.0, -0.75, 3, X))
    yield op("Div", WHOLE, np.int32(-2))
    yield from (op("Mod", WHOLE, np.int32(-4), fmod=fmod) for fmod in (0, 1))
    yield op("Mod", wide, 1.5, fmod=1)
    yield from (op(name, STEPPED, 1.0) for name in ("Equal", "GreaterOrEqual", "LessOrEqual"))
    yield from (op(name, ABOVE, op("Not", BELOW)) for name in ("And", "Or", "Xor"))
    yield op("Where", ABOVE, "image", numbers(4, 1, 1))


def convolutions():
    for settings in (
        {},
        {"pads": [1, 1, 1, 1]},
        {"pads": [1, 1, 1, 1], "strides": [2, 2]},
        {"pads": [0, 0, 1, 1], "strides": [2, 2]},
        {"pads": [2, 0, 1, 3], "strides": [1, 3]},
        {"pads": [2, 2, 2, 2], "dilations": [2, 2]},
        {"dilations": [2, 1], "strides": [2, 2]},
        {"auto_pad": "SAME_UPPER", "strides": [2, 3]},
        {"auto_pad": "SAME_LOWER", "strides": [2, 3]},
        {"auto_pad": "VALID"},
    ):
        for outputs, group in ((3, 1), (6, 2), (8, 4)):
            weights = numbers(outputs, 4 // group, 3, 3)
            yield op("Conv", X, weights, numbers(outputs), group=group, **settings)
    yield op("Conv", X, numbers(2, 4, 2, 4), auto_pad="SAME_LOWER")
    yield op("Conv", X, op("Mul", op("ReduceMean", X), numbers(2, 4, 1, 2)))
    yield op("Conv", LINE, numbers(6, 2, 3), numbers(6), group=2, pads=[2, 1], strides=[2])
    yield op("Conv", CUBE, numbers(2, 4, 2, 3, 3), numbers(2), pads=[0, 1, 1, 1, 1, 0])
    yield op("Conv", CUBE, numbers(2, 2, 2, 2, 2), group=2, dilations=[2, 1, 2], strides=[1, 2, 1])


def transposed_convolutions():
    for settings in (
        {},
        {"strides": [2, 2], "pads": [1, 1, 1, 1]},
        {"strides": [2, 3], "pads": [0, 2, 1, 0], "output_padding": [1, 2]},
        {"strides": [5, 5]},
        {"strides": [2, 1], "dilations": [1, 2], "pads": [4, 0, 0, 1]},
        {"strides": [2, 3], "auto_pad": "SAME_UPPER"},
        {"strides": [2, 3], "auto_pad": "SAME_LOWER"},
    ):
        for group in (1, 4):
            yield op(
                "ConvTranspose", X, numbers(4, 2, 4, 4), numbers(2 * group), group=group, **settings
            )
    yield op("ConvTranspose", X, numbers(4, 3, 2, 2), group=2, strides=[2, 2])
    corner = op("Reshape", op("Slice", X, [0, 0], [4, 4], [2, 3]), [-1, 4, 4, 4])
    yield op("ConvTranspose", corner, numbers(4, 2, 3, 3), strides=[2, 2], output_shape=[8, 10])
    yield op("ConvTranspose", LINE, numbers(4, 2, 3), strides=[2], pads=[1, 0])
    yield op("ConvTranspose", CUBE, numbers(4, 2, 2, 3, 2), strides=[2, 1, 2])


def pools():
    for settings in (
        {"kernel_shape": [2, 2], "strides": [2, 2], "ceil_mode": 1},
        {"kernel_shape": [3, 3], "strides": [2, 2], "ceil_mode": 1},
        {"kernel_shape": [3, 2], "strides": [3, 2], "pads": [1, 1, 1, 1], "ceil_mode": 1},
        {"kernel_shape": [3, 3], "pads": [1, 1, 1, 1]},
        {"kernel_shape": [3, 4], "strides": [2, 1], "pads": [2, 0, 1, 3]},
        {"kernel_shape": [3, 2], "strides": [2, 2], "auto_pad": "SAME_UPPER"},
        {"kernel_shape": [3, 2], "strides": [2, 2], "auto_pad": "SAME_LOWER"},
        {"kernel_shape": [2, 3], "dilations": [2, 2], "pads": [1, 0, 1, 2]},
    ):
        yield op("MaxPool", X, **settings)
        yield from (op("AveragePool", X, count_include_pad=n, **settings) for n in (0, 1))
    yield op("MaxPool", op("Relu", X), kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1])
    yield op("MaxPool", STEPPED, kernel_shape=[3, 2], strides=[2, 2], pads=[1, 0, 1, 1], outputs=2)
    for name in ("MaxPool", "AveragePool"):
        yield op(name, LINE, kernel_shape=[3], strides=[2], pads=[1, 1])
        yield op(name, CUBE, kernel_shape=[2, 3, 2], strides=[2, 1, 2], pads=[0, 1, 0, 1, 1, 0])
        yield from (op(f"Global{name}", x) for x in (X, LINE))


def products_and_norms():
    yield op("Gemm", "rows", numbers(3, 6), numbers(3), transB=1)
    yield op("Gemm", "rows", numbers(6, 3), numbers(1, 1), alpha=0.5, beta=2.0)
    yield op("Gemm", "rows", "rows", transA=1)
    corner = op("Reshape", op("Slice", X, [0, 0], [2, 3], [2, 3]), [-1, 4, 2, 3])
    yield op("Gemm", op("Flatten", op("Conv", corner, numbers(4, 4, 1, 1))), numbers(24, 5))
    last = op("Transpose", X, perm=[0, 2, 3, 1])
    yield op("MatMul", last, numbers(4, 3))
    yield op("MatMul", op("Transpose", X, perm=[0, 3, 2, 1]), numbers(4, 3))
    yield op("MatMul", X, op("Transpose", X, perm=[0, 1, 3, 2]))
    yield op("MatMul", numbers(3, 4), LINE)
    yield from (op("MatMul", last, numbers(4)), op("MatMul", numbers(4), LINE))
    yield op("Einsum", LINE, numbers(4, 3), equation="ncw,cd->nwd")
    scale, bias = numbers(4), numbers(4)
    for x in (X, LINE, op("GlobalMaxPool", "image")):
        yield op("BatchNormalization", x, scale, bias, numbers(4), numbers(4) + 1.5, epsilon=0.1)
    yield op("InstanceNormalization", X, scale, bias)
    yield op("GroupNormalization", X, scale, bias, num_groups=2)
    yield op("LayerNormalization", last, scale, bias, outputs=3)
    yield op("LayerNormalization", corner, numbers(4, 2, 3), axis=1)
    yield from (op("LpNormalization", STEPPED, axis=1, p=p) for p in (1, 2))
    yield op("LRN", X, size=3, alpha=0.5, beta=0.6, bias=2.0)
    yield from (op(name, X, axis=a) for name in ("Softmax", "LogSoftmax") for a in (1, -1, 0))


def reductions():
    for name in "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare".split():  # noqa: SIM905
        yield op(f"Reduce{name}", POSITIVE, [1, -1], keepdims=0)
    yield from (op("ReduceSum", X, [2]), op("ReduceMean", X), op("ReduceMax", X, keepdims=0))
    yield op("ReduceSum", X, noop_with_empty_axes=1)
    for name, last in product(("ArgMax", "ArgMin"), (0, 1)):
        yield op(name, STEPPED, axis=1 + last, keepdims=last, select_last_index=last)
    yield from (op("TopK", STEPPED, [3], axis=1 + n, largest=n, outputs=2) for n in (0, 1))
    yield from (op("CumSum", X, 2), op("CumSum", X, -3, exclusive=1, reverse=1))


def shapes():
    yield from (SHAPE, op("Shape", X, start=1, end=-1), op("Size", X))
    for target in ([0, -1], [-1], [0, 2, 2, -1], [0, 4, -1], [-1, 2], [0, 0, 0, 1, -1, 1]):
        yield op("Reshape", X, target)
    groups = op("Reshape", X, joined(BATCH, [2, 2], HEIGHT, WIDTH))
    yield op("Reshape", op("Transpose", groups, perm=[0, 2, 1, 3, 4]), SHAPE)
    yield op("Reshape", X, joined(op("Mul", BATCH, [2]), [2], op("Mul", HEIGHT, WIDTH)))
    yield op("Reshape", X, joined(BATCH, [4], WIDTH, HEIGHT))
    yield op("Reshape", X, op("Where", op("Equal", SHAPE, 4), 0, SHAPE))
    yield op("Div", op("Sub", op("Min", SHAPE, 8), 11), 2)
    yield from (op("Flatten", X, axis=axis) for axis in (0, 1, 2, -1, 4))
    yield from (op("Transpose", X), op("Transpose", X, perm=[0, 2, 3, 1]))
    yield op("Squeeze", op("Unsqueeze", X, [-1, 2]), [2])
    yield op("Squeeze", op("ReduceMean", X, [0, 2, 3]))
    yield op("Expand", op("GlobalMaxPool", X), SHAPE)
    yield op("Expand", X, [2, 1, 1, 1, 1])
    yield op("Expand", numbers(1, 1, 3), joined(BATCH, [2, 1]))
    yield op("ConstantOfShape", SHAPE, value=onnx.numpy_helper.from_array(np.int32([7])))
    yield op("Range", 1, op("Gather", SHAPE, 2), 2)
    yield op("Range", 0.5, op("Cast", op("Size", LINE), to=onnx.TensorProto.FLOAT), 1.5)
    even = op("Slice", X, [0, 0], [6, 4], [2, 3])
    yield op("SpaceToDepth", even, blocksize=2)
    tiled = op("Concat", X, POSITIVE, "image", axis=1)
    yield from (op("DepthToSpace", tiled, blocksize=2, mode=mode) for mode in ("DCR", "CRD"))


def slices():
    yield op("Concat", "image", X, axis=-2)
    yield op("Split", X, axis=1, num_outputs=2, outputs=2)
    yield op("Split", X, axis=2, num_outputs=3, outputs=3)
    yield op("Split", X, joined([2], op("Sub", WIDTH, 2)), axis=3, outputs=2)
    yield op("Slice", X, [1, -5], [LAST, -1], [1, 3])
    yield op("Slice", X, [-1, 100], [-LAST - 1, 1], [2, 3], [-1, -2])
    yield op("Slice", X, [0, 1], [1, 100])
    yield op("Slice", X, [1], op("Div", HEIGHT, 2), [2])
    yield op("Tile", X, [1, 2, 1, 3])
    for mode in ("constant", "reflect", "edge", "wrap"):
        yield op("Pad", X, [0, 0, 1, 2, 0, 0, 3, 0], mode=mode)
    yield op("Pad", X, [-1, 2, 1, -2], 1.5, [1, -1])
    yield op("Pad", X, joined([0] * 7, op("Div", WIDTH, 3)), op("ReduceMax", X, keepdims=0))
    yield from (op("Trilu", X), op("Trilu", X, -1, upper=0))


def indices():
    places = op("Sub", op("ArgMax", X, axis=1), 2)
    yield from (op("Gather", X, at, axis=2) for at in (1, -1, [3, -2, 0], [[1, 2], [0, 0]]))
    yield op("Gather", numbers(4, 3), places)
    yield op("GatherElements", X, places, axis=1)
    yield op("GatherND", X, [[0, -1], [0, 2]])
    yield op(
        "GatherND", LINE, op("ArgMax", op("Transpose", LINE, perm=[0, 2, 1]), axis=2), batch_dims=1
    )
    updates = op("ReduceMin", X, [1])
    yield op("ScatterElements", X, places, updates, axis=1)
    for reduction in ("none", "add", "mul", "max", "min"):
        yield op(
            "ScatterElements", "rows", [[1, -2, 1]], numbers(1, 3), axis=1, reduction=reduction
        )
    yield op(
        "ScatterND",
        op("Transpose", "rows"),
        [[4], [0]],
        op("Transpose", op("Gather", "rows", [1, 2], axis=1)),
    )
    yield op("NonZero", ABOVE)
    yield op("GatherND", X, op("Transpose", op("NonZero", op("Greater", X, 5.0))))
    yield op("Compress", X, op("Greater", op("ReduceMean", X, [0, 1, 3], keepdims=0), 0.0), axis=2)
    yield op("Compress", X, [False, True, True])


def resizes():
    coordinates = ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")
    for mode, where in product(("nearest", "linear"), coordinates):
        settings = {"mode": mode, "coordinate_transformation_mode": where}
        yield op("Resize", X, None, [1.0, 1.0, 2.0, 3.0], **settings)
        yield op("Resize", X, None, [1.0, 1.0, 1.7, 0.6], **settings)
        yield op("Resize", X, None, None, joined(BATCH, [4, 13, 1]), **settings)
    for rounding in ("floor", "ceil", "round_prefer_ceil"):
        where = {"coordinate_transformation_mode": "asymmetric"}
        yield op("Resize", X, None, [2.0, 2.0], axes=[2, 3], nearest_mode=rounding, **where)
    symmetric = {"coordinate_transformation_mode": "half_pixel_symmetric"}
    yield op("Resize", X, None, [1.0, 1.0, 1.7, 0.6], mode="linear", **symmetric)
    yield op("Resize", X, None, [1.0, 1.0, 2.0, 0.7], mode="cubic")
    yield op(
        "Resize", X, None, [1.0, 1.0, 2.0, 1.0], mode="cubic", cubic_coeff_a=-0.5, exclude_outside=1
    )
    yield op("Resize", LINE, None, [1.0, 1.0, 2.0])
    yield op("Resize", CUBE, None, [1.0, 1.0, 2.0, 1.5, 2.0], mode="linear")


def loops():
    body = onnx.parser.parse_graph(
        """step (float[6] total, float[6] row) => (float[6] next, float[6] seen) {
            peak = ReduceMax<keepdims=0>(rows)
            scaled = Mul(total, peak)
            next = Add(scaled, row)
            seen = Tanh(next)
        }"""
    )
    yield op("Scan", numbers(6), "rows", body=body, num_scan_inputs=1, outputs=2)
    yield op("NonMaxSuppression", "boxes", "scores", [5], [0.3], [0.1])
    yield op("NonMaxSuppression", "boxes", "scores", [LAST], [0.2], center_point_box=1)
    yield op("NonMaxSuppression", "boxes", "scores", [3], [0.0], [2.0])
    regions = [[0, 1, 1, 9, 13], [0, -3, 5, 40, 5], [0, 30, 30, 35, 35]]
    yield op("MaxRoiPool", X, np.float32(regions), pooled_shape=[2, 3], spatial_scale=0.5)


def newest():
    yield op("Swish", X, alpha=1.5)
    yield op("RMSNormalization", "rows", numbers(6))


FAMILIES = [
    elementwise,
    convolutions,
    transposed_convolutions,
    pools,
    products_and_norms,
    reductions,
    shapes,
    slices,
    indices,
    resizes,
    loops,
    newest,
]


@pytest.mark.parametrize("free", [False, pytest.param(True, marks=pytest.mark.large)])
@pytest.mark.parametrize("family", FAMILIES)
def test_ops_equal_onnxruntimes(ob, family, free, tmp_path):
    samples = [sample(2, 9, 8), sample(1, 8, 7), sample(3, 7, 12)][: 3 if free else 1]
    inputs, opset = FREE if free else samples[0], 24 if family is newest else 21
    assert_translated(ob, write(tmp_path / "ops.onnx", family(), inputs, opset), *samples)
