"""Loading, swapping, unloading, crashes and queues."""

import os
import shutil
import signal
import threading

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

import outboard
from outboard.errors import InvalidArgumentError
from outboard_workers.serving.front import settings
from tests.serving.conftest import descriptors, instances, states
from tests.support import eventually, fails, is_gone, scrape, shared

X = np.full((1, 1), 1.5, "float32")
READY = ("READY", "")


def direct(model, x):
    interpreter = Interpreter(str(shared(f"tflite/models/{model}.tflite")))
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], x)
    interpreter.invoke()
    return interpreter.get_tensor(interpreter.get_output_details()[0]["index"])


def only(outputs):
    (value,) = outputs.values()
    return value


def test_every_layout_is_served_and_one_bad_model_stops_no_other(serve, shelf):
    shelf.put("file.v2.tflite")
    shelf.put("folder/anything.tflite")
    for version in (1, 2, 10):
        shelf.put(f"versions/{version}/model.tflite")
    shelf.put("versions/config.pbtxt", b"")
    shelf.put("falls_back/1/model.tflite")
    shelf.put("falls_back/2/model.tflite", b"version https://git-lfs.github.com/spec/v1\n")
    shelf.put("broken.tflite", b"not a model")
    shelf.put("two/a.tflite")
    shelf.put("two/b.tflite")
    shelf.put("misspelt.tflite")
    shelf.put("misspelt.toml", b"instance = 2")
    shelf.put("fixed_batch.tflite", "mnist_lstm_float")
    shelf.put("fixed_batch.toml", b"max_batch_size = 8")
    for ignored in ("another_workers.pt2", "another/1/model.pt2", "._file.tflite", "notes.txt"):
        shelf.put(ignored, b"")
    with serve("tflite", "--models", shelf.folder).connect() as ob:
        index = states(ob.tflite)
        ready = {key for key, state in index.items() if state == READY}
        assert ready == {
            ("file.v2", "1"),
            ("folder", "1"),
            ("versions", "2"),
            ("versions", "10"),
            ("falls_back", "1"),
        }
        causes = {
            ("broken", "1"): "TFL3",
            ("falls_back", "2"): "Git LFS",
            ("two", "1"): "a.tflite, b.tflite",
            ("misspelt", ""): "misspelt.toml cannot be used: there is no setting 'instance'",
            ("fixed_batch", "1"): "cannot be batched",
        }
        assert index.keys() - ready == causes.keys()
        for key, cause in causes.items():
            assert index[key][0] == "UNAVAILABLE"
            assert cause in index[key][1]
        for name, version in ready:
            assert only(ob.tflite.published(name, int(version)).run(X)) == direct(
                "hello_world_float", X
            )
        assert ob.tflite.published("versions").info().versions == (2, 10)
        with fails("MODEL_NOT_FOUND", "it serves 10, 2"):
            ob.tflite.published("versions", 1).run(X)
        with fails("MODEL_NOT_READY", "TFL3"):
            ob.tflite.published("broken").run(X)
        assert ob.tflite.status().ready
        assert ob.tflite.status().leases == 0


def test_versions_swap_under_load_with_no_failed_request(serve, shelf, threads):
    shelf.put("m/1/model.tflite")
    shelf.put("m.toml", b"versions = 1\ninstances = 2")
    worker = serve("tflite", "--models", shelf.folder, "--models-poll", 0.1)
    stop = threading.Event()
    with worker.connect(retry_for=0) as ob:
        model = ob.tflite.published("m")

        def hammer():
            while not stop.is_set():
                assert only(model.run(X)) == expected

        expected, old = direct("hello_world_float", X), instances(worker)
        callers = [threads.submit(hammer) for _ in range(4)]
        try:
            for version in (2, 3):  # Found by polling.
                shelf.put(f"m/{version}/model.tflite")
                eventually(lambda: model.info().versions == (version,))  # noqa: B023
            for _ in range(3):  # Overwritten, and loaded by request.
                shelf.put("m/3/model.tflite")
                model.load()
            shelf.put("m/3/model.tflite", b"damaged")
            with fails("INVALID_MODEL"):
                model.load()
            eventually(lambda: "TFL3" in states(ob.tflite)["m", "3"][1])
            eventually(lambda: model.statistics()[0].inference_count > 20)
        finally:
            stop.set()
        for caller in callers:
            caller.result()
        assert all(is_gone(process.pid) for process in old)
        eventually(lambda: len(instances(worker)) == 2)


