"""Functions, decompositions, narrow types and Resize, in both importers, against onnxruntime."""

from itertools import product

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx import TensorProto

from tests.pytorch.onnx_models import assert_close, in_onnxruntime, noise, written
from tests.support import fails
from tests.tensorflow.onnx.graphs import (
    assert_same,
    assert_translated,
    onnxruntime_results,
    op,
    write,
)

INPUTS = {"x": ("n", 4, "h", "w"), "rows": ("n", 6)}
SHAPE = op("Shape", "x")


def sample(batch, height, width):
    return {"x": noise("x", batch, 4, height, width), "rows": noise("rows", batch, 6)}


def channels(count):
    return op("Gather", "x", np.arange(count) % 4, axis=1)


def functions():
    yield op("Attention", "x", op("Neg", "x"), op("Abs", "x"))
    yield op("Attention", "x", channels(2), channels(2), is_causal=1, softcap=2.0)
    labels = op("ArgMin", "x", axis=1, keepdims=0)
    yield op("SoftmaxCrossEntropyLoss", "x", labels, np.float32([1, 2, 3, 4]), outputs=2)
    yield op("MeanVarianceNormalization", "x")
    yield op("Shrink", "x", bias=0.2)
    yield op("CenterCropPad", "x", [4, 11], axes=[2, 3])


def indices():
    yield op("Hardmax", "x", axis=1)
    yield op("OneHot", op("Sub", op("ArgMax", "rows", axis=1), 3), 6, [-1.0, 2.0], axis=1)
    yield op("ReduceSum", "x", [1, -3, 2], keepdims=0)
    yield op("EyeLike", "rows", k=1)
    lengths = op(
        "Add", op("ArgMax", op("Gather", "rows", [0, 1, 2, 3], axis=1), axis=1, keepdims=0), 1
    )
    yield op("ReverseSequence", "x", lengths, batch_axis=0, time_axis=1)
    yield op("TensorScatter", "x", op("Neg", op("Gather", "x", [0, 1], axis=2)), lengths)
    size = op("Gather", SHAPE, [2, 3])
    columns = op("Reshape", channels(18), [0, 0, -1])
    yield op("Col2Im", columns, size, [3, 3], pads=[1, 1, 1, 1])
    yield op("LpPool", "x", kernel_shape=[3, 2], strides=[2, 2], pads=[1, 0, 1, 1], p=3)
    yield op("LpPool", "x", kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1)
    yield op("Slice", "x", [-99], [-999], [3], [-1])
    yield op("ConvTranspose", "x", noise("w", 4, 2, 3, 3), strides=[2, 2], output_shape=[14, 17])
    yield op("Pad", "x", op("Sub", op("Concat", SHAPE, SHAPE, axis=0), [1, 4, 8, 6] * 2), 0.5)


def sampling():
    grid = op("Transpose", channels(2), perm=[0, 2, 3, 1])
    for mode, padding in product(("linear", "nearest", "cubic"), ("zeros", "border", "reflection")):
        corners = len(mode + padding) % 2
        yield op("GridSample", "x", grid, mode=mode, padding_mode=padding, align_corners=corners)
    regions = np.float32([[0, 1, 9, 13], [-3, 5, 40, 5.5], [30, 30, 35, 35], [2, 2, 5, 7]])
    for mode, ratio in (("avg", 0), ("avg", 2), ("max", 0)):
        settings = {"output_height": 2, "output_width": 3, "spatial_scale": 0.5}
        yield op("RoiAlign", "x", regions, [0] * 4, mode=mode, sampling_ratio=ratio, **settings)
    weights, bias = noise("weights", 6, 2, 3, 1), noise("bias", 6)
    settings = {"group": 2, "offset_group": 2, "pads": [1, 0, 1, 0]}
    yield op("DeformConv", "x", weights, channels(12), bias, channels(6), **settings)


def resizes():
    for mode in ("linear", "cubic"):
        yield op("Resize", "x", None, [1.0, 1.0, 0.4, 1.5], mode=mode, antialias=1)
    for policy in ("not_larger", "not_smaller"):
        settings = {"axes": [2, 3], "mode": "linear", "keep_aspect_ratio_policy": policy}
        yield op("Resize", "x", None, None, [5, 13], **settings)
    corners = {"coordinate_transformation_mode": "align_corners", "mode": "cubic"}
    yield op("Resize", op("ReduceMax", "rows"), None, None, op("Gather", SHAPE, [2, 3]), **corners)
    ties = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "round_prefer_ceil"}
    yield op("Resize", "x", None, None, [8, 14], axes=[2, 3], **ties)
    crop = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 3.0}
    yield op("Resize", "x", [0.1, -0.3, 0.8, 1.1], None, [4, 5], axes=[2, 3], mode="linear", **crop)


def elementwise():
    small = op("Tanh", op("Mul", "x", 0.5))
    yield from (op(name, small) for name in ("Acos", "Asin", "Atanh", "Tan"))
    yield from (op(name, "x") for name in ("Asinh", "Atan", "Cosh", "Sinh"))
    yield op("Acosh", op("Add", op("Abs", "x"), 1.0))
    yield from (op(name, op("Mul", "x", 9.0)) for name in ("Mish", "Softplus"))
    yield op("IsInf", op("Exp", op("Mul", "x", 100.0)))
    yield op("LogSoftmax", op("Mul", "x", 9.0), axis=1)
    for kind in (TensorProto.UINT8, TensorProto.INT16, TensorProto.UINT32):
        whole = op("Cast", op("Mul", op("Abs", "x"), 50.0), to=kind)
        doubled = op("Add", whole, whole)
        yield from (doubled, op("Less", doubled, whole), op("Mul", doubled, whole))


