"""Publishing a model's files, which are read as the models folder reads them."""

import shutil

import numpy as np
import onnx
import pytest
import safetensors.torch
import tensorflow as tf
import torch

import outboard
from outboard.v1.publish_pb2 import PublishRequest
from outboard_examples import make_caffe_net
from tests.pytorch.onnx_models import in_onnxruntime, written
from tests.support import fails
from tests.tflite.corpus import model_path

X = np.float32([[1, -2, 3, 0.5]])


def answer(published, inputs=X):
    (output,) = published.run(inputs).values()
    return output


def test_weights_and_settings_beside_a_file_go_with_it(ob, name, tmp_path):
    untrained, beside, given = (torch.nn.Linear(4, 3) for _ in range(3))
    outboard.pytorch.export(untrained, X, path := tmp_path / "net.bundle")
    safetensors.torch.save_file(beside.state_dict(), tmp_path / "net.safetensors")
    safetensors.torch.save_file(given.state_dict(), weights := tmp_path / "other.safetensors")
    (tmp_path / "net.onnx").write_text("Another model of that name stays behind.")
    (tmp_path / "net.toml").write_text("inputs.input.shape = [1, 4]")
    for module, options in ((beside, {}), (given, {"weights": weights, "max_queue": 3})):
        served = ob.pytorch.publish(name, path, **options)
        assert answer(served) == pytest.approx(module(torch.tensor(X)).detach().numpy(), abs=1e-6)
        assert served.info().inputs[0].shape == (1, 4)
    first = ob.pytorch.list_models(name).models[0].versions[0]
    assert first.provenance.source == "net.bundle, net.safetensors, net.toml"


def test_onnx_with_external_data_too_large_for_one_message(ob, name, tmp_path):
    content = written("y = MatMul(x, w)", {"x": [1, 4]}, w=(4, 300_000))
    options = {"save_as_external_data": True, "location": "net.onnx.data"}
    onnx.save(onnx.load_from_string(content), path := tmp_path / "net.onnx", **options)
    progress = []
    with outboard.transfer_progress(lambda *done: progress.append(done)):
        served = ob.pytorch.publish(name, path)
    assert progress[-1] == (4_800_000, 4_800_000)
    np.testing.assert_allclose(answer(served), in_onnxruntime(content, X)[0], atol=1e-5)


def test_a_triton_folder_of_saved_models_gives_its_highest_version(ob, name, tmp_path):
    for version in (9, 10):
        module = tf.Module()
        module.scale = tf.Variable(float(version))
        function = tf.function(lambda x, m=module: {"y": x * m.scale}, autograph=False)
        signature = function.get_concrete_function(tf.TensorSpec([None, 4], name="x"))
        tf.saved_model.save(module, f"{tmp_path}/net/{version}/model.savedmodel", signature)
    (tmp_path / "net/config.pbtxt").write_text('input { name: "x" dims: [1, 4] }')
    (tmp_path / "net/.cache").symlink_to("absent")
    with pytest.warns(match="version 10, and not 9"):
        served = ob.tensorflow.publish(name, tmp_path / "net")
    assert (served.version, served.info().inputs[0].shape) == (1, (1, 4))
    assert answer(served) == pytest.approx(X * 10)
    older = tmp_path / "net/9/model.savedmodel/saved_model.pb"
    assert answer(ob.tensorflow.publish(name, older)) == pytest.approx(X * 9)


def test_a_net_by_its_definition_its_weights_or_their_folder(ob, name, tmp_path):
    make_caffe_net.main(tmp_path)
    definition = tmp_path / "deploy.prototxt"
    weights = (tmp_path / "weights.caffemodel").rename(definition.with_suffix(".caffemodel"))
    net, x = (
        ob.caffe.load(definition, weights),
        np.random.default_rng(0).random((1, 3, 32, 32), "f"),
    )
    for path in (definition, weights, tmp_path):
        assert answer(ob.caffe.publish(name, path), x) == pytest.approx(answer(net, x))


def test_files_that_cannot_be_served_are_not_stored(ob, name, tmp_path):
    sine = shutil.copyfile(model_path("hello_world_float"), tmp_path / "sine.tflite")
    (cut := tmp_path / "cut.tflite").write_bytes(sine.read_bytes()[:900])
    with fails("INVALID_MODEL"):
        ob.tflite.publish(name, cut)
    with fails("INVALID_ARGUMENT", "holds its own weights"):
        ob.tflite.publish(name, sine, weights=cut)
    with fails("INVALID_ARGUMENT", "no file's name ends in '.prototxt'"):
        ob.caffe.publish(name, sine)
    for paths, problem in [
        (["../a.tflite"], "not a path"),
        ([f"{tmp_path}/a.tflite"], "not a path"),
        (["a/b.tflite", "a"], "another has its path"),
        (["a.tflite", "b.tflite"], "send one model"),
    ]:
        files = {path: {"content": sine.read_bytes()} for path in paths}
        with fails("INVALID_ARGUMENT", problem):
            ob.tflite.call(PublishRequest(name=name, files=files))
    assert name not in [model.name for model in ob.tflite.list_models().models]


def test_only_inputs_with_no_type_are_converted(ob, name, tmp_path):
    (path := tmp_path / "net.onnx").write_bytes(written("y = Sub(a, b)", {"a": [1], "b": [1]}))
    served = ob.pytorch.publish(name, path)
    assert answer(served, {"b": [1], "a": np.float32([3.5])}) == [2.5]
    with fails("INVALID_ARGUMENT", "cannot hold 1e"):
        served.run({"a": [1e300], "b": [1]})
    with fails("INVALID_ARGUMENT", "must be FP32"):
        served.run({"a": np.float64([3.5]), "b": [1]})
