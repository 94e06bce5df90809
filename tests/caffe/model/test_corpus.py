"""Against what real Caffe gave for published nets, and for nets that each pin one behaviour."""

import csv

import pytest
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto

from outboard.caffe import schema
from tests.caffe.corpus import Case, Exported, make_up_weights
from tests.support import corpus, fails, shared

CASES = corpus("caffe/nets/*", "caffe/quirks/*")
LARGE = ("alexnet", "caffenet", "fcn", "googlenet", "mobilenet", "resnet", "vgg")
REFUSALS = {
    "eltwise_no_broadcast": "line 3, layer 'y' .* does not broadcast",
    "group_does_not_divide": "line 2, layer 'y' .* must divide",
    "layer_and_layers": "both 'layer' and",
    "negative_uint": "^line 2, layer 'y': num_output takes an integer from 0 .* not -4$",
    "pool_pad_not_below_kernel": "pad must be below its kernel",
    "singular_field_twice": "line 2, layer 'y': eps .* multiple times",
    "top_written_twice": "'t' has already been produced",
    "unknown_bottom": "bottom 'nope'",
    "weights_shape_mismatch": r"\[32, 1, 3, 3\] in the weights and \[64, 1, 3, 3\]",
}


def assert_built_like_caffe(net, recorded):
    assert not [each for each in net.problems if "another fork" not in each.text]
    assert net.blob_shapes == {name: tuple(dims) for name, dims in recorded["blobs"].items()}
    assert [(each.name, [list(s) for s in each.param_shapes]) for each in net.layers] == [
        (each["name"], each["params"]) for each in recorded["layers"]
    ]
    assert (list(net.inputs), list(net.outputs)) == (recorded["inputs"], recorded["outputs"])


@pytest.mark.parametrize("name", CASES)
def test_shapes_equal_caffes(caffe, name):
    case = Case(name)
    assert_built_like_caffe(case.load(caffe), case.recorded)
    run = case.recorded["run"]
    resized = case.load(caffe, input_shapes=run["input_shapes"])
    detections = {t for each in resized.layers if each.type == "DetectionOutput" for t in each.tops}
    for blob in run["shapes"].keys() - detections:
        assert list(resized.blob_shapes[blob]) == run["shapes"][blob]


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[pytest.mark.large] * any(f"/{w}" in n for w in LARGE)) for n in CASES],
)
def test_results_equal_caffes_as_loaded_and_folded_and_exported(caffe, name, tmp_path):
    case = Case(name)
    inputs, blobs = case.inputs(), list(case.recorded["run"]["shapes"])
    with case.load(caffe) as net:
        if case.recorded["run"]["weights"] == "recipe":
            make_up_weights(net)
        case.assert_matches(net.run(inputs, outputs=blobs), net)
        verify = not any(f"/{word}" in name for word in LARGE)  # It would double their minutes.
        with net.fold_batch_norm(verify=verify) as folded:
            assert folded.outputs == net.outputs
            if folded.folded:
                kept = [blob for blob in blobs if blob in folded.blob_shapes]
                case.assert_matches(folded.run(inputs, outputs=kept), net)
            exported = Exported(folded, tmp_path / "net.onnx", verify=verify)
            case.assert_matches(exported.run(inputs), net)


@pytest.mark.parametrize("name", corpus("caffe/train/*"))
def test_training_nets_in_both_phases(caffe, name):
    case = Case(name)
    recorded, stages = case.recorded, case.recorded.get("stages", ())
    assert "input shapes" in case.load(caffe, phase="TRAIN").problems[0].text
    for phase in (p for p in ("TRAIN", "TEST") if "blobs" in recorded.get(p, {})):
        shapes = {blob: recorded[phase]["blobs"][blob] for blob in recorded[phase]["inputs"]}
        net = case.load(caffe, phase=phase, input_shapes=shapes, stages=stages)
        assert_built_like_caffe(net, recorded[phase])


@pytest.mark.parametrize(("name", "cause"), REFUSALS.items())
def test_what_caffe_refuses(caffe, name, cause):
    with fails("INVALID_MODEL", cause):
        Case(f"caffe/invalid/{name}").load(caffe)


def test_an_unknown_type_is_inspected_and_refused_for_all_else(caffe, tmp_path):
    net = Case("caffe/invalid/unknown_type").load(caffe)
    assert net.blob_shapes == {"x": (2, 4, 5, 6), "y": None}
    assert [(each.severity, each.line, each.layer) for each in net.problems] == [
        ("blocker", 2, "y")
    ]
    for refused in (lambda: net.run({}), lambda: net.to_onnx(tmp_path / "net.onnx")):
        with fails("UNSUPPORTED", "line 2, layer 'y' .* unknown layer type 'Frobnicate'"):
            refused()


def test_the_schema_has_caffes_fields():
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
    ours, messages = {}, {message for message, _ in facts}
    for message in FileDescriptorProto.FromString(schema.DESCRIPTOR.serialized_pb).message_type:
        for field in message.field:
            kind = FieldDescriptorProto.Type.Name(field.type).removeprefix("TYPE_").lower()
            label = FieldDescriptorProto.Label.Name(field.label).removeprefix("LABEL_").lower()
            if message.name in messages and field.number < 500_000_000:
                ours[message.name, field.name] = (field.number, label, kind, field.default_value)
    assert ours == facts
