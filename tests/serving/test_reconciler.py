"""The rule of precedence among the folder, publishes, loads and unloads, and what never unloads."""

import shutil
from contextlib import suppress

import numpy as np
import pytest
from google.protobuf import text_format
from grpc_health.v1 import health_pb2, health_pb2_grpc

import outboard
from outboard.caffe import schema
from outboard.errors import ModelNotFoundError
from outboard.inference.v1 import inference_pb2 as pb
from tests.serving.conftest import instances, states
from tests.support import Raw, Served, eventually, fails, is_gone, refused, scrape

NET = b"""input: "x" input_shape { dim: [1, 1] }
layer { name: "a" type: "Bias" bottom: "x" top: "y" }
"""
READY = ("READY", "")


def weights(value):
    """With these, the net answers ``value``."""
    net = text_format.Parse(NET, schema.NetParameter())
    net.layer[0].blobs.add(shape={"dim": [1]}, data=[value])
    return net.SerializeToString()


def put(folder, value):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "net.prototxt").write_bytes(NET)
    (folder / "net.caffemodel").write_bytes(weights(value))


def answer(model):
    return model.run(np.zeros((1, 1), "float32"))["y"].item()


@pytest.fixture(scope="module")
def running():
    yield (workers := [])
    for each in workers:
        each.stop()


@pytest.fixture
def worker(running, tmp_path_factory):
    """Shared until a test publishes, since a store never gives a version's number again."""
    if not running:
        folder = tmp_path_factory.mktemp("models")
        flags = ("--models-poll", 0.05, "--call-grace", 0.3, "--metrics-listen=127.0.0.1:0")
        running.append(Served("caffe", "--models", folder, *flags))
        running[0].folder = folder
    return running[0]


@pytest.fixture
def caffe(worker, running):
    with worker.connect(retry_for=0) as ob:
        yield ob.caffe
        for path in worker.folder.iterdir():
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        if published := "action=publish" in worker.log:
            ob.caffe.published("m").remove()
        with suppress(ModelNotFoundError):  # A poll may have seen that its files are gone.
            ob.caffe.published("m").unload()
        eventually(lambda: not states(ob.caffe))
    eventually(lambda: not instances(worker))
    if published:
        running.pop().stop()


@pytest.fixture
def home(worker, caffe):
    """The folder of "m", whose version 1 answers 1."""
    put(worker.folder / "m/1", 1)
    caffe.published("m").load()
    return worker.folder / "m"


def reason(caffe, version):
    return states(caffe).get(("m", version), READY)[1]


def test_nothing_in_the_folder_withdraws_a_published_version(caffe, home):
    model = caffe.published("m")
    assert caffe.load(NET, weights(2)).publish("m").version == 2
    home.with_suffix(".toml").write_text("versions = 1")
    put(home / "1", 10)
    eventually(lambda: answer(caffe.published("m", 1)) == 10)
    model.load()
    assert answer(model) == 2
    put(home / "2", 20)
    eventually(lambda: "the folder's files for it are not used" in reason(caffe, "2"))
    (home / "labels.txt").touch()
    for version in "12":
        shutil.rmtree(home / version)
    eventually(lambda: model.info().versions == (2,))
    assert answer(model) == 2
    put(home / "3", 30)
    eventually(lambda: answer(model) == 30)


def test_one_version_unloads_alone_and_its_number_is_not_used_again(caffe, home):
    model, net = caffe.published("m"), caffe.load(NET, weights(9))
    put(home / "2", 2)
    put(home / "3", 3)
    model.load()
    caffe.published("m", 3).unload()
    assert states(caffe) == {("m", "2"): READY, ("m", "3"): ("UNAVAILABLE", "unloaded")}
    with fails("MODEL_NOT_FOUND", "no version '1'"):
        caffe.published("m", 1).unload()
    net.publish("m").unload()
    assert (answer(model), net.publish("m").version) == (2, 5)
    model.unload()
    assert net.publish("m").info().versions == (6,)
    model.load()
    assert model.info().versions == (5, 6)


def test_sent_files_stand_in_for_the_folder_until_the_next_load(worker, caffe, home):
    def send(version, content):
        files = {"net.prototxt": NET, "net.caffemodel": content}
        parameters = {f"file:{version}/{k}": {"bytes_param": v} for k, v in files.items()}
        raw.call(pb.RepositoryModelLoadRequest(model_name="m", parameters=parameters))

    model = caffe.published("m")
    with Raw(worker.address) as raw:
        send(1, weights(7))
        with refused("INVALID_MODEL"):
            send(1, weights(8)[:-2])
        put(home / "2", 2)
        put(worker.folder / "later", 0)
        eventually(caffe.published("later").is_ready)
        assert (answer(model), reason(caffe, "1")) == (7, "")
        model.load()
        assert (answer(model), answer(caffe.published("m", 1))) == (2, 1)
        published = caffe.load(NET, weights(3)).publish("m")
        with refused("ALREADY_EXISTS", "published version 3"):
            send(published.version, weights(8))


