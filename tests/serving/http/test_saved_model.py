"""TensorFlow Serving's documented requests to a SavedModel, against TensorFlow called directly."""

import base64

import numpy as np
import pytest
from google.protobuf.json_format import ParseDict

from tests.serving.http.client import HttpWorker

pytestmark = pytest.mark.large

ROWS = [
    {"tag": "foo", "signal": [1, 2, 3, 4, 5], "sensor": [[1, 2], [3, 4]]},
    {"tag": {"b64": "YmFy"}, "signal": [3, 4, 1, 2, 2**53 + 1], "sensor": [[4, 5], [6, 8]]},
]


def test_a_saved_model(tmp_path):
    import tensorflow as tf
    from tensorflow.core.protobuf.meta_graph_pb2 import SignatureDef
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

    specs = [
        tf.TensorSpec([None], tf.string, "tag"),
        tf.TensorSpec([None, 5], tf.int64, "signal"),
        tf.TensorSpec([None, 2, 2], tf.float32, "sensor"),
    ]

    @tf.function(input_signature=specs, autograph=False)
    def predict(tag, signal, sensor):
        return {
            "tag_bytes": tag,
            "text": tag + "!",
            "most": tf.reduce_max(signal, 1),
            "y": sensor / 3,
        }

    tf.saved_model.save(tf.Module(), folder := tmp_path / "sense/123", {"serving_default": predict})
    saved = SavedModel.FromString((folder / "saved_model.pb").read_bytes())
    signature = saved.meta_graphs[0].signature_def["serving_default"]
    columns = {name: [row[name] for row in ROWS] for name in ROWS[0]}
    expected = predict(["foo", "bar"], columns["signal"], np.float32(columns["sensor"]))

    worker = HttpWorker("tensorflow", "--models", tmp_path)
    try:
        (status,) = worker.call("/v1/models/sense")["model_version_status"]
        metadata = worker.call("/v1/models/sense/versions/123/metadata")["metadata"]
        outputs = worker.call("/v1/models/sense:predict", {"inputs": columns})["outputs"]
        rows = worker.call("/v1/models/sense:predict", {"instances": ROWS})["predictions"]
    finally:
        worker.stop()

    assert (status["version"], status["state"]) == ("123", "AVAILABLE")
    served = ParseDict(
        metadata["signature_def"]["signature_def"]["serving_default"], SignatureDef()
    )
    for each in (served, signature):
        for info in (*each.inputs.values(), *each.outputs.values()):
            info.ClearField("name")  # The graph's own.
    assert served == signature
    assert outputs["tag_bytes"] == [{"b64": base64.b64encode(x).decode()} for x in (b"foo", b"bar")]
    assert (outputs["text"], outputs["most"]) == (["foo!", "bar!"], [5, 2**53 + 1])
    np.testing.assert_allclose(outputs["y"], expected["y"], rtol=1e-6)
    assert rows == [{name: each[at] for name, each in outputs.items()} for at in range(2)]
