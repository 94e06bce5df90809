"""TFLite models, which load in a moment."""

from ai_edge_litert import schema_py_generated as lite

from tests.hostile.packing import packed
from tests.hostile.samples import chain_of_nodes
from tests.tflite.strings import echo

NEGATE, STRINGS = "/v1/models/negate:predict", "/v1/models/strings:predict"
INFER = "/v2/models/negate/infer"


def write(folder, settings=""):
    """``negate`` takes any number of floats as ``x``, and ``strings`` returns its ``text``."""
    model = chain_of_nodes(1)
    model.subgraphs[0].tensors = [
        lite.TensorT(name=name, shape=[1], shapeSignature=[-1]) for name in "xy"
    ]
    (folder / "negate.tflite").write_bytes(packed(model))
    (folder / "negate.toml").write_text(settings)
    (folder / "strings.tflite").write_bytes(echo())
    return folder
