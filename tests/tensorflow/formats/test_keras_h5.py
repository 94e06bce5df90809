"""Keras's HDF5 files. Those of Keras 2 are written here as it wrote them."""

import json
import zipfile

import h5py
import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose

import outboard
from outboard.cli.sniffing import identify
from tests.support import cli, fails

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(2, 3)).astype(np.float32)
KERNEL, BIAS = RANDOM.normal(size=(3, 3)).astype(np.float32), np.float32([1, 0, -1])


def layer(kind, name, *calls, **settings):
    config = {"name": name, "trainable": True, "dtype": "float32", **settings}
    return {"class_name": kind, "name": name, "config": config, "inbound_nodes": list(calls)}


def functional(name, *layers, output):
    ends = {"input_layers": [[layers[0]["name"], 0, 0]], "output_layers": [output]}
    return {"class_name": "Model", "name": name, "config": {"name": name, "layers": layers, **ends}}


def sequential(*layers):
    return {"class_name": "Sequential", "config": list(layers)}


def keras_2_file(path, config, version="2.2.2", **weights):
    with h5py.File(path, "w") as file:
        file.attrs.update(keras_version=np.bytes_(version), model_config=json.dumps(config))
        for name, arrays in weights.items():
            group = file.create_group(f"model_weights/{name}")
            group.attrs["weight_names"] = np.array(list(arrays), "S")
            group.update(arrays)
    return path


def only(outputs):
    (array,) = outputs.values()
    return array


@pytest.fixture
def dense(tmp_path):
    first = layer("Dense", "d", units=3, activation="hard_sigmoid", batch_input_shape=[None, 3])
    first["config"]["kernel_initializer"] = {"class_name": "TheirOwn", "config": {}}
    weights = {"d/kernel:0": KERNEL, "d/bias:0": BIAS}
    return keras_2_file(tmp_path / "dense.h5", sequential(first), d=weights)


def test_keras_2s_hard_sigmoid_keeps_its_slope(ob, dense):
    model = ob.tensorflow.load(dense)
    assert (model.format, identify(dense)[0]) == ("Keras", "tensorflow")
    assert_allclose(only(model.run(X)), np.clip(0.2 * (X @ KERNEL + BIAS) + 0.5, 0, 1), atol=1e-6)


def test_a_partly_frozen_model_inside_another_with_operators(ob, tmp_path):
    base = functional(
        "base",
        layer("InputLayer", "in", batch_input_shape=[None, 3], sparse=False, ragged=False),
        layer("Dense", "a/frozen", [["in", 0, 0, {}]], units=3, use_bias=False, trainable=False),
        layer("Dense", "b", [["a/frozen", 0, 0, {}]], units=3, use_bias=False),
        output=["b", 0, 0],
    )
    last_two = [{"class_name": "__ellipsis__"}, {"start": 1, "stop": None, "step": None}]
    config = functional(
        "whole",
        layer("InputLayer", "x", batch_input_shape=[None, 3]),
        layer("TFOpLambda", "half", ["x", 0, 0, {"y": 2, "name": None}], function="math.truediv"),
        base | {"inbound_nodes": [[["half", 0, 0, {"training": False}]]]},
        layer(
            "TFOpLambda",
            "rest",
            ["_CONSTANT_VALUE", -1, 1.0, {"y": ["base", 1, 0]}],
            function="math.subtract",
        ),
        layer(
            "SlicingOpLambda",
            "y",
            ["rest", 0, 0, {"slice_spec": last_two}],
            function="__operators__.getitem",
        ),
        output=["y", 0, 0],
    )
    weights = {"b/kernel:0": KERNEL.T, "a/frozen/kernel:0": KERNEL}
    path = keras_2_file(tmp_path / "nested.h5", config, "2.13.1", base=weights)
    wanted = 1 - X / 2 @ KERNEL @ KERNEL.T
    assert_allclose(ob.tensorflow.load(path).run({"x": X})["y"], wanted[:, 1:], atol=1e-5)


def test_a_slice_whose_end_is_computed(ob, tmp_path):
    def sliced(name, source, index):
        call = [source, 0, 0, {"slice_spec": index}]
        return layer("SlicingOpLambda", name, call, function="__operators__.getitem")

    config = functional(
        "square",
        layer("InputLayer", "x", batch_input_shape=[None, 3]),
        layer("TFOpLambda", "sizes", ["x", 0, 0, {}], function="compat.v1.shape"),
        sliced("rows", "sizes", 0),
        sliced("y", "x", ["...", {"start": None, "stop": ["rows", 0, 0], "step": None}]),
        output=["y", 0, 0],
    )
    model = ob.tensorflow.load(keras_2_file(tmp_path / "net.h5", config, "2.13.1"))
    assert_allclose(only(model.run(X)), X[:, :2])


