"""ONNX files for tests: from ONNX's text form, and from both of PyTorch's exporters."""

import io
import warnings
import zlib

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import torch
from onnx import helper, numpy_helper


def noise(name, *shape):
    return np.random.default_rng(zlib.crc32(name.encode())).normal(size=shape).astype("f")


def written(body, inputs, outputs="y", opset=17, **arrays):
    """``inputs`` maps each name to a shape. An array that is given as a tuple is noise."""
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": {opset}, "acme": 1]> test () => () {{ {body} }}'
    )
    model.graph.input.extend(helper.make_tensor_value_info(n, 1, s) for n, s in inputs.items())
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs.split())
    for name, value in arrays.items():
        array = noise(name, *value) if isinstance(value, tuple) else np.asarray(value)
        array = array.astype("f") if array.dtype == float else array
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model.SerializeToString()


def traced(module, example, **options):
    """By PyTorch's older exporter."""
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module, (example,), buffer := io.BytesIO(), input_names=["x"], dynamo=False, **options
        )
    return buffer.getvalue()


def in_onnxruntime(model, *inputs):
    session = onnxruntime.InferenceSession(model)
    feeds = {each.name: np.asarray(x) for each, x in zip(session.get_inputs(), inputs, strict=True)}
    return session.run(None, feeds)


def assert_close(got, wanted):
    for ours, theirs in zip(got, wanted, strict=True):
        theirs = theirs.detach().numpy() if torch.is_tensor(theirs) else theirs
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5, strict=True)
