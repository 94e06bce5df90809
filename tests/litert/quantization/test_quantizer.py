"""Quantizing a .tflite file on the worker, with the stock interpreter as the judge."""

import io
import json
import math
import zipfile

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from skimage import data

from outboard import ConversionWarning, StackedSamples
from outboard_workers.litert.formats import packing
from outboard_workers.litert.formats.editable import Signature
from outboard_workers.litert.formats.model_file import Flatbuffer
from outboard_workers.litert.runner import Runner
from tests.litert.quantization.nets import STRIDES, Net, normal
from tests.support import cli, fails
from tests.tflite.corpus import model_path

DEPTH = 32
IMAGES, UNSEEN = normal(10, 8, 8, DEPTH), normal(1, 8, 8, DEPTH, seed=1)
LOUD = np.float32([1000] + [1] * (DEPTH - 1))


@pytest.fixture
def quantize(ob, tmp_path):
    def quantize(source, samples=StackedSamples(IMAGES), **options):  # noqa: B008
        path = tmp_path / "out.tflite"
        result = ob.tflite.load(source).quantize(path, samples=samples, **options)
        assert result.size == path.stat().st_size
        return result, path.read_bytes()

    return quantize


def error(source, quantized, **inputs):
    """The relative error of each element of the first output, on inputs that did not calibrate."""
    wanted, got = (
        next(iter(Runner(each).run_real(inputs or {"x": UNSEEN}).values()))
        for each in (source, quantized)
    )
    return np.abs(got - wanted) / np.sqrt(np.mean(wanted**2))


def precisions(result):
    return {layer.name: layer.precision for layer in result.layers}


def types(content):
    details = Interpreter(model_content=content).get_tensor_details()
    return {np.dtype(each["dtype"]).name for each in details}


def chain(activation="HARD_SWISH", count=5, culprit=None):
    """The culprit has one loud channel that nothing reads, which leaves no steps for the others."""
    net = Net()
    x = net.input("x", 1, 8, 8, DEPTH)
    for n in range(count):
        weights = normal(DEPTH, DEPTH, seed=n) * 1.5 / DEPTH**0.5
        weights *= LOUD[:, None] if n == culprit else LOUD == 1 if n - 1 == culprit else 1
        x = net.conv(x, f"c{n}", weights)
        x = x if n == count - 1 else net.silu(x) if activation == "SILU" else net.add(activation, x)
    return net


def test_a_model_with_no_sensitive_layer_is_int8_throughout(ob, quantize):
    source = chain("SILU", 2).file()
    result, content = quantize(source)
    assert (precisions(result), result.float_ops) == ({"c0": "int8", "c1": "int8"}, ())
    assert error(source, content).mean() < 0.05
    assert (result.verification.calibration_samples, result.verification.samples) == (8, 2)
    assert len(ob.tflite.load(content).partition(delegate="xnnpack").subsets) == 1


@pytest.mark.parametrize(("activation", "count"), [("HARD_SWISH", 5), ("SILU", 12)])
def test_just_the_sensitive_layers_stay_wide_and_are_named(ob, quantize, activation, count):
    source = chain(activation, count, culprit=2).file()
    result, content = quantize(source, tolerance=0.3)
    assert {layer.name for layer in result.sensitive_layers} == {"c2", "c3"}
    assert list(precisions(result).values()).count("int8") == count - 2
    assert result.verification.difference <= 0.3
    assert error(source, content).mean() < 0.15
    with pytest.warns(ConversionWarning, match="may give wrong answers"):
        assert error(source, quantize(source, tolerance=math.inf)[1]).mean() > 0.25


def test_by_default_the_answers_are_kept_in_one_partition(ob, quantize):
    source = chain("SILU", culprit=2).file()
    result, content = quantize(source)
    assert {layer.name for layer in result.sensitive_layers[:2]} == {"c2", "c3"}
    assert "int8" in precisions(result).values()
    assert error(source, content).mean() < 0.06
    assert len(ob.tflite.load(content).partition(delegate="xnnpack").subsets) == 1


