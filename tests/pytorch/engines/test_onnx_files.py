"""Published ONNX files, against onnxruntime called directly."""

import io
import json
import zipfile

import numpy as np
import onnx
import onnxruntime
import psutil
import pytest
import safetensors.numpy
import torch
from onnx import helper
from torch import nn

from outboard.errors import DeviceNotFoundError
from outboard_workers.interchange import session
from tests.pytorch.onnx_models import assert_close, in_onnxruntime, noise, traced, written
from tests.serving.conftest import instances
from tests.support import fails, shared

X = noise("x", 5, 4)
DENSE = written("y = MatMul(x, w)", {"x": ("n", 4)}, w=(4, 300))


def parsed(text):
    header = '<ir_version: 8, opset_import: ["": 17, "ai.onnx.ml": 3]>'
    return onnx.parser.parse_model(f"{header} test {text}").SerializeToString()


def forest(kind, labels):
    """As scikit-learn's and LightGBM's converters write one. The last declares 1 label."""
    attribute = {"string": "classlabels_strings", "int64": "classlabels_int64s"}[kind]
    classes = f"{attribute} = {json.dumps(labels, ensure_ascii=False)}"
    return parsed(f"""(float[N, 4] x) => ({kind}[1] label, seq(map({kind}, float)) scores) {{
        label, table = ai.onnx.ml.TreeEnsembleClassifier <{classes},
            nodes_treeids = [0, 0, 0], nodes_nodeids = [0, 1, 2], nodes_featureids = [1, 0, 0],
            nodes_modes = ["BRANCH_LEQ", "LEAF", "LEAF"], nodes_values = [0.0, 0.0, 0.0],
            nodes_truenodeids = [1, 0, 0], nodes_falsenodeids = [2, 0, 0],
            class_treeids = [0, 0, 0, 0], class_nodeids = [1, 1, 2, 2], class_ids = [0, 1, 1, 2],
            class_weights = [0.9, 0.1, 0.3, 0.7]> (x)
        scores = ai.onnx.ml.ZipMap <{classes}> (table)
    }}""")


def with_external_data(location):
    """The model and its data."""
    model = onnx.ModelProto.FromString(DENSE)
    data = (weight := model.graph.initializer[0]).raw_data
    onnx.external_data_helper.set_external_data(weight, location)
    weight.ClearField("raw_data")
    return model, data


@pytest.mark.parametrize(
    ("kind", "labels"), [("string", ["pear", "fig", "açaí"]), ("int64", [7, 3, 5])]
)
def test_a_classifiers_maps_are_a_table_whose_classes_are_in_the_metadata(load, kind, labels):
    file = forest(kind, labels)
    model = load(kind, {f"{kind}.onnx": file, f"{kind}.toml": "max_batch_size = 8"})
    label, maps = in_onnxruntime(file, X)
    classes = json.loads(model.info().properties["classes.scores"])
    got = model.run(X)
    assert [e.decode() if kind == "string" else e for e in got["label"]] == list(label)
    assert len(set(label)) == 2
    assert [dict(zip(classes, row, strict=True)) for row in got["scores"].tolist()] == maps
    assert model.info().outputs[1].shape == (-1, 3)


def test_text_goes_in_and_out_as_utf8(load):
    file = parsed("""(string[N] x) => (string[N] y, int64[N] code) {
        y = Identity(x)
        code = ai.onnx.ml.LabelEncoder <keys_strings = ["café", "tea"], values_int64s = [1, 2]> (x)
    }""")
    model, words = load("text", {"text.onnx": file}), ["tea", "café", ""]
    got = model.run(np.array(words, object))
    assert [each.decode() for each in got["y"]] == words
    assert got["code"].tolist() == in_onnxruntime(file, np.array(words, object))[1].tolist()
    assert got["code"].tolist() == [2, 1, -1]
    with fails("INVALID_ARGUMENT", "'x' must be UTF-8"):
        model.run(np.array([b"caf\xe9"], object))


