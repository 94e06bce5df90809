import codecs
import io
import shutil
import tarfile
import zipfile

import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

import outboard
from outboard.cli.sniffing import identify
from outboard.v1.publish_pb2 import ModelSettings
from outboard_workers.tensorflow import published
from tests.support import clean_temporary_folder, fails


def assert_close(got, wanted):
    """Which ops are fused, and so how they round, depends on the processor."""
    assert_allclose(got, wanted, rtol=1e-5, atol=1e-5)


def zipped(members):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def tarred(name, content=b"", **fields):
    member = tarfile.TarInfo(name)
    for field, value in {"size": len(content), **fields}.items():
        setattr(member, field, value)
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
        archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def test_a_tf1_model_equals_its_session(worker, tf1, tmp_path):
    model, other = worker.load(tf1.saved, device="CPU:1"), worker.load(tf1.saved)
    assert_close(model.run(tf1.x)["y"], tf1.y)
    assert model.run(["two", "ten"], signature="lookup")["ids"].tolist() == [2, -1]
    assert_array_equal(model.read_variables("weights")["weights"], tf1.weights)

    model.run(tf1.x, signature="train")
    assert_close(model.run(tf1.x)["y"], tf1.trained_y)
    assert_close(other.run(tf1.x)["y"], tf1.y)
    model.save(tmp_path / "trained")
    assert_close(worker.load(tmp_path / "trained").run(tf1.x)["y"], tf1.trained_y)

    other.assign_variables({"weights": np.zeros((3, 2), np.float32), "bias": [2, 4]})
    assert other.run(tf1.x)["y"].tolist() == [[6.75, 13.5]]


def test_tags_pick_a_graph(ob, tf1):
    assert_close(ob.tensorflow.load(tf1.saved, tags="eval").run(tf1.x)["scores"], tf1.scores)
    with fails("INVALID_ARGUMENT", r"\['serve'\], \['eval'\]"):
        ob.tensorflow.load(tf1.saved, tags="train")


def test_a_frozen_graph_finds_its_own_ends_or_takes_those_named(ob, tf1):
    model = ob.tensorflow.load(tf1.frozen)
    assert (model.format, model.variables) == ("GraphDef", ())
    assert model.signatures["serving_default"].inputs == (outboard.Spec("x", "float32", (-1, 3)),)
    assert_close(model.run({"x:0": tf1.x})["y"], tf1.y)
    both = ob.tensorflow.load(tf1.frozen, outputs=["y", "scores:0"]).run(tf1.x)
    assert list(both) == ["y", "scores"]
    tail = ob.tensorflow.load(tf1.frozen, inputs="scores")
    assert_close(tail.run(tf1.scores)["y"], tf1.y)
    with fails("INVALID_ARGUMENT", "no tensor 'z'"):
        ob.tensorflow.load(tf1.frozen, outputs="z")
    with fails("INVALID_MODEL", "not frozen"):
        ob.tensorflow.load(tf1.whole.SerializeToString(), outputs="y")


@pytest.mark.parametrize(
    "encode",
    [
        str.encode,
        lambda text: codecs.BOM_UTF8 + f"# caf\xe9\n{text}".replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-16"),
    ],
)
def test_a_graph_in_text_form_as_editors_save_it(ob, tf1, tmp_path, encode):
    graph = tf.compat.v1.GraphDef.FromString(tf1.frozen.read_bytes())
    (path := tmp_path / "graph.pbtxt").write_bytes(encode(str(graph)))
    assert identify(path) == ("tensorflow", path)
    assert_close(ob.tensorflow.load(path).run(tf1.x)["y"], tf1.y)


