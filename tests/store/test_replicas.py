"""Real replicas on one store: what one publishes, all serve, for good."""

import asyncio
import hashlib
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import psutil
import pytest

import outboard
from outboard import wire
from outboard.inference.v1 import inference_pb2
from outboard.v1 import publish_pb2 as pb
from tests.faults.conftest import files  # noqa: F401
from tests.faults.disks import Disks, filled
from tests.faults.traffic import INPUTS, assert_same, load_model
from tests.serving.conftest import instances
from tests.store.conftest import Folder, X, answer, times
from tests.support import COMMAND, Raw, cli, eventually, fails


def publish(worker, name, factor, padding=0, **options):
    with worker.load(times(factor, padding)) as model:
        return model.publish(name, **options)


def states(worker, name="m"):
    (model,) = worker.list_models(name).models
    return {
        each.version: pb.VersionState.Name(each.state).removeprefix("VERSION_STATE_")
        for each in model.versions
    }


def kill(served):
    served.process.kill()
    served.process.wait()


def test_every_replica_follows_publishes_rollbacks_and_removals(replica, place):
    first, second = replica("--keep-versions", 3), replica()
    here, there = first.client.published("m"), second.client.published("m")
    for factor in (1, 2, 3, 4):
        assert publish(first.client, "m", factor).version == factor
        assert answer(second.client.published("m", factor)) == factor, "without waiting for a poll"
    assert states(second.client) == {2: "RETAINED", 3: "READY", 4: "READY"}
    assert len(place.keys("blobs")) == 3
    with fails("MODEL_NOT_FOUND", "a rollback would serve it"):
        answer(second.client.published("m", 2))
    with fails("MODEL_NOT_FOUND", "no version 1; it has 2, 3, 4"):
        there.rollback(1)

    assert (there.rollback(2), answer(there)) == (2, 2)
    eventually(lambda: answer(here) == 2)
    assert here.info().versions == (2, 4), "callers that name the displaced version keep working"
    assert publish(first.client, "m", 5).version == 5
    assert states(first.client) == {2: "READY", 4: "RETAINED", 5: "READY"}
    assert (there.remove(5), answer(there)) == ((5,), 2), "the one that was live before"
    assert publish(second.client, "m", 6).version == 6
    assert here.rollback() == 4

    for each in (first, second):
        kill(each)
    third = replica()
    model = third.client.published("m")
    assert answer(model) == 4
    assert (model.remove(), place.keys("blobs")) == ((2, 4, 6), [])
    with fails("MODEL_NOT_FOUND"):
        answer(model)
    assert publish(third.client, "m", 7).version == 7


def test_replicas_that_publish_at_once_never_share_a_number(replica):
    workers = [replica("--keep-versions", 20).client for _ in range(2)]

    def publish_one(factor):
        with workers[factor % 2].load(times(factor)) as model:
            return model.publish("m", versions=20).version, factor

    with ThreadPoolExecutor(4) as pool:
        factors = dict(pool.map(publish_one, range(100, 108)))
        repeats = pool.map(lambda w: publish(w, "other", 1, request_id="r").version, workers * 2)
        assert list(repeats) == [1] * 4
    assert sorted(factors) == list(range(1, 9))
    for worker in workers:
        assert {n: answer(worker.published("m", n)) for n in factors} == factors
        assert answer(worker.published("m")) == factors[8]
        assert list(states(worker, "other")) == [1]


def test_a_version_records_its_provenance_and_keeps_its_settings(replica, place, tmp_path):
    worker, started = replica().client, time.time()
    with fails("INVALID_ARGUMENT", "CPU"):
        publish(worker, "m", 1, device="tpu")
    assert not place.keys("tflite/"), "what does not load is not stored"
    (tmp_path / "first.tflite").write_bytes(times(1))
    worker.load(tmp_path / "first.tflite").publish("m", instances=2)
    other = replica()
    model = publish(other.client, "m", 2, source="run 7 \N{SNOWMAN}", author="ci")
    assert [answer(model) for _ in range(3)] == [2] * 3
    with fails("INVALID_ARGUMENT"):
        model.run(X.astype(np.int8))
    with Raw(other.address) as raw:
        config = raw.call(inference_pb2.ModelConfigRequest(name="m")).config
    assert config.instance_group[0].count == 2

    listed = other.client.list_models()
    assert (listed.store, listed.models[0].live_version) == (place.location, 2)
    old, new = listed.models[0].versions
    assert old.provenance.author.endswith(f"@{socket.gethostname()}")
    assert old.provenance.source == "first.tflite"
    assert (new.provenance.author, new.provenance.source) == ("ci", "run 7 \N{SNOWMAN}")
    assert int(started) <= new.provenance.publish_time.ToSeconds() <= time.time()
    sums = f"{hashlib.sha256(times(2)).hexdigest()}  model.tflite\n"
    assert new.provenance.digest == hashlib.sha256(sums.encode()).hexdigest()
    assert (new.origin, new.provenance.size_bytes) == (pb.VERSION_ORIGIN_STORE, len(times(2)))
    assert (new.calls, new.failed_calls) == (3, 1)
    assert min(new.compute_seconds, new.queue_seconds, new.memory_bytes) > 0