def test_lowering_text_needs_no_locale_to_be_installed(load):
    file = parsed("""(string[N] x) => (string[N] y) {
        y = StringNormalizer <case_change_action = "LOWER"> (x)
    }""")
    words = ["CAFÉ", "Привет", "Tea"]
    got = load("lower", {"lower.onnx": file}).run(np.array(words, object))["y"]
    assert [each.decode() for each in got] == [word.lower() for word in words]


def test_each_tensor_of_a_sequence_is_an_output(load):
    file = parsed("""(float[N, 4] x) => (seq(float[4]) rows, float[N, 4] y) {
        rows = SplitToSequence <keepdims = 0> (x)
        y = Neg(x)
    }""")
    model = load("sequence", {"sequence.onnx": file})
    for count in (3, 3, 1, 0, 2):
        rows, y = in_onnxruntime(file, X[:count])
        got = model.run(X[:count])
        assert list(got) == [*(f"rows_{at}" for at in range(count)), "y"]
        assert_close(got.values(), [*rows, y])


def test_a_quantized_recurrent_file(load):
    file = written(
        "q, scale, zero = DynamicQuantizeLinear(x) whole = MatMulInteger(q, w, zero) "
        "real = Cast <to = 1> (whole) z = Mul(real, scale) "
        "y, h = LSTM <hidden_size = 2> (z, into, back)",
        {"x": ("steps", "n", 4)},
        "y h",
        w=np.arange(-6, 6, dtype=np.int8).reshape(4, 3),
        into=(1, 8, 3),
        back=(1, 8, 2),
    )
    model, x = load("quantized", {"quantized.onnx": file}), noise("x", 6, 2, 4)
    assert_close(model.run(x).values(), in_onnxruntime(file, x))
    assert model.info().properties["engine"] == "onnxruntime"


def test_a_real_model_with_branches_and_state_as_inputs(load):
    file = shared("onnx/silero_vad.onnx").read_bytes()
    model = load("vad", {"vad.onnx": file})
    inputs = {"input": noise("a", 1, 512), "state": noise("s", 2, 1, 128), "sr": np.array(16000)}
    assert_close(model.run(inputs).values(), in_onnxruntime(file, *inputs.values()))


@pytest.mark.parametrize(
    ("name", "path", "location"),
    [
        ("loose", "loose.onnx", "loose.onnx.data"),
        ("hub", "hub.onnx", "hub.onnx_data"),
        ("nested", "nested/1/model.onnx", "weights/all.bin"),
    ],
)
def test_external_data_of_a_weight_that_is_also_an_input(load, name, path, location):
    model, data = with_external_data(location)
    model.graph.input.append(helper.make_tensor_value_info("w", 1, (4, 300)))
    beside = path.removesuffix(path.rpartition("/")[2]) + location
    served = load(name, {path: model.SerializeToString(), beside: data})
    assert [spec.name for spec in served.info().inputs] == ["x"]
    assert_close(served.run(X).values(), in_onnxruntime(DENSE, X))


def test_a_file_zipped_with_its_data(load):
    model, data = with_external_data("data")
    with zipfile.ZipFile(zipped := io.BytesIO(), "w") as archive:
        archive.writestr("model.onnx", model.SerializeToString())
        archive.writestr("data", data)
    served = load("zipped", {"zipped.onnx": zipped.getvalue()})
    assert_close(served.run(X).values(), in_onnxruntime(DENSE, X))


def test_external_data_comes_only_from_the_models_folder(load, tmp_path):
    (outside := tmp_path / "data").write_bytes(with_external_data("")[1])
    for location in (str(outside), "../" * 20 + str(outside), "missing"):
        model, _ = with_external_data(location)
        with fails("UNSUPPORTED", "External data|missing"):
            load("outside", {"outside.onnx": model.SerializeToString()})