def test_a_folder_that_is_half_written_or_unreadable_unloads_nothing(worker, caffe):
    put(home := worker.folder / "m", 1)
    (model := caffe.published("m")).load()
    (home / "2").mkdir()
    (home / "2/.net.caffemodel.tmp").write_bytes(b"half")
    eventually(lambda: "holds no model" in reason(caffe, "2"))
    assert answer(model) == 1
    put(home / "2", 2)
    eventually(lambda: answer(model) == 2)
    for path in list((home / "2").iterdir()):
        path.unlink()
    eventually(lambda: "holds no model" in reason(caffe, "2"))
    assert answer(model) == 2
    (home / "2").rmdir()
    (home / "2").symlink_to("volume-that-is-away")
    eventually(lambda: "cannot read m/2" in reason(caffe, "2"))
    home.with_suffix(".toml").symlink_to("m.toml")
    eventually(lambda: "cannot read m.toml" in reason(caffe, ""))
    assert (answer(model), model.info().versions) == (2, (1, 2))


def test_weights_that_lack_a_layer_are_never_served(caffe, home):
    longer = (
        NET.replace(b'top: "y"', b'top: "z"')
        + b'layer { name: "new" type: "Scale" bottom: "z" top: "y" }'
    )
    (home / "1/net.prototxt").write_bytes(longer)
    eventually(lambda: "lack the layers 'new'" in reason(caffe, "1"))
    with fails("INVALID_MODEL", "lack the layers 'new'"):
        caffe.load(longer, weights(5)).publish("m")
    assert answer(caffe.published("m")) == 1


def test_an_older_version_does_not_answer_for_one_that_is_restarting(worker, caffe, home):
    put(home / "2", 2)
    (model := caffe.published("m")).load()
    (newest := instances(worker)[-1]).kill()
    eventually(lambda: is_gone(newest.pid))
    with worker.connect(retry_for=30) as patient:
        assert {answer(patient.caffe.published("m")) for _ in range(3)} == {2}
    assert model.info().versions == (1, 2)


def test_a_swap_lets_slow_requests_finish(worker, caffe, home, threads):
    model, (old,) = caffe.published("m"), instances(worker)
    old.suspend()
    slow = [threads.submit(answer, model) for _ in range(3)]
    eventually(lambda: scrape(worker)["outboard_model_queue_depth", "m"] == 2)
    put(home / "1", 2)
    model.load()  # It waits for as long as --call-grace.
    assert answer(model) == 2
    old.resume()
    assert [each.result() for each in slow] == [1, 1, 1]
    eventually(lambda: is_gone(old.pid))


def test_a_request_that_hangs_with_no_deadline_is_ended(worker, caffe):
    model = caffe.load(NET, weights(1)).publish("m", run_timeout_seconds=1)
    instances(worker)[-1].suspend()
    with fails("RUNTIME_UNRESPONSIVE", "run_timeout_seconds"):
        answer(model)
    eventually(model.is_ready)
    assert answer(model) == 1


def test_a_hung_batch_is_ended_when_one_caller_leaves_and_the_rest_run_again(
    worker, caffe, threads
):
    model = caffe.load(NET, weights(1)).publish("m", max_batch_size=2, max_wait_ms=60_000)
    instances(worker)[-1].suspend()
    patient = threads.submit(answer, model)
    with fails("DEADLINE_EXCEEDED"), outboard.deadline(2):
        answer(model)
    assert patient.result(60) == 1


def test_a_load_that_failed_for_a_passing_cause_is_tried_again(serve, shelf):
    worker = serve("tflite", "--models", shelf.folder, "--models-poll", 0.05)
    (fork_server,) = worker.descendants()
    fork_server.suspend()
    shelf.put("m.tflite")
    with worker.connect() as ob:
        eventually(lambda: states(ob.tflite) == {("m", "1"): ("LOADING", "")})
        fork_server.kill()
        worker.logged("('m' cannot load)")
        eventually(lambda: states(ob.tflite) == {("m", "1"): READY})


def test_readiness_follows_the_folders_models(worker, caffe):
    def ready():
        health = health_pb2_grpc.HealthStub(raw.channel).Check(health_pb2.HealthCheckRequest())
        return health.status == health.SERVING, raw.call(pb.ServerReadyRequest()).ready

    with Raw(worker.address) as raw:
        assert ready() == (True, True)
        (worker.folder / "m.caffemodel").write_bytes(weights(1)[:-2])
        eventually(lambda: ready() == (False, False))
        put(worker.folder / "good", 1)
        eventually(lambda: ready() == (True, False))
        caffe.published("m").unload()
        assert ready() == (True, True)