@pytest.mark.parametrize("activation", ["HARD_SWISH", "SILU"])
def test_a_tolerance_that_no_int8_meets_blames_the_right_layer(quantize, tmp_path, activation):
    with fails("CONVERSION_DIVERGED", "cannot be met.*most sensitive layer is 'c[23]'"):
        quantize(chain(activation, culprit=2).file(), tolerance=1e-6)
    assert not (tmp_path / "out.tflite").exists()


def test_scores_beside_boxes_are_kept(quantize):
    """One layer gives both, so its int8 scale fits the boxes, and the error overall is small."""
    net, sizes = Net(), np.float32([300] * 4 + [1] * 4)
    x = net.conv(net.input("x", 1, 8, 8, DEPTH), "neck")
    net.conv(x, "head", normal(8, DEPTH) * sizes[:, None] / DEPTH**0.5)
    result, content = quantize(source := net.file())
    assert [layer.name for layer in result.sensitive_layers] == ["head"]
    assert (error(source, content)[..., 4:] * 200).mean() < 0.05


@pytest.mark.large
def test_a_trained_classifier_keeps_its_top_class_on_other_photographs(quantize):
    def crops(*photos):
        small = (each[::8, ::8] for each in photos)
        corners = [(y, x) for y in range(0, 5, 2) for x in range(0, 24, 2)]
        return np.float32([each[y : y + 32, x : x + 32] for each in small for y, x in corners])

    source = model_path("resnet_cifar_float").read_bytes()
    result, content = quantize(source, StackedSamples(crops(data.coffee(), data.rocket())))
    unseen, runners = crops(data.astronaut(), data.chelsea()), (Runner(source), Runner(content))
    name = runners[0].inputs[0].spec.name
    wanted, got = (
        np.array([next(iter(each.run({name: crop[None]}).values())).argmax() for crop in unseen])
        for each in runners
    )
    assert len(set(wanted)) > 1
    assert np.mean(wanted == got) > 0.9
    assert result.size < 0.4 * len(source)


def test_weights_are_rounded_for_the_inputs_that_they_will_meet(quantize):
    """Where inputs move together, the errors of their weights can cancel."""
    net, weights = Net(), normal(DEPTH, DEPTH)
    net.dense(net.input("x", 1, 64, DEPTH), "only", weights)
    inputs = normal(11, 64, 3) @ normal(3, DEPTH)
    _, content = quantize(net.file(), StackedSamples(inputs[1:]), mode="dynamic")
    (node,) = packing.unpack(Flatbuffer(content)).subgraphs[0].nodes
    steps = np.float32(node.inputs[1].quantization.scales)[:, None]
    ours, nearest = (
        np.linalg.norm(inputs[0] @ (stored * steps - weights).T)
        for stored in (node.inputs[1].array, np.rint(weights / steps))
    )
    assert ours < 0.7 * nearest


def test_what_follows_the_last_weights_stays_in_float(quantize):
    net = chain(count=2)
    net.add("SOFTMAX", net.graph.nodes[-1].outputs[0], Softmax={"beta": 1})
    result, content = quantize(net.file(), tolerance=math.inf)
    assert result.float_ops == ("SOFTMAX",)
    (scores,) = Runner(content).run({"x": UNSEEN}).values()
    assert len(np.unique(scores)) > 256


def attention(mask_value, form):
    net = Net()
    x, mask = net.input("x", 1, 8, 8), net.input("mask", 1, 1, 8)
    scores = net.dense(x, "scores", normal(8, 8) / 3)
    if form == "select":
        seen = net.add("GREATER", mask, np.float32(0), dtype="bool")
        scores = net.add("SELECT_V2", seen, scores, mask_value, shape=scores.shape)
    else:
        if form == "product":
            hidden = net.add("SUB", np.float32(1), mask, shape=mask.shape, Sub={})
            mask = net.add("MUL", hidden, mask_value, Mul={})
        scores = net.add("ADD", scores, mask, Add={})
    net.dense(net.add("SOFTMAX", scores, Softmax={"beta": 1}), "values", np.eye(8))
    return net.file()


