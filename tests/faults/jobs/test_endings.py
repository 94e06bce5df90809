"""Jobs get their turn, and each ends once: after too many crashes, or with one version."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from outboard.pytorch.v1 import jobs_pb2 as pb
from outboard_workers.jobs.front.extension import MAX_JOB_CALLS
from outboard_workers.jobs.front.storage import Storage
from outboard_workers.jobs.front.submission import MAX_OPEN_JOBS
from outboard_workers.jobs.front.transitions import MAX_TRIES
from outboard_workers.store.catalog import Catalog
from outboard_workers.store.objects import open_store
from outboard_workers.store.records import REMEMBERED_CHANGES
from tests.jobs.cluster import TOKEN
from tests.jobs.training import ENDLESS, when
from tests.support import Raw, eventually, fails, refused

pytestmark = pytest.mark.parametrize("cluster", ["folder"], indirect=True)


def test_a_job_that_keeps_crashing_fails_and_holds_up_no_other(cluster, training):
    (replica,) = cluster.replicas or [cluster.start("--job-slots", 1)]
    given = {"epochs": ENDLESS, "checkpoint_seconds": 3600}
    crashing = training.submit(replica.client, "crashing", **given)
    other = training.submit(replica.client, "other", epochs=1)
    for crashes in range(1, MAX_TRIES + 1):
        process = eventually(lambda: replica.job_process("crashing"))
        assert eventually(lambda: process.nice() > os.nice(0) or os.nice(0) == 19)  # noqa: B023
        process.suspend() if crashes == 1 else process.kill()
        eventually(lambda: crashing.status().crashes == crashes)  # noqa: B023
    status = crashing.wait()
    assert (status.state, status.error.reason) == ("failed", "RUNTIME_CRASHED")
    assert re.search("crashed 5 times in a row.*SIGKILL", status.error.message)
    assert other.status().end_time < status.end_time


def test_a_spare_member_makes_room_for_a_job_that_has_none(cluster, training):
    (replica,) = cluster.replicas or [cluster.start("--job-slots", 1)]
    second = cluster.start("--job-slots", 1)
    wide = training.submit(replica.client, "wide", epochs=ENDLESS, replicas=2)
    when(wide, lambda status: status.replicas == 2 and status.step)
    assert training.submit(replica.client, "narrow", epochs=1).wait().state == "succeeded"
    assert when(wide, lambda status: status.replicas == 2).crashes == 0
    with replica.connect(retry_for=0) as client, ThreadPoolExecutor() as threads:
        watching = threads.submit(client.pytorch.job("wide").wait)
        second.client.job("wide").cancel()
        assert watching.result().state == "cancelled"
    eventually(lambda: not (replica.job_process("wide") or second.job_process("wide")))
    second.terminate()


@pytest.mark.parametrize("changes_since", [0, REMEMBERED_CHANGES])
def test_a_replica_that_died_after_publishing_is_not_repeated(cluster, training, changes_since):
    (replica,) = cluster.replicas or [cluster.start("--job-slots", 1)]
    name, objects = f"after-{changes_since}", open_store(cluster.place.location)
    first = (job := training.submit(replica.client, name, publish=name)).wait()
    models = Catalog(objects, "pytorch/models", lambda _: ())
    for number in range(changes_since):
        models.records.change(f"{name} {number}", lambda document: (document, None))

    def undo_the_last_write(record):
        record.status.state = pb.JOB_STATE_UNSPECIFIED
        record.status.ClearField("published_version")
        record.status.ClearField("end_time")

    eventually(lambda: not Storage(objects, "pytorch").queue.poll())
    (storage := Storage(objects, "pytorch")).record(name).change(undo_the_last_write)
    assert job.cancel().state != "cancelled"
    storage.sweep()
    second = job.wait()
    assert (second.published_version, second.end_time > first.end_time) == (1, True)
    assert len(replica.client.list_models(name).models[0].versions) == 1


def test_a_replica_that_dies_with_the_result_stored_leaves_the_publishing_to_another(
    cluster, training
):
    (replica,) = cluster.replicas or [cluster.start("--job-slots", 1)]
    record = Storage(open_store(cluster.place.location), "pytorch").record("late")
    job = training.submit(replica.client, "late", publish="late", epochs=ENDLESS)
    when(job, lambda status: status.step)
    job.stop()
    eventually(lambda: record.poll().result)
    replica.kill()
    successor = cluster.start()
    assert successor.client.job("late").wait().published_version == 1
    assert len(successor.client.list_models("late").models[0].versions) == 1
    assert not successor.job_process("late")


def test_past_the_limits_of_watchers_and_of_the_queue(cluster, training):
    (replica,) = cluster.replicas or [cluster.start("--job-slots", 1)]
    job = training.submit(replica.client, "watched", epochs=ENDLESS)
    with Raw(replica.address, authorization=f"Bearer {TOKEN}") as raw:
        watch = partial(raw.method(pb.WatchJobRequest), metadata=raw.metadata())
        watchers = [watch(pb.WatchJobRequest(name=job.name)) for _ in range(MAX_JOB_CALLS)]
        assert all(next(each).status.name == job.name for each in watchers)
        with refused("WORKER_BUSY"):
            next(watch(pb.WatchJobRequest(name=job.name)))
    queue = Storage(open_store(cluster.place.location), "pytorch").queue
    training.submit(replica.client, "waiting")  # The replica reads the queue no further.
    (last := training.submit(replica.client, "last")).cancel()
    eventually(lambda: last.status().id not in queue.poll())
    others = {str(number): "waiting" for number in range(MAX_OPEN_JOBS - 2)}
    queue.records.change("fill", lambda jobs: ({**jobs, **others}, None))
    with fails("LIMIT_EXCEEDED", "cancel them"):
        training.submit(replica.client, "one too many")
    job.cancel()
    assert replica.client.job("waiting").wait().state == "succeeded"
    eventually(lambda: not queue.poll())
