import json

import numpy as np
import pytest
from google.protobuf import json_format, text_format

from outboard.caffe import schema
from outboard.caffe.v1 import messages_pb2 as pb
from outboard_examples.make_caffe_net import PROTOTXT
from tests.support import Raw, corpus, fails, refused, shared

# A fork's field 12 lies between two known ones, where protobuf itself would not write it back.
FORKED_LAYER = b"\x0a\x02bn" + b"\x60\x07" + b"\xda\x08\x02\x08\x01"
FORKED_NET = b"\xa2\x06" + bytes([len(FORKED_LAYER)]) + FORKED_LAYER


def states(message, path=""):
    return {each.name: (each.present, each.value) for each in message.read(path).fields}


def parsed(message):
    return getattr(schema, message.type).FromString(message.serialize())


def test_presence_is_told_from_default(caffe):
    norm = caffe.message("BatchNormParameter", "eps: 1e-5")
    assert states(norm)["eps"] == (True, "1e-05")
    assert states(norm)["moving_average_fraction"] == (False, "0.999")
    assert norm.set({"use_global_stats": False})
    assert not norm.set({"use_global_stats": False})
    assert norm.clear("eps")
    assert states(norm)["use_global_stats"] == (True, "false")
    assert states(norm)["eps"] == (False, "1e-05")
    assert (norm.read().byte_size, norm.read().text) == (2, "use_global_stats: false\n")
    assert norm.clear()
    assert norm.read().byte_size == 0


def test_a_mask_sets_what_it_names_and_clears_what_the_source_lacks(caffe):
    layer = caffe.message("LayerParameter", "batch_norm_param { eps: 1 use_global_stats: true }")
    source = schema.LayerParameter(name="unmasked", top=["a"], batch_norm_param={"eps": 2})
    layer.set_from(source, ["top", "batch_norm_param.eps", "batch_norm_param.use_global_stats"])
    assert parsed(layer) == schema.LayerParameter(top=["a"], batch_norm_param={"eps": 2})
    assert not layer.clear("scale_param.axis")


def test_copy_merge_and_swap_are_protobufs(caffe):
    one = schema.ConvolutionParameter(num_output=1, pad=[1], weight_filler={"std": 2})
    two = schema.ConvolutionParameter(group=2, pad=[2], weight_filler={"mean": 3})
    first, second = (caffe.message("ConvolutionParameter", each) for each in (one, two))
    merged = first.copy()
    merged.merge_from(second)
    assert parsed(merged) == type(one).FromString(one.SerializeToString() + two.SerializeToString())
    first.swap(second)
    assert (parsed(first), parsed(second)) == (two, one)
    first.swap(second, "pad")
    assert (parsed(first).pad, parsed(first).group, parsed(second).pad) == ([1], 2, [2])
    merged.copy_from(one)
    assert parsed(merged) == one
    with fails("INVALID_ARGUMENT", "must be a ConvolutionParameter"):
        first.merge_from(schema.BatchNormParameter())


def test_every_type_is_read_and_described(caffe):
    for name, expected in schema.DESCRIPTOR.message_types_by_name.items():
        fields = [(each.name, each.number) for each in caffe.descriptor(name).field]
        assert fields == [(each.name, each.number) for each in expected.fields]
        assert not any(present for present, _ in states(caffe.message(name)).values())
    with fails("INVALID_ARGUMENT", "did you mean 'BatchNormParameter'"):
        caffe.descriptor("BatchNormParam")


def test_required_fields_are_checked(caffe):
    layer = caffe.message("LayerParameter", "clip_param { min: 0 }")
    assert layer.read().missing_required == ["clip_param.max"]
    layer.set({"clip_param.max": 6})
    assert not layer.read().missing_required


@pytest.mark.parametrize("form", ["text", "binary", "json"])
def test_unknown_fields_survive_every_format_until_discarded(caffe, form):
    text = 'eps: 0.5 mode: FAST extra { a: [1, 2] b: "c" } 15: 7 16: 0x3f800000 17: "\\377"'
    norm = caffe.open(
        caffe.message("BatchNormParameter", text).serialize(form), "BatchNormParameter"
    )
    norm.set({"eps": 0.25})
    assert [each.text for each in norm.read().unknown_fields] == [
        "mode: FAST",
        'extra { a: 1 a: 2 b: "c" }',
        "15: 7",
        "16: 0x3f800000",
        '17: "\\377"',
    ]
    assert b"\x78\x07\x85\x01\x00\x00\x80\x3f" in norm.serialize()
    assert norm.discard_unknown_fields()
    assert norm.read().text == "eps: 0.25\n"


def test_an_unchanged_binary_file_comes_back_byte_for_byte(caffe):
    assert schema.NetParameter.FromString(FORKED_NET).SerializeToString() != FORKED_NET
    net = caffe.open(FORKED_NET)
    assert not net.set({"batch_norm_param.use_global_stats": True}, layers="bn")
    assert net.serialize() == FORKED_NET
    assert net.read().unknown_fields[0].path == "layer.0.12"


@pytest.mark.parametrize(
    "path",
    corpus("caffe/forks/*/net.prototxt", "caffe/solvers/*/solver.prototxt", "caffe/means/*/mean*")
    + corpus("caffe/quirks/weights_*/*.caffemodel", "caffe/nets/mtcnn_pnet/*.caffemodel"),
)
def test_files_go_round_the_formats(caffe, path):
    original = message = caffe.open(shared(path))
    for form in ("json", "text", "binary"):
        message = caffe.open(message.serialize(form))
    assert (message.type, parsed(message)) == (original.type, parsed(original))