def test_a_file_from_train_mode_with_a_fixed_batch_infers_on_any_batch(load):
    module = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(), nn.Linear(6, 2))
    module[1].momentum = 0.0  # Or the export itself would move the statistics.
    file = traced(
        module,
        torch.from_numpy(X[:2]),
        training=torch.onnx.TrainingMode.TRAINING,
        do_constant_folding=False,
    )
    got = load("trained", {"trained.onnx": file}).run(X)
    assert_close(got.values(), [module.eval()(torch.from_numpy(X))])


def test_a_fixed_batch_whose_rows_mix_stays_fixed(load):
    file = written("y = Softmax <axis = 0> (x)", {"x": (2, 4)})
    assert load("mixing", {"mixing.onnx": file}).info().inputs[0].shape == (2, 4)


def test_weights_beside_the_file_replace_its_own(load):
    weights = safetensors.numpy.save({"w": (new := noise("new", 4, 300))})
    model = load("tuned", {"tuned.onnx": DENSE, "tuned.safetensors": weights})
    assert_close(model.run(X).values(), [X @ new])
    assert model.info().properties["engine"] == "onnxruntime"


def test_a_leases_model_is_served_with_the_weights_that_it_has_now(ob):
    model = ob.pytorch.load(DENSE)
    model.load_state_dict({"w": (new := noise("new", 4, 300))})
    served = model.publish("engines-leased")
    assert_close(served.run(X).values(), [X @ new])
    assert served.info().properties["engine"] == "onnxruntime"
    served.unload()


def test_threads(load, worker):
    def threads_of(name, count):
        load(name, {f"{name}.onnx": DENSE, f"{name}.toml": f"threads = {count}"})
        return max(instances(worker), key=psutil.Process.create_time).num_threads()

    assert threads_of("five", 5) - threads_of("one", 1) == 4


@pytest.mark.parametrize(
    ("file", "settings", "reason", "cause"),
    [
        (DENSE, 'engine = "eager"', "INVALID_ARGUMENT", "onnxruntime serves ONNX files"),
        (DENSE, 'engine = "tensorrt"', "INVALID_ARGUMENT", "no engine 'tensorrt'"),
        (DENSE, 'device = "cuda:77"', "DEVICE_NOT_FOUND", "cuda:77"),
        (DENSE[:100], "", "INVALID_MODEL", "cut short"),
        (written("y = acme.Frob(x)", {"x": (1, 4)}), "", "UNSUPPORTED", "Frob"),
        (written("y = Cast <to = 16> (x)", {"x": ("n",)}), "", "UNSUPPORTED", "bfloat16"),
        (
            parsed("(seq(float[4]) x) => (int64 y) { y = SequenceLength(x) }"),
            "",
            "UNSUPPORTED",
            "'x' is 'sequence'",
        ),
    ],
    ids=["eager", "engine", "device", "cut", "op", "type", "sequence"],
)
def test_refusals(load, file, settings, reason, cause):
    with fails(reason, cause):
        load("refused", {"refused.onnx": file, "refused.toml": settings})


@pytest.mark.skipif(onnxruntime.get_device() != "CPU", reason="onnxruntime is built for a GPU")
def test_a_session_for_a_gpu_never_falls_back_on_the_cpu(monkeypatch):
    with pytest.raises(DeviceNotFoundError, match="install onnxruntime-gpu"):
        session.open_session(DENSE, gpu=0)
    # As with a GPU build that cannot load CUDA: onnxruntime only warns.
    monkeypatch.setattr(session, "_cuda_provider", lambda *_: "CUDAExecutionProvider")
    with pytest.warns(UserWarning, match="CUDA"), pytest.raises(DeviceNotFoundError, match="none"):
        session.open_session(DENSE, gpu=0)


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_on_cuda(load):
    model = load("cuda", {"cuda.onnx": DENSE, "cuda.toml": 'device = "cuda:0"'})
    assert_close(model.run(X).values(), in_onnxruntime(DENSE, X))
    assert "MatMul" not in model.info().properties.get("ops_on_cpu", "")
