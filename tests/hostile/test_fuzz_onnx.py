"""ONNX files, through each worker that reads them."""

import numpy as np
import onnx
import onnx.parser
import pytest

from tests.hostile.mutating import damage_message, damaged_bytes, damaged_zip
from tests.hostile.searching import Target, attempted, search

MODEL = """
<ir_version: 8, opset_import: ["": OPSET, "own": 1]>
net (float[batch, 1, 3, 3] x) => (float[batch, 2] y)
<float[2, 1, 2, 2] w = {1, 2, 3, 4, 5, 6, 7, 8}, float[2] b = {1, 2}> {
    c = Conv<kernel_shape = [2, 2], strides = [1, 1]>(x, w, b)
    p = MaxPool<kernel_shape = [2, 2]>(c)
    shape = Constant<value = int64[2] {-1, 2}>()
    f = Reshape(p, shape)
    t = own.Twice(f)
    y = Softmax<axis = 1>(t)
}
<domain: "own", opset_import: ["": OPSET]>
Twice (a) => (b) { b = Add(a, a) }
"""
X = np.ones((2, 1, 3, 3), np.float32)


def odd_onnx(random):
    model = onnx.parser.parse_model(MODEL.replace("OPSET", random.choice(("11", "17", "21"))))
    match random.randrange(5):
        case 0:
            return damaged_bytes(random, model.SerializeToString())
        case 1:
            return _with_external_data(random, model)
    damage_message(random, model)
    return model.SerializeToString()


def _with_external_data(random, model):
    weights = model.graph.initializer[0]
    content = np.array(weights.float_data, np.float32).tobytes()
    weights.ClearField("float_data")
    weights.data_location = weights.EXTERNAL
    for key, value in (("location", "weights"), ("offset", "0"), ("length", str(len(content)))):
        weights.external_data.add(key=key, value=value)
    if random.random() < 0.5:
        damage_message(random, weights)
    return damaged_zip(random, {"net.onnx": model.SerializeToString(), "weights": content})


@pytest.mark.parametrize(("worker", "rounds"), [("pytorch", 200), ("tensorflow", 40)])
def test_models(workers, worker, rounds):
    def exercise(leased, content):
        attempted(leased.load(content).run, X)

    with Target(workers, worker, native=True) as target:
        search(odd_onnx, exercise, rounds, target)
