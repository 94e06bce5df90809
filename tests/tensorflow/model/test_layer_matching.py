"""Each layer of a TFLite file is compared with the node of its source that has the same value."""

import numpy as np
import pytest

from outboard_workers.tensorflow.to_tflite.layer_matching import side_by_side
from tests.tensorflow.onnx.graphs import numbers, op, write


@pytest.mark.large
def test_no_layer_of_a_right_conversion_differs_whatever_was_fused(ob, tmp_path):
    def conv(x, name):
        return op("Conv", x, numbers(4, 4, 1, 1), numbers(4), name=name)

    def silu(x):
        return op("Mul", x, op("Sigmoid", x))

    x = op("HardSwish", conv(silu(conv("x", "first")), "second"), name="swish")
    x = silu(conv(op("HardSigmoid", conv(x, "third")), "last"))
    model = ob.tensorflow.load(write(tmp_path / "net.onnx", [x], {"x": (1, 4, 3, 3)}))
    model.save(tmp_path / "saved")
    model.to_tflite(tmp_path / "net.tflite")
    content, sample = (tmp_path / "net.tflite").read_bytes(), {"x": numbers(1, 4, 3, 3)}
    layers = list(side_by_side(tmp_path / "saved", "serving_default", content, {}, sample))
    assert {"first", "second", "swish", "third"} <= {name.split("/")[0] for name, _, _ in layers}
    for name, wanted, got in layers:
        np.testing.assert_allclose(got, wanted, atol=1e-4, err_msg=name)
