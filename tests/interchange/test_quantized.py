"""Files that onnxruntime's quantizer wrote, in both importers."""

from functools import partial

import ml_dtypes
import numpy as np
import onnx
import pytest
import torch
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

from tests.interchange.imported import assert_imported
from tests.pytorch.onnx_models import noise, traced, written
from tests.support import fails

IMAGES = [{"x": noise(f"x{at}", 2, 3, 8, 8)} for at in range(8)]


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first = torch.nn.Conv2d(3, 8, 3, padding=1)
        self.depthwise = torch.nn.Conv2d(8, 8, 3, padding=1, groups=8)
        self.hidden, self.head = torch.nn.Linear(16, 12, bias=False), torch.nn.Linear(12, 6)

    def forward(self, x):
        x = torch.max_pool2d(self.first(x).relu(), 2)
        y = torch.nn.functional.leaky_relu(self.depthwise(x), 0.1)
        x = torch.nn.functional.avg_pool2d(torch.cat([x + y, x * y.sigmoid()], 1), 2)
        scores = self.head(self.hidden(torch.nn.functional.adaptive_avg_pool2d(x, 1).flatten(1)))
        return x, scores, scores.softmax(1)


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self._samples = iter(IMAGES)

    def get_next(self):
        return next(self._samples, None)


def within_a_few_steps(got, wanted, side, steps=4):
    """A sum that rounds the other way moves a result by a step, which is 1/255 of its range."""
    for name, array in wanted.items():
        assert (got[name].shape, got[name].dtype) == (array.shape, array.dtype), side
        step = (array.max() - min(array.min(), 0)) / 255
        np.testing.assert_allclose(
            got[name], array, rtol=0, atol=max(steps * step, 0.008), err_msg=side
        )


def ops_of(path):
    return {node.op_type for node in onnx.load(path).graph.node}


@pytest.mark.large
@pytest.mark.parametrize(
    ("form", "activations", "per_channel", "opset"),
    [
        (QuantFormat.QDQ, QuantType.QInt8, True, 17),
        (QuantFormat.QDQ, QuantType.QUInt8, False, 11),
        (QuantFormat.QDQ, QuantType.QInt16, True, 21),
        (QuantFormat.QOperator, QuantType.QUInt8, True, 12),
        (QuantFormat.QOperator, QuantType.QInt8, False, 17),
    ],
)
def test_static_quantization(ob, tmp_path, form, activations, per_channel, opset):
    source, path = tmp_path / "float.onnx", tmp_path / "int8.onnx"
    source.write_bytes(traced(Net(), torch.zeros(2, 3, 8, 8), opset_version=min(opset, 20)))
    options = {"activation_type": activations, "per_channel": per_channel, "reduce_range": True}
    quantization.quantize_static(source, path, Calibration(), form, **options)
    assert ("QLinearAdd" in ops_of(path)) == (form == QuantFormat.QOperator)
    assert_imported(ob, tmp_path, path, *IMAGES[:2], check=within_a_few_steps)
    assert len(ob.tflite.load(tmp_path / "model.tflite").partition(delegate="xnnpack").subsets) == 1


class Reader(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.features = torch.nn.Conv2d(3, 1, 3, padding=1)
        self.lstm, self.head = torch.nn.LSTM(8, 6, bidirectional=True), torch.nn.Linear(12, 4)

    def forward(self, x):
        return self.head(self.lstm(self.features(x)[:, 0])[0])


@pytest.mark.large
@pytest.mark.parametrize("per_channel", [False, True])
def test_dynamic_quantization(ob, tmp_path, per_channel):
    source, path = tmp_path / "float.onnx", tmp_path / "int8.onnx"
    source.write_bytes(traced(Reader(), torch.zeros(2, 3, 8, 8)))
    options = {"weight_type": QuantType.QUInt8, "per_channel": per_channel}
    quantization.quantize_dynamic(source, path, **options)
    assert {"ConvInteger", "DynamicQuantizeLSTM", "MatMulInteger"} <= ops_of(path)
    # onnxruntime also rounds the hidden state at each step, which moves it from the float model.
    assert_imported(ob, tmp_path, path, IMAGES[0], check=partial(within_a_few_steps, steps=25))


def test_rounding_saturation_and_long_sums_are_exact(ob, tmp_path):
    body = """
        q = QuantizeLinear(x, half, zero) y = DequantizeLinear(q, half, zero)
        rows = QuantizeLinear<axis=0>(x, scales) fitted, scale, point = DynamicQuantizeLinear(x)
        long = Tile(rows, times) sums = MatMulInteger(long, w, "", offset)
        blocks = DequantizeLinear<axis=1, block_size=4>(packed, steps) z = Add(x, blocks)
    """
    arrays = {
        "half": 0.5,
        "zero": np.int8(3),
        "scales": [0.01, 2.0],
        "times": [1, 300],
        "w": np.full((1800, 2), 254, np.uint8),
        "offset": np.uint8(1),
        "steps": (2, 2),
        "packed": np.arange(-6, 6).reshape(2, 6).astype(ml_dtypes.int4),
    }
    model = written(body, {"x": (2, 6)}, "q y rows fitted scale point sums z", 21, **arrays)
    ties = np.float32([[0.25, 0.75, 1.25, 90, 2.31, 3], [1, 3, 5, -0.25, -0.75, -90]])

    def exactly(got, wanted, side):
        for name, array in wanted.items():
            exact = array.dtype.kind != "f"
            np.testing.assert_allclose(
                got[name], array, 0 if exact else 1e-6, strict=True, err_msg=side
            )

    assert_imported(ob, tmp_path, model, {"x": ties}, {"x": 0 * ties}, check=exactly)


@pytest.mark.parametrize("kind", ["pytorch", "tensorflow"])
def test_computing_in_four_bits_is_refused_by_name(ob, kind):
    body = "q = QuantizeLinear<output_dtype=22>(x, s) y = DequantizeLinear(q, s)"
    with fails("UNSUPPORTED", "QuantizeLinear of int4"):
        getattr(ob, kind).load(written(body, {"x": (2,)}, opset=21, s=0.5))
