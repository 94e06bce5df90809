"""A lease's model, published, answers as it does in the lease. On every worker."""

import warnings
import zipfile

import numpy as np
import pytest
import torch
from torch import nn

import outboard
from outboard.inference.v1 import inference_pb2
from outboard.pytorch import SGD, layers
from outboard.tflite.v1 import tflite_pb2
from outboard.v1 import publish_pb2
from tests.pytorch.conftest import convnet, exported, images
from tests.serving.conftest import states
from tests.support import Raw, fails, shared


def assert_close(got, expected):
    assert list(got) == list(expected)
    for key, value in expected.items():
        np.testing.assert_allclose(got[key], value, rtol=1e-5, atol=1e-6)


def load_trainable(ob, kind, tmp_path):
    if kind == "layers":
        stack = [layers.Conv(out_channels=2, kernel_size=3), layers.BatchNorm(), layers.Flatten()]
        return ob.pytorch.build(
            [1, 6, 6], [*stack, layers.Dropout(), layers.Linear(out_features=3)]
        )
    if kind == "bundle":
        outboard.pytorch.export(convnet(), images()[0], tmp_path / "net")
    else:
        with warnings.catch_warnings(action="ignore"):
            torch.jit.save(torch.jit.script(convnet()), tmp_path / "net")
    return ob.pytorch.load(tmp_path / "net")


@pytest.mark.parametrize("kind", ["bundle", "script", "layers"])
def test_each_version_keeps_the_weights_it_was_published_with(ob, name, kind, tmp_path):
    x, y = (each.numpy() for each in images())
    expected = {}
    with ob.new_client() as trainer:
        model = load_trainable(trainer, kind, tmp_path)
        optimizer = trainer.pytorch.optimizer(model, SGD(lr=0.1))
        for version in (1, 2, 3):
            optimizer.train_step(x, y, loss="cross_entropy")
            expected[version] = model.run(x[:1])
            assert model.publish(name).version == version
    assert not np.allclose(expected[2]["output"], expected[3]["output"])
    assert ob.pytorch.published(name).info().versions == (2, 3)
    assert_close(ob.pytorch.published(name).run(x[:1]), expected[3])
    assert_close(ob.pytorch.published(name, 2).run(x[:1]), expected[2])


def test_an_exported_models_guards_still_hold(ob, name):
    class Add(nn.Module):
        def forward(self, a, b):
            return a + b

    model = ob.pytorch.load(exported(Add(), torch.ones(3), torch.ones(3))).publish(name)
    for _ in range(2):
        assert model.run({"a": np.ones(3, "float32"), "b": np.ones(3, "float32")})["output"][0] == 2
        with fails("EXECUTION_FAILED", "Guard failed"):
            model.run({"a": np.ones(3, "float32"), "b": np.ones(1, "float32")})


def test_tflite(ob, name):
    model = ob.tflite.load(shared("tflite/models/made_dynamic_batch.tflite"))
    x = np.random.default_rng(0).random((3, *model.inputs[0].shape[1:]), "float32")
    assert_close(model.publish(name, max_batch_size=4, threads=2).run(x), model.run(x))
    model.publish(name)  # The settings carry over.
    assert ob.tflite.published(name, 2).run(x)
    assert ob.tflite.published(name, 2).statistics()[0].inference_count == 3


def test_caffe(ob, name):
    folder = shared("caffe/nets/mtcnn_pnet")
    net = ob.caffe.load(folder / "net.prototxt", folder / "weights.caffemodel")
    x = np.random.default_rng(0).random((2, 3, 20, 24), "float32")
    assert_close(net.publish(name, threads=1).run(x), net.run(x))


