"""One plain case of each kind of fault that the searches have found."""

import io
import json

import numpy as np
import onnx.parser
import pytest
from ai_edge_litert import schema_py_generated as lite

from outboard.cli import data, sniffing
from outboard_workers.serving.front import settings, triton
from tests.caffe.nets import inputs, layer
from tests.hostile.packing import packed, zipped
from tests.hostile.samples import chain_of_nodes
from tests.support import fails


@pytest.mark.parametrize(
    "fields", [{"phase": "\ud800"}, {"top": "\ud800"}, {"loss_weight": [10**400]}]
)
def test_json_that_protobuf_chokes_on(ob, fields):
    (problem,) = ob.caffe.check(json.dumps({"layer": [fields]}).encode())
    assert "does not parse as JSON" in problem.text


def test_a_key_that_is_not_unicode(ob):
    with fails("INVALID_ARGUMENT", "not valid TOML or JSON rules"):
        ob.tflite.load(packed(chain_of_nodes(1))).partition(rules=rb'{"\ud800": 1}')
    with fails("INVALID_ARGUMENT", "config cannot be used"):
        triton.override(settings.Config(), r'{"name": "\ud800"}', "tflite")


def test_an_empty_blob_whose_other_sizes_overflow(ob):
    with fails("INVALID_MODEL", "has shape"):
        ob.caffe.open(f"shape {{ dim: {[0, 2**62, 2**62]} }}".encode(), "BlobProto").arrays()


def test_regions_of_no_scale(ob):
    pooling = layer("ROIPooling", "pooled_h: 1 pooled_w: 1 spatial_scale: 0", "x r>y")
    with fails("INVALID_MODEL", "spatial_scale must be positive"):
        ob.caffe.load((inputs(x=(1, 1, 2, 2), r=(1, 5)) + pooling).encode())


@pytest.mark.parametrize("side", ["inputs", "outputs"])
def test_a_node_that_names_no_tensor(ob, tmp_path, side):
    """The runtime loads such a model."""
    model = chain_of_nodes(2)
    setattr(model.subgraphs[0].operators[1], side, [9])
    with fails("INVALID_MODEL", "tensor"):
        ob.tflite.load(packed(model)).split(segments=2)


def test_a_node_that_calls_no_subgraph(ob):
    model = chain_of_nodes(1)
    node = model.subgraphs[0].operators[0]
    node.builtinOptionsType = lite.BuiltinOptions.CallOptions
    node.builtinOptions = lite.CallOptionsT(subgraph=9)
    with fails("INVALID_MODEL", "damaged"):
        ob.tflite.load(packed(model)).split(segments=1)


@pytest.mark.parametrize("name", [r"\303\251\n", "a" * 20_000], ids=["not ASCII", "long"])
def test_an_ops_name_cannot_spoil_the_errors_headers(ob, name):
    with fails("UNSUPPORTED", "needs the op"):
        ob.tensorflow.load(f'node {{ name: "a" op: "{name}" }}'.encode())


@pytest.mark.parametrize(
    ("sound", "damaged"),
    [(b"}", b" "), (b"(1,), }" + b" " * 15, b"(9999999999999999,), }"), (b"a\0\0\0", b"a\0\0\xff")],
    ids=["header", "shape", "character"],
)
def test_a_damaged_npy_file(tmp_path, sound, damaged):
    np.save(file := io.BytesIO(), ["a"])
    (path := tmp_path / "x.npy").write_bytes(file.getvalue().replace(sound, damaged))
    with fails("INVALID_ARGUMENT", "cannot read"):
        data.read_data(str(path))


def test_an_archive_that_zipfile_does_not_support(tmp_path):
    archive = zipped({"x.npy": b""}).replace(b"PK\x01\x02\x14\x03\x14", b"PK\x01\x02\x14\x03\xff")
    (path := tmp_path / "x.npz").write_bytes(archive)
    with fails("INVALID_ARGUMENT", "version 25.5"):
        data.read_data(str(path))
    with fails("INVALID_MODEL", "damaged"):
        sniffing.identify(path)


@pytest.mark.parametrize("name", [b"Relu", b"value", b"own", b"remark"])
def test_onnx_text_that_is_not_utf8(ob, name):
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17, "own": 1], doc_string: "remark">'
        "net (float[1] value) => (float[1] y) { y = Relu(value) }"
    )
    content = model.SerializeToString().replace(name, b"\xf2" + name[1:])
    if name == b"remark":
        assert ob.pytorch.load(content).run(np.float32([-1]))["y"] == 0
    else:
        with fails("INVALID_MODEL", f"xf2{name[1:].decode()}' is not UTF-8"):
            ob.pytorch.load(content)
