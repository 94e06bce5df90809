"""The ONNX reader, against onnxruntime run on the file itself."""

import zipfile

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
from onnx import numpy_helper

from outboard_workers.interchange.reading import OLDEST_OPSET, read, subgraph
from outboard_workers.interchange.reference import Reference
from tests.support import fails

X = np.random.default_rng(0).uniform(-1, 1, (2, 3, 4, 4)).astype(np.float32)
WEIGHTS = np.random.default_rng(1).uniform(-1, 1, (20, 3, 3, 3)).astype(np.float32)


def model(body, opset=17, extra=""):
    parsed = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["" : {opset}, "ours" : 1]> '
        f"g (float[N, 3, 4, 4] x) => (float[] y) {{ {body} }} {extra}"
    )
    parsed.graph.initializer.append(numpy_helper.from_array(WEIGHTS, "w"))
    return parsed


def saved(folder, proto, **options):
    onnx.save(proto, folder / "m.onnx", **options)
    return folder / "m.onnx"


def assert_runs_as_its_file(graph, path):
    want = onnxruntime.InferenceSession(path).run(None, {"x": X})[0]
    np.testing.assert_allclose(Reference(graph).run({"x": X})["y"], want, atol=1e-5)
    again = onnxruntime.InferenceSession(graph.model().SerializeToString())
    np.testing.assert_allclose(again.run(None, {"x": X})[0], want, atol=1e-5)


@pytest.mark.parametrize(
    ("opset", "tail"),
    [
        (7, "y = Upsample<scales = [1.0, 1.0, 2.0, 2.0]>(c)"),
        (9, "y = Softmax(c)"),
        (9, "y = Clip<min = 0.0, max = 0.5>(c)"),
        (10, "y = Pad<pads = [0, 0, 1, 0, 0, 0, 0, 2]>(c)"),
        (11, "y = Unsqueeze<axes = [1]>(c)"),
        (21, "s = Constant<value_ints = [-1, 8]>() y = Reshape(c, s)"),
    ],
)
def test_any_opset_reads_as_a_recent_one(tmp_path, opset, tail):
    path = saved(tmp_path, model(f"c = Conv(x, w) {tail}", opset))
    graph = read(path)
    assert graph.opset == max(opset, OLDEST_OPSET)
    assert graph.arrays.keys() - graph.literals == {"w"}
    assert list(graph.specs["c"].shape) == [-1, 20, 2, 2]
    assert graph.nodes[0].attributes == {"auto_pad": "NOTSET", "group": 1}
    assert_runs_as_its_file(graph, path)


def test_nodes_out_of_order_and_functions_are_read(tmp_path):
    twice = '<domain: "ours", opset_import: ["" : 17]> Twice (a) => (b) { b = Add(a, a) }'
    path = saved(tmp_path, model("y = ours.Twice(c) c = Conv(x, w)", extra=twice))
    assert [node.op for node in read(path).nodes] == ["Conv", "Add"]
    assert_runs_as_its_file(read(path), path)


def test_a_subgraph_keeps_the_outer_values_that_it_uses(tmp_path):
    body = "b (float[3, 4, 4] e) => (float[3, 4, 4] s) { s = Add(e, k) }"
    scan = f"y = Scan<num_scan_inputs = 1, body = {body}>(x) k = ReduceMax<keepdims = 0>(w)"
    graph = read(path := saved(tmp_path, model(scan)))
    assert [v.name for v in subgraph(graph.nodes[1].attributes["body"], 17).inputs] == ["e", "k"]
    assert_runs_as_its_file(graph, path)


def test_external_data_comes_only_from_the_archive_or_folder(tmp_path):
    options = {"save_as_external_data": True, "location": "m.onnx.data"}
    path = saved(tmp_path, model("y = Conv(x, w)"), **options)
    with fails("INVALID_MODEL", "'m.onnx.data', which did not come with it"):
        read(path)
    assert_runs_as_its_file(read(path, folder=tmp_path), path)
    with zipfile.ZipFile(tmp_path / "m.zip", "w") as archive:
        for name in ("m.onnx", "m.onnx.data"):
            archive.write(tmp_path / name, f"export/{name}")
    assert_runs_as_its_file(read(tmp_path / "m.zip"), path)

    outside = onnx.load(path, load_external_data=False)
    outside.graph.initializer[0].external_data[0].value = "../m.onnx.data"
    (inner := tmp_path / "inner").mkdir()
    (inner / "m.onnx").write_bytes(outside.SerializeToString())
    with fails("INVALID_MODEL", "did not come with it"):
        read(inner / "m.onnx", folder=inner)


def test_a_cut_leaves_out_what_cannot_be_translated(tmp_path):
    path = saved(tmp_path, model("c = Conv(x, w) d = ours.Detect(c) e = Det(d) y = Det(e)"))
    traced = Reference(read(path, ["c"])).trace({"x": X})
    assert [(node.name, value.shape) for node, value in traced] == [("c", (2, 20, 2, 2))]
    with fails("INVALID_ARGUMENT", "no value 'z'"):
        read(path, ["z"])


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("y = Relu(z)", "reads 'z', which nothing makes"),
        ("a = Relu(y) y = Relu(a)", "has a cycle"),
        ("y = Relu(x) y = Tanh(x)", "makes the value 'y' twice"),
        ("y = MaxPool(x)", "MaxPool node 'y' is not valid.*kernel_shape"),
    ],
)
def test_a_broken_graph_is_named(tmp_path, body, cause):
    with fails("INVALID_MODEL", cause):
        read(saved(tmp_path, model(body)))