def test_text_and_json_are_protobufs_own(caffe):
    for text in (PROTOTXT, shared("caffe/quirks/text_syntax/net.prototxt").read_text()):
        expected, net = text_format.Parse(text, schema.NetParameter()), caffe.open(text.encode())
        assert parsed(net) == expected
        assert text_format.Parse(net.read().text, schema.NetParameter()) == expected
        assert json_format.Parse(net.serialize("json"), schema.NetParameter()) == expected
        assert parsed(caffe.open(json_format.MessageToJson(expected).encode())) == expected


@pytest.mark.parametrize("path", corpus("caffe/*/*/upgraded.prototxt"))
def test_upgrades_equal_those_of_caffes_tools(caffe, path):
    (source,) = (p for p in shared(path).parent.glob("*.prototxt") if p.stem != "upgraded")
    message = caffe.open(source)
    message.upgrade()
    expected = getattr(schema, message.type)()
    assert parsed(message) == text_format.Parse(shared(path).read_text(), expected)


def test_layers_are_edited_by_name_or_type(caffe):
    net = caffe.open(PROTOTXT.encode())
    net.set({"eps": 0.5}, layer_types="BatchNorm")
    net.set({"convolution_param.kernel_size": [1, 3], "name": "first"}, layers="conv1")
    layers = {each.name: each for each in parsed(net).layer}
    assert [layers[name].batch_norm_param.eps for name in ("bn1", "bn2")] == [0.5, 0.5]
    assert layers["first"].convolution_param.kernel_size == [1, 3]
    assert states(net, "layer.2.batch_norm_param")["eps"] == (True, "0.5")


@pytest.mark.parametrize(
    ("values", "layer", "cause"),
    [
        ({"epss": 1}, "bn2", "BatchNormParameter has no field 'epss' .did you mean 'eps'"),
        ({"batch_norm_param.eps": "small"}, "bn1", "takes a number, not small"),
        ({"batch_norm_param.eps": "1 use_global_stats: true"}, "bn1", "also sets"),
        ({"pooling_param.pool": "MEAN"}, "pool1", "MEAN is not known"),
        ({"param.0.lr_mult": 1}, "bn1", "has 0 elements"),
        ({"name.first": 1}, "bn1", "not a message"),
        ({"name": "x"}, "bn3", "no layer named 'bn3'"),
    ],
)
def test_a_bad_edit_names_its_cause_and_changes_nothing(caffe, values, layer, cause):
    net = caffe.open(PROTOTXT.encode())
    with fails("INVALID_ARGUMENT", cause):
        net.set(values, layers=layer)
    assert net.content == PROTOTXT.encode()


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (r"C:\new\train_lmdb", r"C:\new\train_lmdb"),
        ("D:\\data\\", "D:\\data\\"),
        (r"examples\train", r"examples\train"),
        (r"..\data\2016", r"..\data\2016"),
        (r"C:\\new\\train", r"C:\new\train"),
        (r"caf\303\251", "caf\xe9"),
    ],
)
def test_windows_paths(caffe, written, meant):
    data = caffe.message("DataParameter", f'source: "{written}" mean_file: "m"')
    assert (parsed(data).source, parsed(data).mean_file) == (meant, "m")


def test_a_string_that_is_not_utf8_is_kept(caffe):
    content = b"\x0a\x04caf\xe9\x20\x01"
    for form in ("text", "json"):
        converted = caffe.open(content, "DataParameter").serialize(form)
        assert caffe.open(converted, "DataParameter").serialize() == content


def test_mean_files_and_solver_states(caffe):
    folder = shared("caffe/means/legacy_dims")
    expected = json.loads((folder / "expected.json").read_text())
    (mean,) = caffe.open(folder / "mean.binaryproto").arrays()
    assert list(mean.shape) == expected["shape"]
    assert mean.mean(axis=(0, 2, 3)).tolist() == expected["channel_means"]
    assert caffe.blob(mean).content == (folder / "mean.binaryproto").read_bytes()
    history = [{"shape": {"dim": [2]}, "data": [1, 2]}, {"shape": {}, "double_data": [3]}]
    state = caffe.open(schema.SolverState(iter=9, history=history).SerializeToString())
    assert (state.type, states(state)["iter"]) == ("SolverState", (True, "9"))
    np.testing.assert_equal(state.arrays(), [[1, 2], 3])


def test_a_large_message_goes_by_handle(caffe):
    array = np.arange(1 << 20, dtype=np.float32)
    blob = caffe.blob(array)
    blob.set({"shape.dim": [2, 1 << 19]})
    np.testing.assert_equal(blob.arrays(), [array.reshape(2, -1)])
    assert states(blob)["data"] == (True, "...")
    assert caffe.memory().live_handles == 0


def test_a_number_that_forks_clash_on_is_reported(caffe):
    ssd_solver = b"\x0a\x01n\x2d\0\0\0\0\xd2\x02\x0711point"
    assert "weights in one fork and ap_version" in caffe.open(ssd_solver).read().warnings[0]


def test_generated_stubs_edit_a_message_with_no_lease(workers):
    message = pb.Document(type="BatchNormParameter", text="use_global_stats: true")
    edits = [
        {"assign": {"path": "eps", "value": "0.5"}},
        {"clear": {"paths": ["use_global_stats"]}},
    ]
    with Raw(workers.addresses["caffe"]) as raw:
        assert raw.call(pb.EditMessageRequest(message=message, edits=edits)).message.text == (
            "eps: 0.5\n"
        )
        reply = raw.call(pb.EditMessageRequest(message=message, format=pb.FORMAT_BINARY))
        assert schema.BatchNormParameter.FromString(reply.message.binary).use_global_stats
        with refused("INVALID_MODEL", "line 1"):
            raw.call(pb.ReadMessageRequest(message={"type": "BatchNormParameter", "text": "{"}))
