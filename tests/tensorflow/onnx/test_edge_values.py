"""Where a framework's own op means something else than ONNX's. Both importers must mean ONNX's."""

from itertools import product

import numpy as np
import onnx.parser
import pytest
from onnx.reference import ReferenceEvaluator

from tests.support import fails
from tests.tensorflow.onnx.graphs import assert_translated, op, write

LARGE = np.float16([[[[300, 250]], [[-400, 11]], [[90, 700]]]])
STEPS = np.arange(16, dtype=np.float32).reshape(1, 2, 2, 4)


def model_of(nodes, x, opset):
    kind = {"float16": "float16", "float32": "float"}[x.dtype.name]
    return onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : {opset}]>'
        f"g ({kind}{list(x.shape)} x) => ({kind}[] y) {{ {nodes} }}"
    )


def pad(mode, before, after):
    pads = f"p = Constant<value_ints=[0, 0, 0, {before}, 0, 0, 0, {after}]>()"
    return f'{pads} y = Pad<mode="{mode}">(x, p)'


@pytest.fixture(params=["pytorch", "tensorflow"])
def worker(ob, request):
    return getattr(ob, request.param)


@pytest.mark.parametrize(
    ("nodes", "wanted"),
    [
        ("y = LRN<size=1>(x)", lambda x: x / (1 + 1e-4 * x**2) ** 0.75),
        ("y = ReduceL2(x)", np.linalg.norm),
        ("y = ReduceLogSumExp(x)", lambda x: np.log(np.exp(x).sum())),
        ("y = LpNormalization<axis=1>(x)", lambda x: x / np.linalg.norm(x, axis=1)),
    ],
)
def test_float16_does_not_overflow_on_the_way(worker, nodes, wanted):
    y = worker.load(model_of(nodes, LARGE, 17).SerializeToString(), verify=False).run(LARGE)["y"]
    assert y.dtype == np.float16
    np.testing.assert_allclose(y, wanted(LARGE.astype(float)), rtol=2e-3)


@pytest.mark.parametrize(
    ("nodes", "wanted"),
    [
        (pad("wrap", -1, 2), [1, 2, 3, 1, 2]),
        (pad("wrap", 3, -2), [1, 0, 1, 0, 1]),
        (pad("edge", -1, 2), [1, 2, 3, 3, 3]),
    ],
)
def test_a_negative_pad_crops_first(worker, nodes, wanted):
    model = worker.load(model_of(nodes, STEPS, 19).SerializeToString(), verify=False)
    assert model.run(STEPS)["y"][0, 0, 0].tolist() == wanted


@pytest.mark.parametrize(
    ("nodes", "x", "opset"),
    [
        ("a = Cast<to=17>(x) y = Cast<to=1>(a)", np.float32([1, 1e6, -500]), 19),
        ("a = Cast<to=19>(x) y = Cast<to=1>(a)", np.float32([1, 1e6, -np.inf]), 19),
        ("a = Cast<to=19, saturate=0>(x) y = Cast<to=1>(a)", np.float32([1, 1e6]), 19),
        ("a = Cast<to=17, saturate=0>(x) y = Cast<to=1>(a)", np.float32([1, 1e6]), 19),
        ('y = SpaceToDepth<blocksize=2, mode="CRD">(x)', STEPS, 28),
        ('y = SpaceToDepth<blocksize=2, mode="DCR">(x)', STEPS, 28),
    ],
)
def test_attributes_are_honoured(worker, nodes, x, opset):
    model = model_of(nodes, x, opset)
    got = worker.load(model.SerializeToString(), verify=False).run(x)["y"]
    np.testing.assert_array_equal(got, ReferenceEvaluator(model).run(None, {"x": x})[0])


def test_a_cast_that_pytorch_would_round_wrongly_is_refused(ob):
    model = model_of("a = Cast<to=24>(x) y = Cast<to=1>(a)", STEPS, 24).SerializeToString()
    with fails("UNSUPPORTED", "float8_e8m0fnu"):
        ob.pytorch.load(model).run(STEPS)


@pytest.mark.large
def test_each_sign_of_infinity_is_told_apart_in_tflite(ob, tmp_path):
    sample = {"x": np.float32([-np.inf, -3e38, 0, np.nan, 3e38, np.inf])}
    signs = product((0, 1), repeat=2)
    calls = [op("IsInf", "x", detect_negative=a, detect_positive=b) for a, b in signs]
    assert_translated(ob, write(tmp_path / "net.onnx", calls, sample), sample)


def test_a_sequence_passes_through_identity(worker):
    nodes = "n = Neg(x) s = SequenceConstruct(x, n) t = Identity(s) i = Constant<value_int=1>()"
    model = model_of(f"{nodes} y = SequenceAt(t, i)", STEPS, 17)
    np.testing.assert_array_equal(worker.load(model.SerializeToString()).run(STEPS)["y"], -STEPS)