def test_unloading_returns_everything_and_outlasts_polling(serve, shelf, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    flags = ("--models", shelf.folder, "--models-poll", 0.1)
    worker = serve("tflite", *flags, env={"TMPDIR": str(scratch)})
    with worker.connect() as ob:
        assert not states(ob.tflite)
        before = descriptors(worker)
        shelf.put("m.tflite")
        model = ob.tflite.published("m")
        eventually(model.is_ready)
        model.unload()
        assert not instances(worker)
        assert not list(scratch.glob("*/[!.]*"))
        eventually(lambda: descriptors(worker) <= before)
        shelf.put("m.tflite")
        shelf.put("later.tflite")
        eventually(ob.tflite.published("later").is_ready)
        assert states(ob.tflite)["m", "1"] == ("UNAVAILABLE", "unloaded")
        with fails("MODEL_NOT_READY", "unloaded"):
            model.run(X)
        model.load()
        model.run(X)

        shelf.folder.rename(away := tmp_path / "away")  # As when a network volume drops out.
        worker.logged("(cannot read)")
        model.run(X)
        away.rename(shelf.folder)
        (shelf.folder / "m.tflite").unlink()
        eventually(lambda: states(ob.tflite).keys() == {("later", "1")})
        for name in ("m", "../later", ""):
            with fails("MODEL_NOT_FOUND"):
                ob.tflite.published(name).load()


@pytest.mark.large
def test_a_crashed_model_restarts_with_back_off_from_its_own_copy(serve, shelf):
    shelf.put("m.tflite")
    worker = serve("tflite", "--models", shelf.folder, "--models-poll", 0)
    shutil.rmtree(shelf.folder)
    with worker.connect(retry_for=0) as ob, worker.connect(retry_for=30) as patient:
        model = ob.tflite.published("m")
        for pause in ("0.5", "1"):
            (process,) = instances(worker)
            process.kill()
            worker.logged(f"(restarts in {pause} s: .*SIGKILL)")
            patient.tflite.published("m").run(X)
        instances(worker)[0].kill()
        worker.logged("(restarts in 2 s)")
        assert not model.is_ready()
        assert "restarting" in states(ob.tflite)["m", "1"][1]
        with fails("MODEL_NOT_READY", "restarting"):
            model.run(X)
        eventually(model.is_ready)
        assert ob.tflite.status().crashes == 3


def test_other_instances_cover_for_one_that_died(serve, shelf):
    shelf.put("m.tflite")
    shelf.put("m.toml", b"instances = 2")
    worker = serve("tflite", "--models", shelf.folder)
    with worker.connect(retry_for=0) as ob:
        (victim := instances(worker)[-1]).kill()
        worker.logged("(restarts in)")
        assert is_gone(victim.pid)
        ob.tflite.published("m").run(X)
        eventually(lambda: len(instances(worker)) == 2)


def test_a_full_queue_refuses_while_the_model_is_stuck(serve, shelf, threads):
    shelf.put("m.tflite")
    shelf.put("m.toml", b"max_queue = 2")
    worker = serve("tflite", "--models", shelf.folder, "--metrics-listen", "127.0.0.1:0")
    with worker.connect() as ob:
        model, (process,) = ob.tflite.published("m"), instances(worker)
        process.suspend()
        taken = []
        for count in (1, 2, 3):
            taken.append(threads.submit(model.run, X))
            eventually(lambda: scrape(worker)["outboard_calls_in_flight",] == count)  # noqa: B023
        eventually(lambda: scrape(worker)["outboard_model_queue_depth", "m"] == 2)
        with fails("QUEUE_FULL") as caught:
            model.run(X)
        assert caught.value.code.name == "RESOURCE_EXHAUSTED"
        process.resume()
        assert all(each.result() for each in taken)
        now = scrape(worker)
        assert now["outboard_model_requests_total", "m", "success"] == 3
        assert now["outboard_model_requests_total", "m", "failure"] == 1
        assert now["outboard_model_ready", "m"] == 1


def test_a_model_that_was_unloaded_does_not_count_as_down(serve, shelf):
    shelf.put("resting.tflite")
    shelf.put("broken.tflite", b"not a model")
    worker = serve("tflite", "--models", shelf.folder, "--metrics-listen", "127.0.0.1:0")
    with worker.connect() as ob:
        ob.tflite.published("resting").unload()
    ready = {key[1]: each for key, each in scrape(worker).items() if key[0].endswith("model_ready")}
    assert ready == {"broken": 0}


def test_a_hung_instance_is_replaced_once_its_caller_has_left(serve, shelf):
    shelf.put("m.tflite")
    worker = serve("tflite", "--models", shelf.folder, "--call-grace", 0.2)
    with worker.connect() as ob:
        model, (process,) = ob.tflite.published("m"), instances(worker)
        os.kill(process.pid, signal.SIGSTOP)
        with fails("DEADLINE_EXCEEDED"), outboard.deadline(1):
            model.run(X)
        eventually(lambda: is_gone(process.pid))
        assert only(model.run(X)) == direct("hello_world_float", X)


@pytest.mark.parametrize(
    "content",
    [
        b"instances = 3 # caf\xe9\r\n[inputs.x]\r\nshape = [-1, 4]\r\n",
        "instances = 3\ninputs.x.shape = [-1, 4]".encode("utf-16"),
        "instances = 3\ninputs.x.shape = [-1, 4]".encode("utf-8-sig"),
    ],
)
def test_settings_read_as_editors_save_them(tmp_path, content):
    (path := tmp_path / "m.toml").write_bytes(content)
    read = settings.read(path)
    assert (read.instances, read.inputs["x"].shape) == (3, [-1, 4])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("instances = -1", "instances"),
        ("instances = 1000", "from 0 to 64"),
        ("max_wait_ms = nan", "max_wait_ms"),
        ("instances = 1\ninstances = 2\n", "line 2"),
        ("device = 2026-01-01", "device"),
        ("inputs = 3", "inputs"),
        ("[inputs.x]\nshap = [1]", "shap"),
    ],
)
def test_wrong_settings_name_their_cause(tmp_path, content, cause):
    (path := tmp_path / "m.toml").write_text(content)
    with pytest.raises(InvalidArgumentError, match=f"m.toml cannot be used: .*{cause}"):
        settings.read(path)
