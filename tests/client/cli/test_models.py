"""``outboard models``. What the worker does with the files is in tests/serving/test_files.py."""

import json
import os
import pty
import shutil
import signal
import subprocess
from contextlib import contextmanager

import numpy as np
import pytest

from outboard._client.launch.discovery import locate
from tests.support import COMMAND, cli, eventually
from tests.tflite.corpus import model_path

SINE = "hello_world_float"


def models(*arguments, **options):
    return cli("models", *arguments, **options)


def as_json(*arguments):
    return json.loads(models(*arguments, "--json").stdout)


@pytest.fixture
def sine(tmp_path):
    return shutil.copyfile(model_path(SINE), tmp_path / "wave.tflite")


@contextmanager
def up(*arguments):
    command = [*COMMAND, "up", "tflite", "--port=0", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            eventually(lambda: locate("tflite"), 120)
            yield
        finally:
            process.send_signal(signal.SIGINT)


@pytest.mark.large
def test_a_model_from_its_publishing_to_its_removal(ob, cli_workers, sine, tmp_path):
    first = models("publish", sine, "--set", "max_queue=7", "--set", "device=cpu")
    assert "Published wave version 1 on tflite, from wave.tflite" in first.stdout
    assert "has no store" in first.stderr
    assert as_json("publish", sine, "--source", "[red]\x1b[2J")["version"] == 2

    np.savez(data := tmp_path / "data.npz", x=[[1.5]], y=[0], notes=["float64, and no name"])
    (answer,) = as_json("call", "wave", data)["outputs"].values()
    assert answer == [[pytest.approx(np.sin(1.5), abs=0.05)]]
    models("call", "wave", "[[0]]", "--version", 1, "-o", tmp_path / "y.npy")
    assert np.load(tmp_path / "y.npy").item() == pytest.approx(0, abs=0.05)

    assert as_json("rollback", "wave") == {"worker": "tflite", "name": "wave", "version": 1}
    (listed,) = as_json("list", "wave")["models"]
    assert listed["live_version"] == 1
    one = listed["versions"][0]
    assert (one["state"], one["origin"], one["calls"]) == ("ready", "store", 1)
    assert one["compute_seconds"] > 0
    assert one["provenance"]["size_bytes"] == sine.stat().st_size
    shown = models("list", "wave").stdout
    assert "1 (live)" in shown
    assert "[red]\\x1b[2J" in shown

    assert as_json("remove", "wave", 2)["versions"] == [2]
    controller, terminal = pty.openpty()
    os.write(controller, b"n\n")
    assert "Delete every version" in models("remove", "wave", stdin=terminal, status=130).stderr
    for descriptor in (controller, terminal):
        os.close(descriptor)
    assert "Removed version 1" in models("remove", "wave", stdin=subprocess.DEVNULL).stdout
    assert "no model 'wave'" in models("call", "wave", "[[0]]", status=1).stderr


def test_a_name_on_two_workers_is_not_guessed(ob, cli_workers, sine, tmp_path):
    (net := tmp_path / "net.prototxt").write_text(
        'input: "x" input_shape { dim: 1 dim: 1 } '
        'layer { name: "y" type: "ReLU" bottom: "x" top: "y" }'
    )
    published = [ob.tflite.publish("twice", sine), ob.caffe.publish("twice", net)]
    assert "on tflite and caffe; choose" in models("remove", "twice", status=2).stderr
    assert "for tflite and caffe; choose" in models("publish", tmp_path, status=2).stderr
    assert as_json("call", "twice", "[[-2]]", "--worker=caffe") == {"outputs": {"y": [[0]]}}
    assert [each.remove() for each in published] == [(1,), (1,)]


def test_mistakes_are_named_and_no_worker_is_started(sine):
    assert "start 'outboard up'" in models("publish", sine, status=1).stderr
    assert "start 'outboard up'" in models("list", status=1).stderr
    assert "max_batch_size" in models("publish", sine, "--set", "batch=2", status=2).stderr


@pytest.mark.large
def test_up_keeps_models_until_told_to_use_another_store(sine, tmp_path, monkeypatch):
    monkeypatch.setenv("OUTBOARD_STATE_DIR", str(tmp_path / "state"))
    with up():
        assert as_json("publish", sine)["store"] == str(tmp_path / "state/store")
    with up("--store", ""):
        assert as_json("list") == {
            "models": [],
            "stores": {"tflite": {"location": None, "problem": ""}},
        }
    with up():
        (answer,) = as_json("call", "wave", "[[1.5]]")["outputs"].values()
    assert answer == [[pytest.approx(np.sin(1.5), abs=0.05)]]