def test_a_text_model_with_a_vocabulary_file_equals_tensorflow(ob, save, tmp_path):
    (vocabulary := tmp_path / "vocabulary.txt").write_text("the\ncat\nsat\ncaf\xe9\n", "utf-8")

    class Text(tf.Module):
        def __init__(self):
            words = tf.lookup.TextFileInitializer(str(vocabulary), tf.string, -2, tf.int64, -1)
            self.table = tf.lookup.StaticVocabularyTable(words, 2)
            self.file = tf.saved_model.Asset(str(vocabulary))
            self.embeddings = tf.Variable(tf.random.normal([6, 4]))

        @tf.function(input_signature=[tf.TensorSpec([None], tf.string)])
        def embed(self, text):
            ids = self.table.lookup(tf.strings.split(text))
            mean = tf.reduce_mean(tf.gather(self.embeddings, ids), axis=1)
            return {"mean": mean, "vocabulary": tf.io.read_file(self.file)}

    folder, text = save(Text(), "embed"), ["the cat sat", "caf\xe9 noir"]
    vocabulary.unlink()
    direct = tf.saved_model.load(str(folder))
    wanted, model = direct.embed(text), ob.tensorflow.load(folder)
    assert len(model.variables) == 1  # Not those that only hold a file's path.
    clean_temporary_folder(ob.tensorflow)
    model.save(tmp_path / "copy.zip")
    clean_temporary_folder(ob.tensorflow)
    for got in (model.run(text), ob.tensorflow.load(tmp_path / "copy.zip").run(text)):
        assert_close(got["mean"], wanted["mean"])
        assert got["vocabulary"].item() == wanted["vocabulary"].numpy()


def test_a_keras_file_and_its_export_equal_keras(ob, convnet):
    model = ob.tensorflow.load(convnet.keras)
    assert (model.format, identify(convnet.keras)[0]) == ("Keras", "tensorflow")
    assert_allclose(model.run({"image": convnet.x})["logits"], convnet.y, atol=1e-5)
    assert_allclose(
        ob.tensorflow.load(convnet.saved).run(convnet.x)["output_0"], convnet.y, atol=1e-5
    )


def test_a_keras_file_with_a_vocabulary_and_several_ends(ob, tmp_path):
    text, extra = (
        keras.Input((1,), dtype="string", name="text"),
        keras.Input((2,), name="Extra data"),
    )
    ids = keras.layers.TextVectorization(vocabulary=["a", "b"], output_sequence_length=3)(text)
    scaled = keras.layers.Dense(1, name="scaled")(extra)
    model = keras.Model([text, extra], {"words": ids, "scaled": scaled})
    model.save(tmp_path / "text.keras")
    got = ob.tensorflow.load(tmp_path / "text.keras").run(
        {"text": [["b a c"]], "Extra data": [[1, 2]]}
    )
    wanted = model([tf.constant([["b a c"]]), tf.constant([[1.0, 2.0]])])
    assert list(got) == list(wanted)
    for name, value in wanted.items():
        assert_close(got[name], value)


def test_a_keras_model_that_was_built_by_a_call_takes_any_batch_size(ob, tmp_path):
    model, x = keras.Sequential([keras.layers.Dense(2, name="y")]), np.ones((5, 3), np.float32)
    model(x[:1])
    model.save(tmp_path / "called.keras")
    assert_allclose(ob.tensorflow.load(tmp_path / "called.keras").run(x)["y"], model(x), atol=1e-6)


@pytest.mark.large
def test_a_keras_application_equals_keras(ob, tmp_path):
    keras.utils.set_random_seed(0)
    model = keras.applications.MobileNetV2(
        (96, 96, 3), 0.35, weights=None, classifier_activation=None
    )
    images = np.random.default_rng(0).normal(size=(4, 96, 96, 3)).astype(np.float32)
    for layer in model.layers:  # Untrained statistics would shrink every output to nothing.
        layer.momentum = 0.0
    model(images, training=True)
    wanted = model(images).numpy()
    assert wanted.std(axis=0).min() > 1e-3
    model.save(tmp_path / "net.keras")
    model.export(str(tmp_path / "net"), verbose=False)
    direct = tf.saved_model.load(str(tmp_path / "net"))

    saved = ob.tensorflow.load(tmp_path / "net")
    assert_close(saved.run(images)["output_0"], direct.serve(images))
    got = ob.tensorflow.load(tmp_path / "net.keras").run(images)["predictions"]
    assert_allclose(got, wanted, atol=1e-3)
    saved.to_tflite(tmp_path / "net.tflite")
    (converted,) = ob.tflite.load(tmp_path / "net.tflite").run(images).values()
    assert_allclose(converted, wanted, atol=1e-3)


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "xztar"])
def test_an_archive_of_a_folder_with_what_a_mac_adds(ob, tf1, tmp_path, kind):
    shutil.copytree(tf1.saved, tmp_path / "in/model/1")
    (litter := tmp_path / "in/__MACOSX/model").mkdir(parents=True)
    (litter / "saved_model.pb").write_text("a resource fork")
    (tmp_path / "in/._model.pb").write_text("another")
    archive = tmp_path / shutil.make_archive(tmp_path / "model", kind, tmp_path / "in")
    assert identify(archive)[0] == "tensorflow"
    assert_close(ob.tensorflow.load(archive).run(tf1.x)["y"], tf1.y)


