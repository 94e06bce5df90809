import csv
import json

import numpy as np
import pytest
from google.protobuf import text_format
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto

from outboard.caffe import schema
from outboard_examples.make_caffe_net import PROTOTXT
from outboard_workers.caffe.messages.upgrade import upgrade_net as upgrade
from outboard_workers.caffe.reading import read_net
from tests.support import corpus, fails, shared

FORKS_MESSAGES = {
    f"{n}Parameter" for n in ("Interp", "ReLU6", "ROIPooling", "ShuffleChannel", "Upsample")
}
REFUSALS = {
    "eltwise_no_broadcast": "does not broadcast",
    "group_does_not_divide": "must divide",
    "layer_and_layers": "both 'layer' and",
    "negative_uint": "line 2",
    "pool_pad_not_below_kernel": "smaller than its kernel",
    "singular_field_twice": 'multiple "eps"',
    "top_written_twice": "'t' has already been produced",
    "unknown_bottom": "bottom 'nope'",
    "weights_shape_mismatch": r"\[32, 1, 3, 3\] in the weights and \[64, 1, 3, 3\]",
}


def load(ob, folder, **options):
    weights = folder / "weights.caffemodel"
    return ob.caffe.load(folder / "net.prototxt", weights if weights.exists() else None, **options)


def assert_built_like_caffe(net, recorded):
    assert not net.warnings
    # Caffe gives a loss with no top a blob that nothing can name.
    named = {name: tuple(dims) for name, dims in recorded["blobs"].items() if name != "(automatic)"}
    assert net.blob_shapes == named
    assert [(each.name, [list(s) for s in each.param_shapes]) for each in net.layers] == [
        (each["name"], each["params"]) for each in recorded["layers"]
    ]
    assert (list(net.inputs), list(net.outputs)) == (recorded["inputs"], recorded["outputs"])


@pytest.mark.parametrize("case", corpus("caffe/nets/*", "caffe/quirks/*"))
def test_shapes_equal_caffes(ob, case):
    recorded = json.loads((shared(case) / "expected.json").read_text())
    assert_built_like_caffe(load(ob, shared(case)), recorded)
    resized = load(ob, shared(case), input_shapes=recorded["run"]["input_shapes"])
    detections = {
        top for each in resized.layers if each.type == "DetectionOutput" for top in each.tops
    }
    for blob in recorded["run"]["shapes"].keys() - detections:
        assert list(resized.blob_shapes[blob]) == recorded["run"]["shapes"][blob]


@pytest.mark.parametrize("case", corpus("caffe/train/*"))
def test_training_nets_in_both_phases(ob, case):
    recorded = json.loads((shared(case) / "expected.json").read_text())
    stages = recorded.get("stages", ())
    phases = [phase for phase in ("TRAIN", "TEST") if "blobs" in recorded.get(phase, {})]
    assert "input shapes" in load(ob, shared(case), phase="TRAIN").warnings[0]
    for phase in phases:
        shapes = {name: recorded[phase]["blobs"][name] for name in recorded[phase]["inputs"]}
        net = load(ob, shared(case), phase=phase, input_shapes=shapes, stages=stages)
        assert_built_like_caffe(net, recorded[phase])


@pytest.mark.parametrize(
    "path", corpus("caffe/nets/*/upgraded.prototxt", "caffe/train/*/upgraded.prototxt")
)
def test_upgrades_equal_those_of_caffes_tool(path):
    net = read_net(shared(path).with_name("net.prototxt").read_bytes(), path)
    upgrade(net)
    assert net == text_format.Parse(shared(path).read_text(), schema.NetParameter())


@pytest.mark.parametrize(("case", "cause"), REFUSALS.items())
def test_what_caffe_refuses(ob, case, cause):
    with fails("INVALID_MODEL", cause):
        load(ob, shared(f"caffe/invalid/{case}"))


def test_an_unknown_layer_is_reported_and_the_rest_is_read(ob):
    net = ob.caffe.load(PROTOTXT.replace('"ReLU"', '"Frobnicate"').encode())
    assert (net.blob_shapes["data"], net.blob_shapes["prob"]) == ((1, 3, 32, 32), None)
    assert "'relu1' (Frobnicate)" in net.warnings[0]


def test_batch_norm_settings_tell_absent_from_default(ob):
    layers = {each.name: each.definition for each in ob.caffe.load(PROTOTXT.encode()).layers}
    plain, tuned = layers["bn1"].batch_norm_param, layers["bn2"].batch_norm_param
    assert (plain.HasField("eps"), plain.eps) == (False, pytest.approx(1e-5))
    assert (tuned.HasField("eps"), tuned.eps) == (True, pytest.approx(1e-3))


def test_params_are_the_files(ob):
    folder = shared("caffe/quirks/bn_factor_not_1")
    stored = schema.NetParameter.FromString((folder / "weights.caffemodel").read_bytes())
    (layer,) = (each for each in stored.layer if each.type == "BatchNorm")
    for net in (load(ob, folder), ob.caffe.load(folder / "weights.caffemodel")):
        np.testing.assert_equal(net.params(layer.name), [np.array(b.data) for b in layer.blobs])
    with fails("INVALID_ARGUMENT", "no weights were loaded"):
        ob.caffe.load(folder / "net.prototxt").params(layer.name)
    with fails("INVALID_MODEL", "give the prototxt first"):
        ob.caffe.load(folder / "weights.caffemodel", folder / "net.prototxt")


@pytest.mark.parametrize(
    "content",
    [
        PROTOTXT.encode("utf-8-sig"),
        PROTOTXT.encode("utf-16"),
        PROTOTXT.replace("\n", "\r\n").encode(),
        ("# a comment\n" + PROTOTXT).replace("\n", "\r").encode(),
        ("# caf\xe9\n" + PROTOTXT).encode("latin-1"),
    ],
    ids=["bom", "utf-16", "crlf", "cr", "latin-1"],
)
def test_a_prototxt_as_people_save_it(ob, content):
    assert ob.caffe.load(content).blob_shapes == ob.caffe.load(PROTOTXT.encode()).blob_shapes


def test_the_schema_has_caffes_fields():
    ours = {}
    for message in FileDescriptorProto.FromString(schema.DESCRIPTOR.serialized_pb).message_type:
        for field in message.field:
            kind = FieldDescriptorProto.Type.Name(field.type).removeprefix("TYPE_").lower()
            label = FieldDescriptorProto.Label.Name(field.label).removeprefix("LABEL_").lower()
            if field.number < 500_000_000 and message.name not in FORKS_MESSAGES:
                ours[message.name, field.name] = (field.number, label, kind, field.default_value)
    with shared("caffe/schema.tsv").open() as table:
        facts = {
            (row["message"], row["field"]): (
                int(row["number"]),
                row["label"],
                row["type"].partition(":")[0],
                row["default"].strip('"'),
            )
            for row in csv.DictReader(table, delimiter="\t", quoting=csv.QUOTE_NONE)
            if row["field"] not in ("eval_type", "ap_version")  # Their numbers clash with BVLC's.
        }
    assert ours == facts
