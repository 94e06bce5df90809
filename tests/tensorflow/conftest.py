from types import SimpleNamespace

import keras
import numpy as np
import pytest
import tensorflow as tf


@pytest.fixture(scope="session")
def save(tmp_path_factory):
    """Saves a module with these of its functions as signatures. The first is the default."""

    def save(module, *names):
        functions = [getattr(module, name) for name in names]
        signatures = dict(zip(("serving_default", *names[1:]), functions, strict=True))
        folder = tmp_path_factory.mktemp("models") / "model"
        tf.saved_model.save(module, str(folder), signatures)
        return folder

    return save


@pytest.fixture
def worker(ob):
    """A lease with three logical CPUs."""
    ob.tensorflow.configure(cpus=3)
    return ob.tensorflow


@pytest.fixture(scope="session")
def tf1(tmp_path_factory):
    """A TensorFlow 1 SavedModel, its frozen graph, and what a session computes from it.

    It has a reference variable, a resource variable, a loop, a vocabulary and an optimizer.
    """
    v1, folder = tf.compat.v1, tmp_path_factory.mktemp("tf1")
    (vocabulary := folder / "words.txt").write_text("zero\none\ntwo\n")
    x_value = np.float32([[1, 2, 3]])
    with tf.Graph().as_default() as graph, v1.Session() as session:
        x, words = v1.placeholder(tf.float32, [None, 3], "x"), v1.placeholder(tf.string, [None])
        weights = v1.get_variable("weights", [3, 2], use_resource=False)
        bias = v1.get_variable("bias", [2], use_resource=True)
        scores = tf.identity(x @ weights + bias, "scores")
        v1.disable_control_flow_v2()
        try:
            loop = tf.while_loop(lambda n, _: n < 3, lambda n, y: (n + 1, y * 1.5), (0, scores))
        finally:
            v1.enable_control_flow_v2()
        y = tf.identity(loop[1], "y")
        path = tf.constant(str(vocabulary))
        initializer = tf.lookup.TextFileInitializer(path, tf.string, -2, tf.int64, -1)
        ids = v1.lookup.StaticHashTable(initializer, -1).lookup(words)
        loss = tf.reduce_mean(tf.square(scores))
        (trained,) = tf.tuple([loss], [v1.train.AdamOptimizer(0.1).minimize(loss)])
        session.run(v1.global_variables_initializer())

        signature = v1.saved_model.predict_signature_def
        builder = v1.saved_model.Builder(str(folder / "saved"))
        builder.add_meta_graph_and_variables(
            session,
            ["serve"],
            {
                "serving_default": signature({"x": x}, {"y": y}),
                "lookup": signature({"words": words}, {"ids": ids}),
                "train": signature({"x": x}, {"loss": trained}),
            },
            assets_collection=[path],
            main_op=v1.tables_initializer(),
        )
        builder.add_meta_graph(["eval"], {"score": signature({"x": x}, {"scores": scores})})
        builder.save()
        frozen = v1.graph_util.convert_variables_to_constants(session, graph.as_graph_def(), ["y"])
        (folder / "frozen.pb").write_bytes(frozen.SerializeToString())
        wanted = session.run({"y": y, "scores": scores, "weights": weights}, {x: x_value})
        session.run(trained, {x: x_value})
        wanted["trained_y"] = session.run(y, {x: x_value})
        whole = graph.as_graph_def()
    vocabulary.unlink()
    return SimpleNamespace(
        saved=folder / "saved", frozen=folder / "frozen.pb", whole=whole, x=x_value, **wanted
    )


@pytest.fixture(scope="session")
def convnet(tmp_path_factory):
    """A Keras model, with the paths of its .keras file and its exported SavedModel."""
    layers, folder = keras.layers, tmp_path_factory.mktemp("convnet")
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input((8, 8, 3), name="image"),
            layers.Conv2D(8, 3, activation="relu"),
            layers.BatchNormalization(),
            layers.Dropout(0.5),
            layers.Flatten(),
            layers.Dense(50, name="logits"),
        ]
    )
    model.save(folder / "net.keras")
    model.export(str(folder / "net"), verbose=False)
    images = np.random.default_rng(0).random((16, 8, 8, 3), np.float32)
    return SimpleNamespace(
        keras=folder / "net.keras", saved=folder / "net", x=images, y=model(images).numpy()
    )