@pytest.mark.large
def test_tensorflow_strings_and_a_folder_shared_by_workers(ob, name, serve, shelf):
    import tensorflow as tf

    module = tf.Module()
    module.shout = tf.function(
        lambda text: {"loud": tf.strings.upper(text)},
        input_signature=[tf.TensorSpec([None], tf.string, "text")],
    )
    saved = shelf.folder / "shout/7/model.savedmodel"
    tf.saved_model.save(module, str(saved), module.shout)
    text, loud = np.array([b"a\0", b"", b"bc"], object), [b"A\0", b"", b"BC"]
    published = ob.tensorflow.load(saved).publish(name, max_batch_size=3, threads=1)
    assert published.run(text)["loud"].tolist() == loud

    with zipfile.ZipFile(shelf.folder / "zipped.zip", "w") as archive:
        for path in saved.rglob("*"):
            archive.write(path, path.relative_to(saved))
    shelf.put("faces.prototxt", shared("caffe/nets/mtcnn_pnet/net.prototxt").read_bytes())
    shelf.put("faces.caffemodel", shared("caffe/nets/mtcnn_pnet/weights.caffemodel").read_bytes())
    with outboard.local("tensorflow", "caffe", flags=["--models", str(shelf.folder)]) as both:
        assert states(both.caffe) == {("faces", "1"): ("READY", "")}
        assert states(both.tensorflow).keys() == {("shout", "7"), ("zipped", "1")}
        assert both.tensorflow.published("zipped").run(text)["loud"].tolist() == loud
        with Raw(both.addresses["tensorflow"]) as raw:
            typed = {"datatype": "BYTES", "shape": [3], "contents": {"bytes_contents": text}}
            reply = raw.call(inference_pb2.ModelInferRequest(model_name="shout", inputs=[typed]))
        assert reply.raw_output_contents == [b"\2\0\0\0A\0\0\0\0\0\2\0\0\0BC"]


def test_a_failed_publish_leaves_the_lease_and_the_old_version(ob, name):
    model = ob.pytorch.build([4], [layers.Linear(out_features=2)])
    for settings, reason, cause in [
        ({"instance": 2}, "INVALID_ARGUMENT", "instance"),
        ({"instances": 1000}, "INVALID_ARGUMENT", "from 0 to 64"),
        ({"device": "cuda:99"}, "DEVICE_NOT_FOUND", "cuda:99"),
        ({"inputs": {"x": {"shape": [1]}}}, "INVALID_ARGUMENT", "no input 'x'"),
        (
            {"load_timeout_seconds": 1e-9, "inputs": {"input": {"warm_up_shape": [1 << 24, 4]}}},
            "INVALID_MODEL",
            "load_timeout_seconds",
        ),
    ]:
        with fails(reason, cause):
            model.publish(name, **settings)
        assert name not in (each.name for each in ob.pytorch.published_models())
    first = model.publish(name)
    with fails("INVALID_MODEL", "train mode"):
        ob.pytorch.load(exported(nn.Dropout().train(), torch.ones(2))).publish(name)
    with fails("INVALID_ARGUMENT", "printable"):
        model.publish("two\nlines")
    assert first.info().versions == (1,)


def test_a_repeated_publish_makes_one_version(workers, ob, name):
    content = shared("tflite/models/hello_world_float.tflite").read_bytes()
    with Raw(workers.addresses["tflite"]).open() as raw:
        model = raw.call(tflite_pb2.LoadModelRequest(file={"content": content})).model
        request = publish_pb2.PublishRequest(model=model, name=name)
        assert [raw.call(request, sequence).version for sequence in (1, 1, 2)] == [1, 1, 2]


@pytest.mark.large
def test_weights_beside_a_model_replace_its_own(ob, serve, shelf, tmp_path):
    x, y = (each.numpy() for each in images())
    expected = {}
    for kind, stem in [("bundle", "bundle/1/model"), ("script", "script")]:
        model = load_trainable(ob, kind, tmp_path)
        ob.pytorch.optimizer(model, SGD(lr=0.1)).train_step(x, y, loss="cross_entropy")
        shelf.put(f"{stem}.{kind.replace('script', 'pt')}", (tmp_path / "net").read_bytes())
        model.save_weights(shelf.folder / f"{stem}.safetensors")
        expected[kind] = model.run(x)
    shelf.put("other.pt2", exported(nn.Linear(1, 1), torch.ones(2, 1)))
    shelf.put("other.safetensors", (shelf.folder / "script.safetensors").read_bytes())
    with serve("pytorch", "--models", shelf.folder).connect() as served:
        for kind, outputs in expected.items():
            assert_close(served.pytorch.published(kind).run(x), outputs)
        assert "other.safetensors cannot be used" in states(served.pytorch)["other", "1"][1]
