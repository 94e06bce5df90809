"""A tiny SavedModel, against its signature called in this process."""

import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

import outboard
from benchmarks.harness import Row, duration, race, tcp_worker

_WIDTH = 16
_CALLS_IN_A_BATCH = 100


def _save_tiny_model(folder: str) -> None:
    random, model = np.random.default_rng(0), tf.Module()
    model.weights = tf.Variable(random.random((_WIDTH, _WIDTH), np.float32))
    model.bias = tf.Variable(random.random(_WIDTH, np.float32))

    def dense(x: Any) -> dict[str, Any]:
        return {"y": tf.nn.relu(x @ model.weights + model.bias)}

    signature = tf.function(dense).get_concrete_function(tf.TensorSpec([None, _WIDTH], name="x"))
    tf.saved_model.save(model, folder, signatures=signature)


def savedmodel() -> Iterator[Row]:
    x = np.ones((1, _WIDTH), np.float32)
    with (
        tempfile.TemporaryDirectory() as folder,
        tcp_worker("tensorflow") as endpoint,
        outboard.connect(tensorflow=endpoint.address, token=endpoint.token) as ob,
    ):
        _save_tiny_model(folder)
        loaded = tf.saved_model.load(folder)
        signature = loaded.signatures["serving_default"]
        model = ob.tensorflow.load(folder)

        def in_process() -> Any:
            return signature(x=tf.constant(x))["y"].numpy()

        def in_a_batch() -> None:
            with ob.tensorflow.batch() as batch:
                for _ in range(_CALLS_IN_A_BATCH):
                    batch.add(model.run, x)

        np.testing.assert_allclose(model.run(x)["y"], in_process(), rtol=1e-6)
        direct, remote, empty = race(
            in_process, lambda: model.run(x), ob.tensorflow.info, rounds=20, calls=100
        )
        direct_again, batched = race(
            lambda: [in_process() for _ in range(_CALLS_IN_A_BATCH)], in_a_batch, rounds=20
        )
    detail = f"{duration(remote)} against {duration(direct)}"
    yield Row(
        "A tiny SavedModel, over its signature in-process", detail, remote / direct, "at most", 1.3
    )
    yield Row("A call that does nothing, over the same", duration(empty), empty / direct)
    each = duration(batched / _CALLS_IN_A_BATCH)
    yield Row("The tiny SavedModel in batches of 100, over the same", each, batched / direct_again)