def test_a_rollback_reaches_the_folders_versions_until_a_later_one_comes(replica, tmp_path):
    def put(version):
        (folder := tmp_path / f"models/m/{version}").mkdir(parents=True)
        (folder / "model.tflite").write_bytes(times(10 * version))

    put(1)
    flags = ("--models", tmp_path / "models", "--models-poll", 0.05)
    worker = replica(*flags).client
    model = worker.published("m")
    assert (publish(worker, "m", 2).version, answer(model)) == (2, 2)
    assert answer(replica(*flags).client.published("m")) == 2, "not the folder's, which loads first"
    assert (model.rollback(1), answer(model)) == (1, 10)
    with fails("INVALID_ARGUMENT", "delete its files"):
        model.remove(1)
    put(3)
    eventually(lambda: answer(model) == 30)


def test_an_unload_is_of_one_replica_and_deletes_nothing(replica):
    served, other = replica(), replica().client
    publish(served.client, "m", 1)
    (model := served.client.published("m")).unload()
    with fails("MODEL_NOT_READY", "unloaded"):
        answer(model)
    assert len(instances(served)) == 1, "only the lease's process is left"
    assert answer(other.published("m")) == 1
    model.load()
    assert states(served.client) == {1: "READY"}


def test_a_damaged_version_is_never_served_nor_an_older_one_in_its_place(replica, place):
    first = replica().client
    publish(first, "m", 1)
    publish(first, "m", 2)
    (key,) = place.keys(hashlib.sha256(times(2)).hexdigest())
    place.write(key, times(666))
    second = replica().client
    model = second.published("m")
    with fails("MODEL_NOT_READY", "fails its checksum"):
        answer(model)
    assert (model.is_ready(), states(second)) == (False, {1: "STANDBY", 2: "UNAVAILABLE"})
    assert answer(first.published("m")) == 2
    assert (model.rollback(), answer(model)) == (1, 1)
    with fails("STORE_DAMAGED", "fails its checksum"):
        model.rollback(2)
    assert answer(model) == 1


def test_a_store_that_is_down_fails_changes_and_stops_no_loaded_model(replica, place):
    worker = replica().client
    model = publish(worker, "m", 1)
    with place.down():
        with fails("STORE_UNAVAILABLE", "the store"):
            publish(worker, "m", 2)
        assert answer(model) == 1
        eventually(lambda: worker.list_models().store_problem)
        assert states(worker) == {1: "READY"}
    assert publish(worker, "m", 2).version == 2
    eventually(lambda: not worker.list_models().store_problem)


def test_past_the_memory_budget_the_least_recently_used_leaves(replica):
    worker = replica().client
    for factor, name in enumerate("abc"):
        publish(worker, name, factor)
    each = max(model.versions[0].memory_bytes for model in worker.list_models().models)
    served = replica("--models-memory", int(2.5 * each))
    worker = served.client

    def call(names):
        assert [answer(worker.published(n)) for n in names] == ["abc".index(n) for n in names]
        return {name for name in "abc" if states(worker, name) == {1: "READY"}}

    assert call("abac") == {"a", "c"}
    assert worker.published("b").is_ready()
    assert call("ab") == {"a", "b"}
    assert worker.list_models("b").models[0].versions[0].calls == 2
    eventually(lambda: len(instances(served)) == 2)

    worker = replica("--models-memory", 1).client
    with ThreadPoolExecutor(6) as pool:
        answers = pool.map(lambda name: answer(worker.published(name)), "abc" * 8)
        assert list(answers) == [0, 1, 2] * 8


def test_runtime_processes_get_neither_credentials_nor_obstore(serve, tmp_path):
    secrets = dict.fromkeys(
        ("AWS_SESSION_TOKEN", "GOOGLE_SERVICE_ACCOUNT_KEY", "AZURE_CLIENT_SECRET"), "x"
    )
    served = serve("tflite", "--store", tmp_path, env=secrets)
    with served.connect() as ob:
        publish(ob.tflite, "m", 1)
        front, *others = psutil.Process(served.process.pid), *served.descendants()
        assert len(others) == 3, "the fork server, the lease and the instance"
        for process in (front, *others):
            has_obstore = any("obstore" in each.path for each in process.memory_maps())
            has_secrets = bool(secrets.keys() & process.environ().keys())
            assert has_obstore == has_secrets == (process is front)


