"""Reading, checking, editing, saving, deploying, drawing and publishing a net."""

import gzip
import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from outboard.caffe import Difference, schema
from outboard.caffe.v1 import caffe_pb2
from outboard.v1.transfer_pb2 import File
from outboard_examples import make_caffe_net
from outboard_examples.make_caffe_net import PROTOTXT
from tests.caffe.corpus import Case, Exported, assert_close, make_up_weights
from tests.caffe.nets import feed, inputs, layer
from tests.support import Raw, corpus, fails

X = inputs(x=(2, 4, 5, 6))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    make_caffe_net.main(folder := tmp_path_factory.mktemp("net"))
    return folder / "deploy.prototxt", folder / "weights.caffemodel"


@pytest.mark.parametrize(
    "content",
    [
        PROTOTXT.encode("utf-8-sig"),
        PROTOTXT.encode("utf-16"),
        PROTOTXT.replace("\n", "\r\n").encode(),
        ("# a comment\n" + PROTOTXT).replace("\n", "\r").encode(),
        ("# caf\xe9\n" + PROTOTXT).encode("latin-1"),
        PROTOTXT.replace("  ", "\xa0\t").encode(),
        PROTOTXT.encode() + b"\x1a",
    ],
    ids=["bom", "utf-16", "crlf", "cr", "latin-1", "no-break space", "ctrl-z"],
)
def test_a_prototxt_as_people_save_it(caffe, content):
    assert not caffe.diff(content, PROTOTXT.encode())


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html>", "HTML page"),
        (b"\x89HDF\r\n\x1a\n", "HDF5"),
        (gzip.compress(b"layer {}"), "gzip"),
        (b'net: "train.prototxt"\nbase_lr: 0.1', "a solver, and not a net"),
        (schema.BlobProto(num=1, channels=1, data=[1]).SerializeToString(), "a mean file"),
        (schema.SolverState(iter=1, history=[{}]).SerializeToString(), "a solver state"),
        (PROTOTXT.encode("utf-16-le"), "UTF-16"),
        (b'# caf\xe9\nname: "caf\xe9"', "line 2: the byte 0xe9"),
        (b'\nname: "#caf\xe9"', "line 2: the byte 0xe9"),
        (b'{\n"name": "#caf\xe9"}', "line 2: the byte 0xe9"),
        ("\nname".encode("utf-16")[:-1], "line 2: its UTF-16 is damaged"),
        (PROTOTXT.encode()[:-3], "line 26: the file ends before the '}'"),
        (b'// a net\nname: "a"', "line 1: .* comments start with '#'"),
        (b'name: "a\ninput: "x"', "line 1: a string is not closed"),
        (b"layer {" + b"a {" * 500, "nest"),
        (b'{"layer": 3}', "JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_kind_of_file_is_called_what_it_is(caffe, files, content, cause):
    with fails("INVALID_MODEL", f"the definition .*{cause}"):
        caffe.load(content)
    with fails("INVALID_MODEL", f"the weights file .*{cause}"):
        caffe.load(files[0], content)


def test_the_two_files_mixed_up_or_cut_short(caffe, files):
    definition, weights = files
    with fails("INVALID_MODEL", "wrong order; give the prototxt first"):
        caffe.load(weights, definition)
    with fails("INVALID_MODEL", "give the .caffemodel"):
        caffe.load(definition, definition)
    with fails("INVALID_MODEL", "cut short"):
        caffe.load(definition, weights.read_bytes()[:-100])


def test_all_problems_come_at_once_with_line_and_layer(caffe):
    text = (
        X
        + layer("Pooling", "kernel_size: two", "x>a")
        + layer("Convolution", "num_output: 3 kernel_size: 1 group: 2", "x>b")
        + layer("ReLU", "", "b>fine")
        + layer("Relu", "", "x>c")
        + layer("TanH", "", "finer>d")
    )
    problems = caffe.check(text.encode())
    assert [(each.severity, each.line, each.layer) for each in problems] == [
        ("error", 2, "a"),
        ("error", 3, "b"),
        ("blocker", 5, "c"),
        ("error", 6, "d"),
    ]
    assert "did you mean 'ReLU'" in problems[2].text
    with fails("INVALID_MODEL", "^3 problems: line 2.*line 3.*line 6.*did you mean 'fine'"):
        caffe.load(text.encode())
    assert [(each.severity, each.line) for each in caffe.check(b"\nlayer {")] == [("error", 2)]


def test_each_old_input_needs_four_sizes(caffe):
    with fails("INVALID_MODEL", "four input_dim"):
        caffe.load(b'input: ["x", "z"] input_dim: [1, 2, 3, 4]')


def test_names_that_are_not_utf8_still_match_their_weights(caffe):
    text = 'input: "x" input_shape { dim: [1, 1] }'
    text += layer("Scale", "", "x>h", r"\350") + layer("Scale", "", "h>y", r"\351")
    blobs = {name: [{"shape": {"dim": [1]}, "data": [n]}] for name, n in (("?", 3), ("!", 5))}
    stored = schema.NetParameter(layer=[{"name": k, "blobs": v} for k, v in blobs.items()])
    weights = stored.SerializeToString().replace(b"?", b"\xe8").replace(b"!", b"\xe9")
    assert caffe.load(text.encode(), weights).run([[2]])["y"] == 30


def test_a_snapshot_has_all_its_layers_whatever_their_rules(caffe):
    net = caffe.load(Case("caffe/nets/mtcnn_pnet").folder / "weights.caffemodel")
    assert "data12face" in net.inputs
    assert net.params("conv1")[0].shape == (10, 3, 3, 3)


def test_a_snapshots_own_phase_is_reported(caffe):
    net = caffe.load((X + layer("Dropout", extra="phase: TRAIN")).encode())
    assert "set their own phase" in net.problems[0].text
    with fails("UNSUPPORTED", "random in the TRAIN phase"):
        net.run(feed(net))
    np.testing.assert_equal(net.deploy().run(feed(net))["y"], feed(net)["x"])


def test_levels_and_stages_select_layers(caffe):
    rules = {
        "a": "include { min_level: 1 max_level: 2 }",
        "b": 'include { stage: ["s", "t"] }',
        "c": 'exclude { not_stage: "s" }',
        "d": "include { phase: TRAIN } include { min_level: 3 }",
    }
    text = 'state { level: 2 stage: "t" }' + X
    text += "".join(layer("ReLU", "", f"x>{name}", extra=rule) for name, rule in rules.items())
    for options, selected in (
        ({}, "a"),
        ({"level": 0, "stages": ["s"]}, "bc"),
        ({"level": 3}, "d"),
        ({"phase": "TRAIN"}, "ad"),
    ):
        assert caffe.load(text.encode(), **options).outputs == tuple(selected)


def test_counts_of_parameters_and_flops(caffe):
    net = caffe.load(PROTOTXT.encode())
    flops = {each.name: each.flops for each in net.layers}
    assert (flops["conv1"], flops["scores"]) == (2 * 4 * 32 * 32 * 3 * 9, 2 * 392 * 10)
    assert (net.flops, net.parameter_count) == (sum(flops.values()), 108 + 9 + 288 + 17 + 3930)
    assert Case("caffe/quirks/shared_params").load(caffe).parameter_count == 4 * 4 * 9 + 4
    assert Case("caffe/nets/alexnet").load(caffe).parameter_count == 60_965_224


def test_the_effective_batch_norm(caffe, files):
    net = caffe.load(*files, phase="TRAIN")
    first, second = net.batch_norms().values()
    assert (first.use_global_stats, second.use_global_stats) == (False, True)
    assert (first.eps, second.eps) == pytest.approx((1e-5, 1e-3))
    mean, variance, factor = net.params("bn1")
    assert factor == make_caffe_net.SUM_WEIGHT
    np.testing.assert_allclose([first.mean, first.variance], [mean / 20, variance / 20], rtol=1e-6)
    bare = caffe.load(files[0]).batch_norms()["bn1"]
    assert (bare.use_global_stats, bare.mean) == (True, None)


def test_set_params_is_all_or_nothing_and_the_next_run_sees_it(caffe):
    net = caffe.load(
        (inputs(x=(1, 2)) + layer("Scale", "", "x>a") + layer("Bias", "", "a>y")).encode()
    )
    with fails("INVALID_ARGUMENT", "no weights"):
        net.run([[1, 1]])
    net.set_params({"a": [[2, 3]], "y": [np.array([1.0, 0.0])]})
    assert net.run([[1, 1]])["y"].tolist() == [[3, 3]]
    with fails("INVALID_ARGUMENT", r"'y' takes blobs of shapes \[\[2\]\], not \[\[3\]\]"):
        net.set_params({"a": [[0, 0]], "y": [[1, 2, 3]]})
    resident = caffe.tensor(np.float32([5, 6]))
    net.set_params({"y": [resident]})
    resident.fill(0)
    assert net.run([[1, 1]])["y"].tolist() == [[7, 9]]


def test_a_random_filler_does_not_stand_in_for_weights(caffe, files):
    text = PROTOTXT + layer(
        "InnerProduct", 'num_output: 2 weight_filler { type: "xavier" }', "scores>new"
    )
    net = caffe.load(text.encode(), files[1])
    assert net.run(feed(net), outputs="prob")["prob"].shape == (1, 10)
    with fails("UNSUPPORTED", "layer 'new' .* the weights lack it"):
        net.run(feed(net))


@pytest.mark.parametrize(
    ("given", "outputs", "cause"),
    [
        ({}, (), "no tensor is given for 'data'"),
        ({"image": (1, 3, 32, 32)}, (), "no input 'image'"),
        ({"data": (1, 3, 32, 32)}, "score", "no blob 'score' .did you mean 'scores'"),
        ({"data": (1, 3, 64, 64)}, (), r"'scores'.* \[10, 392\] in the weights and \[10, 1800\]"),
        ({"data": (3, 32, 32)}, (), "does not take these input shapes"),
        ({"data": (0, 3, 32, 32)}, (), "no elements"),
    ],
)
def test_a_bad_run_names_its_cause(caffe, files, given, outputs, cause):
    arrays = {name: np.zeros(shape) for name, shape in given.items()}
    with fails("INVALID_ARGUMENT", cause):
        caffe.load(*files).run(arrays, outputs=outputs)


def test_the_onnx_is_plain_and_free_where_the_net_is(caffe, files, tmp_path):
    net, path = caffe.load(*files), tmp_path / "net.onnx"
    whole = Exported(net, path)
    assert whole.shapes == {"data": ["batch", 3, 32, 32]}
    assert [(n.name, n.op_type, *n.output) for n in whole.model.graph.node[:3]] == [
        ("conv1", "Conv", "conv1@conv1"),
        ("bn1", "BatchNormalization", "conv1@bn1"),
        ("relu1", "Relu", "conv1"),
    ]
    assert {"conv1.0", "bn1.1", "scores.1"} < {each.name for each in whole.model.graph.initializer}
    assert Exported(net, path, outputs="conv2").shapes == {"data": ["batch", 3, "height", "width"]}
    fixed = Exported(net, path, outputs="conv2", fixed_batch=True, fixed_size=True)
    assert fixed.shapes == {"data": [1, 3, 32, 32]}


def test_a_detector_at_another_size_and_batch(caffe, tmp_path):
    case = Case("caffe/nets/wechat_detect")
    net = case.load(caffe)
    blobs = ["mbox_priorbox", "mbox_loc", "detection_output"]
    given = feed(net, data=(2, 1, 100, 140))
    sized = case.load(caffe, input_shapes={"data": given["data"].shape})
    fixed = Exported(sized, tmp_path / "onnx", outputs=blobs, fixed_batch=True, fixed_size=True)
    for name, array in Exported(net, tmp_path / "onnx", outputs=blobs).run(given).items():
        assert_close(array, fixed.run(given)[name], name)


@pytest.mark.parametrize("name", corpus("caffe/quirks/weights_*", "caffe/nets/mtcnn_pnet"))
def test_unchanged_weights_come_back_byte_for_byte(caffe, name, tmp_path):
    case, saved = Case(name), (tmp_path / "net.prototxt", tmp_path / "net.caffemodel")
    net = case.load(caffe)
    net.save(*saved)
    assert saved[1].read_bytes() == (case.folder / "weights.caffemodel").read_bytes()
    params = make_up_weights(net)
    net.save(*saved)
    for again in (caffe.load(*saved), caffe.load(saved[1])):
        np.testing.assert_equal({layer: again.params(layer) for layer in params}, params)


def test_numbers_written_one_by_one_or_as_doubles(caffe):
    def weights(numbers):
        blob = schema.BlobProto(shape={"dim": [2]}).SerializeToString() + numbers
        stored = b"\x0a\x01y\x3a" + bytes([len(blob)]) + blob
        return b"\xa2\x06" + bytes([len(stored)]) + stored

    one_by_one = b"".join(b"\x2d" + np.float32(number).tobytes() for number in (1, 2))
    for numbers in (one_by_one, b"\x42\x10" + np.float64([1, 2]).tobytes()):
        net = caffe.load((inputs(x=(1, 2)) + layer("Scale")).encode(), weights(numbers))
        assert net.params("y")[0].tolist() == [1, 2]


@pytest.mark.large
def test_large_weights_load_in_well_under_three_times_their_size(ob, tmp_path):
    def peak(client):
        status = Path(f"/proc/{client.caffe.info().lease_pid}/status").read_text()
        return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) << 10

    saved = tmp_path / "net.prototxt", tmp_path / "net.caffemodel"
    text = inputs(x=(1, 8192)) + layer("InnerProduct", "num_output: 8192 bias_term: false")
    net = ob.caffe.load(text.encode())
    net.set_params({"y": [np.ones((8192, 8192), np.float32)]})
    net.save(*saved)
    with ob.new_client() as fresh:
        before = peak(fresh)
        assert fresh.caffe.load(*saved).layers[1].has_params
        assert peak(fresh) - before < 1.5 * saved[1].stat().st_size
    saved[1].unlink()


