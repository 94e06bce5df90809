"""A store of any format opens whole. ``stored/stores`` has one of each, for all four workers.

Run this module to write that of a new format. Those that are there are never written again.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest

import outboard
from outboard import wire
from outboard_workers.store.records import FORMAT
from tests.promises import storing
from tests.store.conftest import answer, times

STORES = Path(__file__).parent / "stored/stores"
FIRST = STORES.with_name("0.1.0")
NET = b"""input: "x" input_shape { dim: 1 dim: 2 }
layer { name: "triple" type: "Power" bottom: "x" top: "y" power_param { scale: 3 } }"""
ENGINES = ("eager", "onnxruntime")
X = np.float32([[1, 2]])


def write(ob):
    import tensorflow as tf

    for factor in (1, 2, 3):
        model = ob.tflite.load(times(factor))
        model.publish("m", instances=factor, author="ci", source=f"run {factor}")
    ob.tflite.published("m").rollback(2)
    ob.tflite.published("m").remove(3)

    ob.caffe.load(NET).publish("triple", author="ci")
    for engine in ENGINES:
        ob.pytorch.load(FIRST / "model.bundle").publish(engine, engine=engine, author="ci")
    with tf.Graph().as_default() as graph:
        tf.multiply(tf.compat.v1.placeholder(tf.float32, [None, 2], "x"), 3, name="y")
    ob.tensorflow.load(graph.as_graph_def().SerializeToString()).publish("triple", author="ci")


@pytest.mark.parametrize("store", sorted(STORES.iterdir()), ids=lambda store: store.name)
@pytest.mark.parametrize("names", [["tflite"], pytest.param(wire.WORKERS, marks=pytest.mark.large)])
def test_a_store_serves_what_it_held_and_takes_more(store, names, tmp_path):
    with outboard.local(*names, store=shutil.copytree(store, tmp_path / "store")) as ob:
        for engine in ENGINES if "pytorch" in names else ():
            (logits,) = ob.pytorch.published(engine).run(storing.X).values()
            assert ob.pytorch.published(engine).info().properties["engine"] == engine
            with np.load(FIRST / "expected.npz") as expected:
                assert logits == pytest.approx(expected["bundle"], abs=1e-5)
        for name in {"tensorflow", "caffe"}.intersection(names):
            (tripled,) = ob.worker(name).published("triple").run(X).values()
            assert tripled.tolist() == [[3, 6]], name
        assert [answer(ob.tflite.published("m", n)) for n in (None, 1, 2)] == [2, 1, 2]
        (listed,) = ob.tflite.list_models().models
        assert [each.provenance.source for each in listed.versions] == ["run 1", "run 2"]
        assert ob.tflite.load(times(4)).publish("m").version == 4


def test_the_format_that_is_written_today_has_a_store():
    assert (STORES / str(FORMAT)).is_dir()


if __name__ == "__main__":
    (target := STORES / str(FORMAT)).mkdir(parents=True)
    with outboard.local(store=target) as client:
        write(client)