def test_local_workers_keep_what_they_publish_only_in_a_store_that_is_given(tmp_path, monkeypatch):
    async def change():
        async with outboard.aio.local("tflite", store=tmp_path / "new/store") as client:
            for factor in (1, 2, 3):
                await (await client.tflite.load(times(factor))).publish("m")
            model = client.tflite.published("m")
            assert (await model.rollback(1), await model.remove(3)) == (1, (3,))
            assert (await client.tflite.list_models()).models[0].live_version == 1

    asyncio.run(change())
    with outboard.local("tflite", store=tmp_path / "new/store") as client:
        assert answer(client.tflite.published("m")) == 1
    monkeypatch.setenv("OUTBOARD_STORE", str(tmp_path / "new/store"))
    with outboard.local("tflite") as client:
        assert client.tflite.list_models().store == ""


@pytest.mark.parametrize(("store", "cause"), [("file", "cannot open the store"), ("", "is empty")])
def test_a_worker_whose_store_cannot_be_read_does_not_start(store, cause, tmp_path):
    (tmp_path / "file").touch()
    flags = ("--no-token", "--listen=127.0.0.1:0", "--store", store)
    assert cause in cli("serve", "tflite", *flags, status=1, cwd=tmp_path).stderr


@pytest.mark.large
@pytest.mark.parametrize("place", ["s3"], indirect=True)
def test_a_worker_whose_key_is_refused_does_not_start(place, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "mistyped")
    flags = ("--no-token", "--listen=127.0.0.1:0", "--store", place.location)
    message = cli("serve", "tflite", *flags, status=1).stderr
    assert ("cannot read the store" in message, "403" in message) == (True, True), message
    assert "mistyped" not in message


@pytest.mark.large
def test_all_four_workers_share_a_store_and_outlive_their_processes(place, files):  # noqa: F811
    expected = {}
    with outboard.local(store=place.location) as ob:
        for name in wire.WORKERS:
            model = load_model(getattr(ob, name), name, files)
            expected[name] = model.run(INPUTS[name])
            assert model.publish("a/../m \N{SNOWMAN}").version == 1
    with outboard.local(store=place.location) as ob:
        for name in wire.WORKERS:
            published = getattr(ob, name).published("a/../m \N{SNOWMAN}")
            assert_same(published.run(INPUTS[name]), expected[name])


@pytest.mark.large
@pytest.mark.parametrize("moment", ["blobs", "records"])
def test_a_replica_killed_as_it_writes_leaves_a_whole_version_or_none(replica, place, moment):
    victim, other = replica(), replica().client
    publish(victim.client, "m", 1)
    before = len(place.keys(moment))
    model = victim.client.load(times(2, 96 << 20))
    with ThreadPoolExecutor(1) as pool:
        attempt = pool.submit(model.publish, "m", request_id="r")
        while len(place.keys(moment)) == before and not attempt.done():
            time.sleep(0.001)
        kill(victim)
        with suppress(outboard.OutboardError):
            attempt.result()
    stored = max(states(other))
    assert stored == 2 or moment == "blobs"
    assert answer(other.published("m", stored)) == stored
    assert publish(other, "m", 2, 96 << 20, request_id="r").version == 2
    assert answer(replica().client.published("m")) == 2


@pytest.mark.large
def test_a_replica_with_200_stored_models_is_ready_before_it_loads_any(replica):
    worker = replica("--models-memory", "64M").client
    for factor in range(200):
        publish(worker, f"m{factor}", factor)
    served = replica("--models-memory", "64M")
    assert " is ready" not in served.log.partition("listening on")[0]
    assert len(served.client.list_models().models) == 200
    assert all(answer(served.client.published(f"m{n}")) == n for n in range(0, 200, 7))
    listed = served.client.list_models().models
    assert 0 < sum(model.versions[0].memory_bytes for model in listed) <= 80 << 20


@pytest.mark.large
def test_a_full_store_fails_the_publish_and_keeps_nothing_of_it(serve, tmp_path):
    with Disks(tmp_path) as disks:
        place = Folder(disks.seen(tmp_path))
        served = serve("tflite", "--store", tmp_path, command=[*disks.prefix, *COMMAND])
        with served.connect() as ob:
            model = publish(ob.tflite, "m", 1)
            blobs = list(place.path.rglob("*-*.?"))
            with filled(place.path, 10 << 20), fails("OUT_OF_SPACE", "which is full"):
                publish(ob.tflite, "m", 2, 20 << 20)
            assert (answer(model), list(place.path.rglob("*-*.?"))) == (1, blobs)
            assert publish(ob.tflite, "m", 2, 20 << 20).version == 2