def test_edit_makes_a_new_net_and_diff_shows_how_it_differs(caffe, files):
    net = caffe.load(*files)
    edited = net.edit({"eps": 0.5, "use_global_stats": None}, layer_types="BatchNorm")
    edited.set_params({"scores": [net.params("scores")[0], np.ones(10)]})
    assert caffe.diff(net, edited) == [
        Difference("bn1", "batch_norm_param.eps", None, "0.5"),
        Difference("bn2", "batch_norm_param.use_global_stats", "true", None),
        Difference("bn2", "batch_norm_param.eps", "0.001", "0.5"),
        Difference("scores", "blobs.1", "shape [10]", "differs by up to 1"),
    ]
    assert not caffe.diff(net, files)
    assert Difference("bn1", "", "BatchNorm", None) in caffe.diff(net, net.fold_batch_norm())
    with fails("INVALID_MODEL", "in the weights"):
        net.edit({"num_output": 5}, layers="scores")
    a, b = layer("ReLU", "", "x>a"), layer("ReLU", "", "x>b", extra="mode: 1")
    assert [
        each.path
        for each in caffe.diff((X + a + b).encode(), (X + b.replace("1", "2") + a).encode())
    ] == [
        "mode",
        "order of layers",
    ]


def test_a_deploy_net_is_the_one_that_was_published(caffe):
    training = Case("caffe/train/lenet").load(caffe, input_shapes={"data": (64, 1, 28, 28)})
    published = Case("caffe/nets/lenet").load(caffe)
    differences = caffe.diff(training.deploy(), published)
    assert {each.path for each in differences} == {"param"}
    assert "scale: 0.0039" in training.deploy().notes[0]
    with fails("INVALID_ARGUMENT", "shape of 'data' is in the data set"):
        Case("caffe/train/lenet").load(caffe).deploy()