@pytest.mark.parametrize("padded", [True, False], ids=["padded samples", "full samples"])
@pytest.mark.parametrize(
    ("form", "value"),
    [("product", -3.4e38), ("product", -1e4), ("select", -np.inf), ("input", -np.inf)],
)
def test_an_attention_mask_is_kept_though_no_sample_shows_it(quantize, form, value, padded):
    def inputs(length, seed):
        seen = np.arange(8).reshape(1, 1, 8) < length
        mask = np.where(seen, 0, value) if form == "input" else seen
        return {"x": normal(1, 8, 8, seed=seed), "mask": np.float32(mask)}

    source = attention(np.float32(value), form)
    samples = [inputs(3 + n if padded else 8, n) for n in range(6)]
    result, content = quantize(source, samples, tolerance=math.inf)  # No search to rescue it.
    assert precisions(result) == {"scores": "int8", "values": "int8"}
    assert error(source, content, **inputs(4, 9)).max() < 0.1
    with fails("UNSUPPORTED", "works on a mask|no integer kernel"):
        quantize(source, samples, mode="integer")


def test_a_pool_padded_with_minus_infinity_is_int8(quantize):
    net, border = Net(), np.int32([[0, 0], [1, 1], [1, 1], [0, 0]])
    x = net.conv(net.input("x", 1, 8, 8, DEPTH), "first")
    x = net.add("PADV2", x, border, np.float32(-np.inf), shape=(1, 10, 10, DEPTH))
    window = {**STRIDES, "filterWidth": 3, "filterHeight": 3, "padding": 1}
    net.conv(net.add("MAX_POOL_2D", x, shape=(1, 8, 8, DEPTH), Pool2D=window), "last")
    _, content = quantize(source := net.file(), mode="integer", tolerance=math.inf)
    assert types(content) == {"int8", "int32"}
    assert error(source, content).mean() < 0.03


def test_a_dead_channel_keeps_its_bias(quantize):
    net, weights = Net(), normal(DEPTH, DEPTH) / DEPTH**0.5
    weights[0], weights[1] = 0, 1e-20
    net.conv(net.input("x", 1, 8, 8, DEPTH), "only", weights, np.full(DEPTH, 2, np.float32))
    _, content = quantize(source := net.file(), tolerance=math.inf)
    assert error(source, content)[..., :2].max() < 0.02


def test_a_wholly_integer_file_keeps_its_sensitive_layers_in_int16(quantize):
    source = chain(culprit=2).file()
    result, content = quantize(source, mode="integer", tolerance=0.2)
    assert {layer.name: layer.precision for layer in result.sensitive_layers} == {
        "c2": "int16",
        "c3": "int16",
    }
    assert types(content) == {"int8", "int16", "int32", "int64"}
    assert error(source, content).mean() < 0.12
    with fails("CONVERSION_DIVERGED", "even with int16"):
        quantize(source, mode="integer", tolerance=1e-5)
    net = chain(count=1)
    net.add("SIN", net.graph.nodes[-1].outputs[0])
    with fails("UNSUPPORTED", "no integer kernel for this model's SIN"):
        quantize(net.file(), mode="integer")


def test_each_row_of_an_embedding_table_has_its_own_scale(quantize):
    net, table = Net(), normal(500, 64) * np.float32(np.logspace(-3, 3, 500))[:, None]
    net.add("GATHER", table, net.input("ids", 2, 3, dtype="int32"), shape=(2, 3, 64), Gather={})
    result, content = quantize(source := net.file(), (), mode="dynamic")
    ids = np.int32([[0, 1, 2], [250, 498, 499]])
    (rows,) = Runner(content).run({"ids": ids}).values()
    assert (np.abs(rows - table[ids]).max(2) < np.abs(table[ids]).max(2) / 200).all()
    assert result.size < 0.3 * len(source)