@pytest.mark.large
@pytest.mark.parametrize("family", [functions, indices, sampling, resizes, elementwise])
def test_ops_with_dynamic_axes_equal_onnxruntimes(ob, family, tmp_path):
    path = write(tmp_path / "ops.onnx", family(), INPUTS, 20 if family is sampling else 24)
    samples = [sample(2, 9, 8), sample(1, 7, 12)]
    model = ob.pytorch.load(path, verify=False)
    for each in samples:
        feeds = {spec.name: each[spec.name] for spec in model.inputs}
        assert_same(model.run(feeds), onnxruntime_results(path, each), "PyTorch")
    assert_translated(ob, path, *samples)


@pytest.fixture(params=["pytorch", "tensorflow"])
def importer(request, ob):
    return getattr(ob, request.param)


def test_functions_expand_inside_functions_and_subgraphs(importer):
    model = onnx.parser.parse_model(
        """<ir_version: 9, opset_import: ["": 18, "ours": 1]>
        g (float[3, 4] x) => (float[3, 4] y) {
            first = ReduceMax<keepdims = 0>(x)
            last, y = Scan(first, x) <num_scan_inputs = 1, body = s (h, row) => (n, r) {
                r = ours.Mark<gap = 0.3>(row, h)
                n = Neg(h)
            }>
        }
        <domain: "ours", opset_import: ["": 18]>
        Mark <gap> (row, h) => (r) {
            shrunk = Shrink<lambd: float = @gap>(row)
            marks = Hardmax(row)
            r = Sum(shrunk, marks, h)
        }"""
    ).SerializeToString()
    x = noise("x", 3, 4)
    assert_close(importer.load(model).run(x).values(), in_onnxruntime(model, x))


def test_uint64_keeps_its_order_past_the_sign_bit(importer):
    model = onnx.parser.parse_model(
        """<ir_version: 9, opset_import: ["": 18]>
        g (uint64[3] a, uint64[3] b) => (bool[3] less, uint64[3] most, uint64[3] half) {
            less = Less(a, b)
            most = Max(a, b)
            half = BitShift<direction = "RIGHT">(a, b)
        }"""
    ).SerializeToString()
    a, b = np.uint64([2**64 - 1, 2**63, 5]), np.uint64([1, 0, 2**63 + 1])
    got = importer.load(model, verify=False).run({"a": a, "b": b})
    assert got["less"].tolist() == [False, False, True]
    assert got["most"].tolist() == [2**64 - 1, 2**63, 2**63 + 1]
    assert got["half"].tolist() == [2**63 - 1, 2**63, 0]


def test_a_float8_output_is_verified_as_numbers(importer):
    file = written("y = Cast <to = 17> (x)", {"x": (3,)}, opset=19)
    model = importer.load(file)
    assert not model.verification.not_verified
    assert model.run(np.float32([1, 1e6, -1e6]))["y"].astype(float).tolist() == [1, 448, -448]


def test_ops_attributes_types_and_ports_are_refused_together(importer):
    body = (
        'a = acme.Frob(x) b = Pad <mode = "mirror"> (x, pads) y = Cast <to = 22> (x) '
        "s = SplitToSequence(x)"
    )
    named = (
        r"acme.Frob .*Pad with mode=mirror .*Cast on int4 .*the output 's', which is of sequence"
    )
    with fails("UNSUPPORTED", named):
        importer.load(written(body, {"x": (2,)}, "a b y s", 21, pads=[1, 1]))


def test_an_old_opset_names_all_that_is_unsupported_too(importer):
    body = "a = acme.Frob(x) b = ImageScaler(a) c = Unsqueeze <axes = [0]> (b) y = Multinomial(c)"
    with fails("UNSUPPORTED", r"acme.Frob .*; ImageScaler .*; Multinomial"):
        importer.load(written(body, {"x": (2,)}, opset=11))


def test_tensorflows_own_exceptions_stay_in_the_log(ob):
    file = written("y = Concat <axis = 0> (x, z)", {"x": (2, 3), "z": (2, 4)})
    with fails("UNSUPPORTED", r"with the inputs float32\[2, 3\], float32\[2, 4\]; check that"):
        ob.tensorflow.load(file)


def test_gradients_pass_through_an_expanded_op(ob):
    file = written(
        "q = MatMul(x, w) y = Attention(q, q, x)", {"x": (1, 2, 3, 4)}, opset=23, w=(4, 4)
    )
    model, x = ob.pytorch.load(file), noise("x", 1, 2, 3, 4)
    before = model.run(x)["y"]
    given = ob.pytorch.place(x, requires_grad=True)
    ob.pytorch.backward(model.forward({"x": given})["y"], np.ones_like(before))
    step = noise("step", *x.shape) * 1e-2
    ahead, behind = (in_onnxruntime(file, x + each)[0].sum() for each in (step, -step))
    assert (ob.pytorch.grad(given) * step).sum() == pytest.approx((ahead - behind) / 2, rel=0.05)