@pytest.mark.parametrize("name", corpus("caffe/train/*"))
def test_caffe_reads_every_deploy_net(caffe, real_caffe, name, tmp_path):
    case = Case(name)
    if "TRAIN" not in case.recorded:  # SSD's, whose shape is in its settings.
        deployed = case.load(caffe, phase="TRAIN").deploy()
        assert deployed.blob_shapes["data"] == (1, 3, 300, 300)
        assert deployed.outputs == ("mbox_conf", "mbox_loc", "mbox_priorbox")
        return
    recorded = case.recorded["TRAIN"]
    shapes = {blob: (1, *recorded["blobs"][blob][1:]) for blob in recorded["inputs"]}
    deployed = case.load(caffe, phase="TRAIN", input_shapes=shapes).deploy()
    assert len(deployed.inputs) == 1
    assert not any("Loss" in each.type or each.type == "Accuracy" for each in deployed.layers)
    assert all(norm.use_global_stats for norm in deployed.batch_norms().values())
    deployed.save(tmp_path / "net.prototxt")
    if deployed.parameter_count < 10_000_000:  # Caffe takes seconds to fill larger ones.
        assert real_caffe(tmp_path) == []


def test_the_drawing_has_each_layer_and_edge_and_keeps_names_as_text(caffe, tmp_path):
    name = "<script>&\\001"
    text = (
        X
        + layer("ReLU", "", "x>a", name)
        + layer("TanH", "", "x>b")
        + layer("Eltwise", "", "a b>y")
    )
    caffe.load(text.encode()).draw(tmp_path / "net.svg")
    picture = ElementTree.parse(tmp_path / "net.svg")
    assert [len(picture.findall(f".//{{*}}{tag}")) for tag in ("circle", "path", "script")] == [
        4,
        4,
        0,
    ]
    assert "<script>&\ufffd" in [each.text for each in picture.findall(".//{*}text")]


def test_checking_and_comparing_need_no_lease(workers):
    source = caffe_pb2.NetSource(definition=File(content=layer("ReLU").encode()))
    with Raw(workers.addresses["caffe"]) as raw:
        (problem,) = raw.call(caffe_pb2.CheckNetRequest(source=source)).problems
        operand = {"source": source}
        assert not raw.call(caffe_pb2.DiffNetsRequest(first=operand, second=operand)).differences
    assert (problem.severity, problem.line) == (caffe_pb2.SEVERITY_ERROR, 1)