@pytest.mark.parametrize("mode", ["int8", "integer", "dynamic", "float16"])
def test_signatures_names_metadata_and_attached_files_are_kept(quantize, mode):
    model, archive = chain("RELU", 2).model(), io.BytesIO()
    with zipfile.ZipFile(archive, "w") as attached:
        attached.writestr("labels.txt", "cat\ndog")
    model.metadata, model.attached = {"author": b"someone"}, archive.getvalue()
    source = packing.pack(model)
    result, content = quantize(source, StackedSamples({"in_x": IMAGES}), mode=mode)
    before, after = (Interpreter(model_content=each) for each in (source, content))
    assert after.get_signature_list() == before.get_signature_list()
    for ports in (Interpreter.get_input_details, Interpreter.get_output_details):
        assert [each["name"] for each in ports(after)] == [each["name"] for each in ports(before)]
        assert {each["dtype"] for each in ports(after)} == {
            np.int8 if mode == "integer" else np.float32
        }
    assert Flatbuffer(content).metadata["author"] == b"someone"
    assert zipfile.ZipFile(io.BytesIO(content)).read("labels.txt") == b"cat\ndog"
    assert error(source, content).mean() < (0.001 if mode == "float16" else 0.05)
    narrowest = {"integer": "int8", "float16": "float16_weights"}.get(mode, mode)
    assert set(precisions(result).values()) == {narrowest}


def test_signatures_are_quantized_one_at_a_time(quantize):
    model, other = chain("RELU", 2).model(), chain("TANH", 2).model()
    (ports,) = other.signatures
    model.subgraphs += other.subgraphs
    model.signatures.append(Signature("other", 1, ports.inputs, ports.outputs))
    source = packing.pack(model)
    with pytest.warns(ConversionWarning, match="weights of 'other' are only float16"):
        _, half = quantize(source)
    result, content = quantize(half, signature="other")
    assert [layer.precision for layer in result.layers] == ["int8", "int8"]
    for name in ("serve", "other"):
        wanted, got = (Runner(each, name).run({"in_x": UNSEEN}) for each in (source, content))
        assert 0 < np.abs(got["out_0"] - wanted["out_0"]).mean() < 0.05


def test_what_cannot_be_quantized_is_said(quantize):
    source = chain(count=1).file()
    with fails("INVALID_ARGUMENT", "needs samples"):
        quantize(source, ())
    with fails("INVALID_ARGUMENT", "holds a NaN"):
        quantize(source, StackedSamples(IMAGES * np.nan))
    with pytest.warns(ConversionWarning, match="input 'x' has one value in all the samples"):
        quantize(source, StackedSamples(IMAGES * 0), tolerance=math.inf)
    with fails("INVALID_ARGUMENT", "already quantized"):
        quantize(quantize(source)[1])
    net = Net()
    net.add("TANH", net.input("x", 1, 8, 8, DEPTH))
    with pytest.warns(ConversionWarning, match="no float weights"):
        quantize(net.file())


@pytest.mark.large
@pytest.mark.filterwarnings("ignore::outboard.ConversionWarning")
@pytest.mark.parametrize(
    "name",
    [
        "resnet_cifar_float",
        "face_detection_short_fp16",
        "mnist_lstm_float",
        "made_lstm_while",
        "made_cond_if",
        "made_control_edges",
        "made_dynamic_batch",
        "made_resource_vars",
        "made_fp16_shared_weights",
    ],
)
def test_public_files_keep_their_outputs(ob, quantize, name):
    random, specs = np.random.default_rng(0), ob.tflite.load(path := model_path(name)).inputs
    samples = [
        {s.name: random.uniform(0, 1, np.abs(s.shape).astype(int)).astype(s.dtype) for s in specs}
        for _ in range(10)
    ]
    result, _ = quantize(path, samples)
    assert all(output.relative < 0.12 for output in result.verification.outputs.values())


@pytest.mark.large
@pytest.mark.usefixtures("cli_workers")
def test_the_command_reports_the_layers_that_it_kept(tmp_path):
    (source := tmp_path / "in.tflite").write_bytes(chain(culprit=2).file())
    np.save(tmp_path / "x.npy", IMAGES)
    command = ("tflite", "quantize", source, tmp_path / "out.tflite")
    assert "needs --samples" in cli(*command, status=2).stderr
    command += ("--samples", tmp_path / "x.npy", "--tolerance", 0.3)
    shown = cli(*command).stdout
    assert all(text in shown for text in ("3 in int8", "Sensitive layer", "c2", "Wrote"))
    layers = json.loads(cli(*command, "--json").stdout)["layers"]
    assert [each["name"] for each in layers if each["sensitive"]] == ["c2", "c3"]
