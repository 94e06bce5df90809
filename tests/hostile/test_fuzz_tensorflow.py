"""TensorFlow's files: archives, and graphs in binary and text form."""

import keras
import pytest
import tensorflow as tf
from google.protobuf import text_format
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from outboard_workers.tensorflow.formats import archive
from tests.hostile.mutating import (
    damage_message,
    damaged_bytes,
    damaged_text,
    damaged_zip,
)
from tests.hostile.packing import tarred, unzipped, zipped
from tests.hostile.searching import Target, attempted, search

X = [[1.0, 2.0]]


@pytest.fixture
def target(workers):
    with Target(workers, "tensorflow", native=True) as tensorflow:
        yield tensorflow


@pytest.fixture(scope="module")
def saved_model(tmp_path_factory):
    """The files of a SavedModel with a variable, by name."""
    module, folder = tf.Module(), tmp_path_factory.mktemp("saved")
    module.scale = tf.Variable([2.0, 3.0])
    serve = tf.function(lambda x: x * module.scale, input_signature=[tf.TensorSpec([None, 2])])
    tf.saved_model.save(module, str(folder), serve)
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def exercise(tensorflow, content):
    attempted(tensorflow.load(content).run, X)


def test_unpacking_stays_in_its_folder_and_within_its_room(tmp_path_factory):
    members = {"m/saved_model.pb": b"graph" * 20, "m/variables/" + "long" * 30: bytes(600)}

    def odd_archive(random):
        if random.random() < 0.5:
            return damaged_zip(random, members)
        whole = tarred(members, random.choice(("", "", "gz", "bz2", "xz")))
        return damaged_bytes(random, whole.rstrip(b"\0") + bytes(1024))

    def unpack(content):
        folder, granted = tmp_path_factory.mktemp("unpacked"), [0]
        (folder / "archive").write_bytes(content)
        try:
            archive.unpack(folder / "archive", folder / "inside", granted.append)
        finally:
            assert {path.name for path in folder.iterdir()} <= {"archive", "inside"}
            written = (path for path in folder.glob("inside/**/*") if path.is_file())
            assert sum(path.stat().st_size for path in written) <= max(granted)

    search(odd_archive, unpack, 200)


def test_saved_models(target, saved_model):
    def odd_saved_model(random):
        if random.random() < 0.3:
            return damaged_zip(random, saved_model)
        message = SavedModel.FromString(saved_model["saved_model.pb"])
        message.meta_graphs[0].ClearField("object_graph_def")  # Neither is read.
        message.meta_graphs[0].meta_info_def.ClearField("stripped_op_list")
        damage_message(random, message)
        return zipped({**saved_model, "saved_model.pb": message.SerializeToString()})

    search(odd_saved_model, exercise, 40, target)


def test_frozen_graphs(target):
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.float32, [None, 2], "x")
        tf.cond(tf.reduce_sum(x) > 0, lambda: x * [2.0, 3.0], lambda: -x, name="y")

    def odd_graph(random):
        message = graph.as_graph_def()
        match random.randrange(3):
            case 0:
                return damaged_text(random, text_format.MessageToString(message).encode())
            case 1:
                return damaged_bytes(random, message.SerializeToString(deterministic=True))
        damage_message(random, message)
        return message.SerializeToString()

    search(odd_graph, exercise, 100, target)


def test_keras_files(target, tmp_path):
    keras.Sequential([keras.Input([2]), keras.layers.Dense(2)]).save(path := tmp_path / "a.keras")
    members = unzipped(path.read_bytes())

    def odd_keras_file(random):
        return damaged_zip(random, members, favourites=["config.json"])

    search(odd_keras_file, exercise, 12, target)