def test_a_mask_reaches_a_second_recurrent_layer(ob, tmp_path):
    config = sequential(
        layer("Masking", "m", batch_input_shape=[None, None, 3]),
        layer("SimpleRNN", "a", units=3, return_sequences=True, time_major=False),
        layer("SimpleRNN", "b", units=3),
    )
    weights = {"kernel:0": KERNEL / 4, "recurrent_kernel:0": KERNEL.T / 4, "bias:0": BIAS}
    model = ob.tensorflow.load(keras_2_file(tmp_path / "rnn.h5", config, a=weights, b=weights))
    padded = np.concatenate([X, 0 * X])
    assert_allclose(only(model.run(padded[None])), only(model.run(X[None])), atol=1e-6)


@pytest.mark.large
def test_a_models_folder_serves_one_and_inspect_reads_it(cli_workers, dense):
    with outboard.local("tensorflow", flags=["--models", str(dense.parent)]) as ob:
        assert only(ob.tensorflow.published("dense").run(X)).shape == (2, 3)
    assert "d_input" in cli("inspect", dense).stdout


@pytest.mark.parametrize("policy", ["float32", "float16", "mixed_float16"])
def test_keras_3s_file_goes_to_tflite(ob, tmp_path, policy):
    keras.utils.set_random_seed(0)
    x = keras.Input((3,), name="x")
    hidden = keras.layers.Dense(8, "hard_sigmoid", dtype=policy)(x)
    model = keras.Model(x, keras.layers.Dense(2, dtype=policy, name="y")(hidden))
    model.save(tmp_path / "net.h5")
    ob.tensorflow.load(tmp_path / "net.h5").to_tflite(tmp_path / "net.tflite")
    got = ob.tflite.load(tmp_path / "net.tflite").run(X)["y"]
    assert_allclose(got, model(X).numpy(), atol=1e-5 if policy == "float32" else 1e-2, strict=True)


@pytest.mark.parametrize(
    ("hazard", "reason", "said"),
    [
        (layer("Lambda", "f", function=["4wEA", None, None]), "INVALID_MODEL", "calls Python"),
        (layer("Lambda", "f", function="getcwd", module="os"), "INVALID_MODEL", "calls Python"),
        (layer("TFSMLayer", "f", filepath="other"), "INVALID_MODEL", "outside the model"),
        (layer("StringLookup", "f", vocabulary="words.txt"), "INVALID_MODEL", "vocabulary file"),
        ({"class_name": "StringLookup", "config": {"vocabulary": "a"}}, "INVALID_MODEL", "a vocab"),
        (layer("TFOpLambda", "f", function="io.read_file"), "UNSUPPORTED", "tf.io.read_file"),
        (layer("Capsule", "f"), "UNSUPPORTED", "'Capsule', which Keras does not define"),
    ],
)
def test_layers_that_run_python_or_read_files(ob, tmp_path, hazard, reason, said):
    wrapped = sequential(layer("TimeDistributed", "t", layer=hazard))
    with fails(reason, said):
        ob.tensorflow.load(keras_2_file(tmp_path / "net.h5", wrapped))


def virtual(file, name, other):
    layout = h5py.VirtualLayout((3,), "f")
    layout[:] = h5py.VirtualSource(other, "bias", (3,))
    file.create_virtual_dataset(name, layout)


@pytest.mark.parametrize(
    ("replace", "said"),
    [
        (lambda f, name, other: f.update({name: h5py.ExternalLink(other, "bias")}), "outside"),
        (lambda f, name, other: f.create_dataset(name, (3,), "f", external=other), "outside"),
        (virtual, "outside"),
        (lambda f, name, _: f.update({name: h5py.SoftLink("/")}), "is a link"),
        (lambda f, name, _: f.create_dataset(name, (1 << 40,), "f", chunks=True), "unpacks to"),
    ],
)
def test_weights_that_are_not_in_the_file(ob, dense, tmp_path, replace, said):
    with h5py.File(tmp_path / "other.h5", "w") as other:
        other["bias"] = BIAS
    with h5py.File(dense, "r+") as file:
        del file[name := "model_weights/d/d/bias:0"]
        replace(file, name, str(tmp_path / "other.h5"))
    with zipfile.ZipFile(tmp_path / "net.keras", "w") as archive:
        archive.writestr("config.json", "{}")
        archive.write(dense, "model.weights.h5")
    for path in (dense, tmp_path / "net.keras"):
        with fails("LIMIT_EXCEEDED" if said == "unpacks to" else "INVALID_MODEL", said):
            ob.tensorflow.load(path)


def test_files_that_hold_no_whole_model_say_so(ob, dense, tmp_path):
    keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)]).save_weights(
        tmp_path / "a.weights.h5"
    )
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file["images"] = X
    bare = sequential(layer("Dense", "d", units=3, batch_input_shape=[None, 3]))
    for source, said in (
        (keras_2_file(tmp_path / "bare.h5", bare), "no weights for layer 'd'"),
        (tmp_path / "a.weights.h5", "holds only weights"),
        (tmp_path / "data.h5", "holds no Keras model"),
        (dense.read_bytes()[:2000], "cut short"),
    ):
        with fails("INVALID_MODEL", said):
            ob.tensorflow.load(source)