def test_a_version_folder_is_published_with_any_format(tf1, tmp_path):
    shutil.copy(tf1.frozen, tmp_path)
    (tmp_path / "labels.pbtxt").write_text("item { id: 1 }")
    assert identify(tmp_path / "frozen.pb")[0] == "tensorflow"
    for path in (tmp_path, tf1.frozen, tf1.saved):
        assert_close(published.open_model(path, ModelSettings()).infer([tf1.x])[0], tf1.y)


def test_what_is_not_a_whole_model_is_named(ob, tf1, tmp_path):
    graph = (tf1.saved / "saved_model.pb").read_bytes()
    shutil.copytree(tf1.saved, damaged := tmp_path / "damaged")
    next(damaged.glob("variables/*.data*")).write_bytes(b"short")
    whole = zipped({"saved_model.pb": graph})
    for source, cause in [
        (b"something else", "not a SavedModel's folder"),
        (tf1.frozen.read_bytes()[:-30], "cut short"),
        (b"node { name: 'x' opp: 'Const' }", "1:18.*opp"),
        (b"\x89HDF\r\n\x1a\n", "HDF5 file is damaged"),
        (tf1.saved / "variables", "no saved_model.pb"),
        (graph, "send its whole folder"),
        (whole[:-30], "damaged"),
        (zipped({"saved_model.pb": graph[:-30]}), "saved_model.pb is damaged"),
        (zipped({"saved_model.pb": "version https://git-lfs.github.com/spec/v1"}), "Git LFS"),
        (zipped({"a/saved_model.pb": graph, "b/saved_model.pb": graph}), "'a', 'b'"),
        (zipped({"a.zip": zipped({"b.zip": whole})}), "nested too deeply"),
        (damaged, "cannot be initialized: RestoreV2"),
    ]:
        with fails("INVALID_MODEL", cause):
            ob.tensorflow.load(source)


def test_an_archive_cannot_leave_its_folder(ob, tmp_path):
    target = str(tmp_path / "escaped")
    for archive, cause in [
        (zipped({"../" * 12 + target: "!"}), "outside its folder"),
        (zipped({"..\\" * 12 + target: "!"}), "outside its folder"),
        (tarred(target, b"!"), "outside its folder"),
        (tarred("assets", type=tarfile.SYMTYPE, linkname=str(tmp_path)), "a link"),
        (tarred("saved_model.pb", type=tarfile.LNKTYPE, linkname=target), "a link"),
    ]:
        with fails("INVALID_MODEL", cause):
            ob.tensorflow.load(archive)
    assert not list(tmp_path.iterdir())


def test_an_archive_cannot_expand_past_the_limits(workers):
    zeros = bytes(20 << 20)
    with workers.new_client(outboard.Options(max_bytes="2M")) as ob:
        for archive in (zipped({"saved_model.pb": zeros}), tarred("saved_model.pb", zeros)):
            with fails("QUOTA_EXCEEDED"):
                ob.tensorflow.load(archive)
        with fails("INVALID_MODEL", "oversized header"):
            ob.tensorflow.load(tarred("name", zeros, type=tarfile.GNUTYPE_LONGNAME))
        with fails("LIMIT_EXCEEDED", "at most 10000 entries"):
            ob.tensorflow.load(zipped({f"{n}/": "" for n in range(10_001)}))
        assert ob.tensorflow.memory().live_bytes == 0
