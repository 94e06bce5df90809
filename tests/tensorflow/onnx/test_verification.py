"""What both importers are checked against, and on what."""

import math

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
from numpy.testing import assert_allclose

from outboard import ConversionWarning
from outboard.v1.verification_pb2 import VerifyOptions
from outboard_workers.core.runtime.verification import Verifier
from outboard_workers.interchange import reading
from outboard_workers.interchange.reference import Reference
from outboard_workers.interchange.traits import traits_of
from outboard_workers.pytorch.onnx.origin import Origin
from tests.support import fails

WORKERS = pytest.mark.parametrize("name", ["pytorch", "tensorflow"])
RANDOM = np.random.default_rng(0)
# onnxruntime rounds a sigmoid its own way. Magnified, that stands for a wrong translation.
WRONG = "{far = Constant<value_float=3e7>() w = Sin(x) a = Sigmoid(w) b = Mul(a, far) r = Sin(b)}"
RIGHT = "{r = Neg(x)}"


@pytest.fixture
def write(tmp_path):
    def written(text, opset=17, **weights):
        model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : {opset}]> g {text}')
        arrays = (onnx.numpy_helper.from_array(np.asarray(a), n) for n, a in weights.items())
        model.graph.initializer.extend(arrays)
        onnx.save(model, tmp_path / "model.onnx")
        return tmp_path / "model.onnx"

    return written


def branching(condition, then, otherwise):
    return f"""(float[1, 999] x, int64 rate) => (float[1, 999] y) {{
        s = ReduceMean<keepdims=0>(x) k = Constant<value_int=16000>() f = Constant<value_float=9.>()
        c = {condition} y = If<then_branch = t () => (float[1, 999] r) {then},
            else_branch = e () => (float[1, 999] r) {otherwise}>(c) }}"""


@WORKERS
@pytest.mark.parametrize("condition", ["Greater(s, f)", "Equal(rate, k)"])
def test_a_fault_in_the_rarer_branch_is_found(ob, write, name, condition):
    load = getattr(ob, name).load
    assert load(write(branching(condition, RIGHT, RIGHT))).verification.difference == 0
    with fails("CONVERSION_DIVERGED", "output 'y' differs"):
        load(write(branching(condition, WRONG, RIGHT)))


def test_samples_that_miss_a_branch_get_a_warning(ob, write):
    sample = {"x": np.ones((1, 999), np.float32), "rate": np.int64(8000)}
    with pytest.warns(ConversionWarning, match="only one branch of 'y'"):
        ob.pytorch.load(write(branching("Equal(rate, k)", RIGHT, RIGHT)), samples=[sample])


@pytest.mark.parametrize("new_head", [False, True])
def test_a_wrong_upgrade_is_found(write, new_head):
    """Before opset 13, a Softmax covers all the axes from its own on."""
    text = "(float[1, 3, 4] x) => (float[1, 3, 4] y) { y = Softmax<axis=1>(x) }"
    given, wrong = (reading.read(write(text, opset), upgrade=False) for opset in (11, 17))
    origin = Origin(given, wrong, wrong if new_head else None)
    verifier = Verifier(VerifyOptions(), given.input_specs, None)
    with fails("CONVERSION_DIVERGED", "more than rounding explains"):
        origin.check(verifier, wrong, Reference(wrong).run, lambda *_: ())


@WORKERS
def test_an_opset_that_onnxruntime_cannot_run_is_said(ob, write, name):
    path = write("(float[2] x) => (float[2] y) { y = Add(x, x) }", 6)
    with pytest.warns(ConversionWarning, match="the upgrade to opset 17 is not verified"):
        assert getattr(ob, name).load(path).verification.difference == 0


def test_a_graph_tells_its_tables_and_its_precision(write):
    def traits(body, **weights):
        text = f"(int64[1, 4] ids) => (float[1, 4] y) {{ {body} }}"
        return traits_of(reading.read(write(text, **weights)))

    half = np.ones(50, np.float16)
    widened = traits("i = Cast<to=6>(ids) w = Cast<to=1>(t) y = Gather(w, i)", t=half)
    assert (widened.tables, widened.tolerance) == ({"ids": 50}, 1e-4)
    assert traits("h = Gather(t, ids) y = Cast<to=1>(h)", t=half).tolerance == 1e-2
    rounded = "x = Cast<to=1>(ids) q = QuantizeLinear(x, s) y = DequantizeLinear(q, s)"
    assert traits(rounded, s=np.float32(2)).tolerance == math.inf


@WORKERS
def test_a_sigmoid_near_zero_is_accepted(ob, write, name):
    path = write(
        "(float[1, 64] x) => (float[1, 64] y) { a = Sub(x, b) y = Sigmoid(a) }", b=np.float32(13)
    )
    assert 0 < getattr(ob, name).load(path).verification.outputs["y"].max_absolute < 1e-6


@WORKERS
def test_a_float16_model_converts_and_keeps_its_types(ob, write, name, tmp_path):
    path = write(
        """(float16[N, 256, 4, 4] x) => (float16[N, 3] y) { c = Conv(x, k) t = Tanh(c)
        f = Flatten(t) y = Gemm(f, w) }""",
        k=RANDOM.normal(0, 0.02, (8, 256, 3, 3)).astype(np.float16),
        w=RANDOM.normal(0, 1, (32, 3)).astype(np.float16),
    )
    x = RANDOM.normal(size=(3, 256, 4, 4)).astype(np.float16)
    (wanted,) = onnxruntime.InferenceSession(path).run(None, {"x": x})
    model = getattr(ob, name).load(path)
    assert model.verification.tolerance == 1e-2
    if name == "tensorflow":
        assert model.to_tflite(tmp_path / "half.tflite").verification.tolerance == 1e-2
        model = ob.tflite.load(tmp_path / "half.tflite")
    assert_allclose(model.run(x)["y"], wanted, atol=3e-2, strict=True)
