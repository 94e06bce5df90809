"""Small ONNX graphs, and what onnxruntime, TensorFlow and TFLite each make of them."""

from dataclasses import dataclass
from itertools import count

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

_random = np.random.default_rng(0)


def numbers(*shape):
    return _random.uniform(-1, 1, shape).astype(np.float32)


@dataclass(eq=False)
class Call:
    op: str
    operands: tuple
    attributes: dict
    outputs: int
    name: str


def op(kind, *operands, outputs=1, name="", **attributes):
    """An operand is an input's name, another call, or a constant. Whole numbers are int64."""
    return Call(kind, operands, attributes, outputs, name)


def write(path, calls, inputs, opset=21):
    """``inputs`` has a shape or an array for each name. Each call's results are outputs."""
    nodes, constants, made, serial = [], [], {}, count()

    def name_of(operand):
        if operand is None or isinstance(operand, str):
            return operand or ""
        if isinstance(operand, Call):
            return results_of(operand)[0]
        array = np.asarray(operand)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        constants.append(numpy_helper.from_array(array, f"constant{next(serial)}"))
        return constants[-1].name

    def results_of(call):
        if call not in made:
            operands, name = [*map(name_of, call.operands)], call.name or f"{call.op}{next(serial)}"
            made[call] = [name, *(f"{name}.{index}" for index in range(1, call.outputs))]
            nodes.append(helper.make_node(call.op, operands, made[call], name, **call.attributes))
        return made[call]

    def declared(name, given):
        dtype, shape = (given.dtype, given.shape) if hasattr(given, "dtype") else ("f", given)
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        return helper.make_tensor_value_info(name, kind, shape)

    outputs = [onnx.ValueInfoProto(name=name) for call in calls for name in results_of(call)]
    used = {name for node in nodes for name in node.input}
    fed = [declared(*each) for each in inputs.items() if each[0] in used]
    graph = helper.make_graph(nodes, "test", fed, outputs, constants)
    opsets = [helper.make_opsetid("", opset)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), path)
    return path


def onnxruntime_results(path, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(path, options)
    results = session.run(None, {each.name: feeds[each.name] for each in session.get_inputs()})
    return dict(zip((each.name for each in session.get_outputs()), results, strict=True))


def assert_same(got, wanted, side):
    assert list(got) == list(wanted), side
    wrong = {
        name: (array.shape, wanted[name].shape, array.dtype, wanted[name].dtype)
        for name, array in got.items()
        if (array.shape, array.dtype) != (wanted[name].shape, wanted[name].dtype)
        or not np.allclose(array, wanted[name], rtol=1e-4, atol=2e-5, equal_nan=True)
    }
    assert not wrong, f"{side} differs in {wrong}"


def assert_translated(ob, path, *samples, **options):
    """Holds both runtimes to onnxruntime, without the worker's own check."""
    model = ob.tensorflow.load(path, verify=False, **options)
    model.to_tflite(path.with_suffix(".tflite"), verify=False)
    lite = ob.tflite.load(path.with_suffix(".tflite"))
    for sample in samples:
        wanted = onnxruntime_results(path, sample)
        feeds = {
            spec.name: sample[spec.name] for spec in model.signatures["serving_default"].inputs
        }
        assert_same(model.run(feeds), wanted, "TensorFlow")
        assert_same(lite.run(feeds), wanted, "TFLite")
    return lite


def inner_transposes(path):
    """How many TRANSPOSE nodes of a .tflite file lie on a path between two convolutions."""
    from ai_edge_litert.interpreter import Interpreter

    nodes = Interpreter(str(path))._get_ops_details()

    def reached(nodes, sources, results):
        tensors, found = set(), set()
        for node in nodes:
            if "CONV" in node["op_name"] or tensors.intersection(node[sources]):
                tensors.update(node[results])
                found.add(node["index"])
        return found

    between = reached(nodes, "inputs", "outputs") & reached(nodes[::-1], "outputs", "inputs")
    return sum(nodes[index]["op_name"] == "TRANSPOSE" for index in between)
