"""The worker on tflite-runtime 2.14, which lives in an environment of its own."""

from contextlib import suppress
from random import Random

import numpy as np
import pytest

from outboard.errors import InvalidModelError
from tests.support import Served, fails, installed
from tests.tflite.corpus import (
    MODELS,
    assert_recorded_partitions,
    expected,
    inputs_for,
    loadable,
    model_path,
)
from tests.tflite.strings import assert_echoes, echo


@pytest.fixture(scope="module")
def older():
    worker = Served("tflite", command=[installed("tflite-runtime/bin/outboard")])
    with worker.connect() as client:
        yield client.tflite
    worker.stop()


def test_it_takes_scalar_strings(older):
    assert_echoes(older.load(echo()))


def test_it_partitions_the_corpus(older):
    assert (older.info().runtime, older.info().runtime_version) == ("tflite-runtime", "2.14.0")
    for name in set(loadable(MODELS)) - {"l2_norm_composite"}:
        assert_recorded_partitions(older.load(model_path(name)), expected(name))
    with fails("INVALID_MODEL", "out of range"):
        older.load(model_path("l2_norm_composite"))


def test_it_runs_models_and_pieces_and_asks_its_own_xnnpack(older, ob, tmp_path):
    path = model_path("resnet_cifar_float")
    model, current = older.load(path), ob.tflite.load(path)
    current.split(segments=2).save(tmp_path)
    ((name, wanted),) = current.run(inputs_for(model)).items()
    for runnable in (model, older.load_pieces(tmp_path)):
        np.testing.assert_allclose(runnable.run(inputs_for(model))[name], wanted, atol=1e-5)
    assert [s.type for s in model.partition(delegate="xnnpack").subsets] == [1]
    looping = older.load(model_path("made_lstm_while"))
    assert looping.partition(delegate="xnnpack", subgraph=2).partitions > 0


def test_it_says_what_it_lacks(older, tmp_path):
    model = older.load(model_path("hello_world_float"))
    for call in (
        lambda: model.split(segments=2),
        lambda: model.partition(delegate="gpu"),
        lambda: model.partition(delegate="ethos-u"),
        lambda: older.optimize(model_path("hello_world_float"), tmp_path / "out.tflite"),
    ):
        with fails("UNSUPPORTED", r"outboard\[tflite\]"):
            call()


def test_damaged_files_never_reach_it(older):
    random = Random(0)
    for name in ("kws_int8", "made_lstm_while", "mnist_lstm_float", "split_concat"):
        whole = model_path(name).read_bytes()
        for length in random.sample(range(8, len(whole) - 16), 50):
            with fails("INVALID_MODEL", "damaged"):
                older.load(whole[:length])
        for _ in range(25):
            damaged = bytearray(whole)
            for place in random.sample(range(8, len(whole)), 20):
                damaged[place] = random.randrange(256)
            with suppress(InvalidModelError):
                older.load(bytes(damaged))
    with fails("INVALID_MODEL", "not a TFLite model"):
        older.load(b"something else")
    assert older.status().crashes == 0
