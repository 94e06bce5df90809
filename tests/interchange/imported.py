"""Checks an ONNX file against onnxruntime in PyTorch, in TensorFlow, and as a .tflite file."""

import onnxruntime
from ai_edge_litert.interpreter import Interpreter

from tests.tensorflow.onnx.graphs import assert_same


def in_onnxruntime(model, sample):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(model, options)
    names = [each.name for each in session.get_outputs()]
    return dict(zip(names, session.run(None, sample), strict=True))


def tflite_ops(path):
    """The ops of the file's main subgraph."""
    return [node["op_name"] for node in Interpreter(str(path))._get_ops_details()]


def assert_imported(ob, folder, model, *samples, oracle=in_onnxruntime, check=assert_same):
    """Without the workers' own check. Returns the ops of the .tflite file."""
    translated = ob.tensorflow.load(model, verify=False)
    translated.to_tflite(folder / "model.tflite", verify=False)
    sides = {
        "PyTorch": ob.pytorch.load(model, verify=False),
        "TensorFlow": translated,
        "TFLite": ob.tflite.load(folder / "model.tflite"),
    }
    for sample in samples:
        wanted = oracle(model, sample)
        for side, loaded in sides.items():
            check(loaded.run(sample), wanted, side)
    return tflite_ops(folder / "model.tflite")
