"""Whatever happens to a job's one replica, it ends with the same bits, and publishes once."""

import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.jobs.cluster import TOKEN
from tests.jobs.training import ENDLESS, STEPS_IN_EPOCH, weights_of, when
from tests.support import COMMAND, SOAK, eventually

#: A few seconds of training, so that a blow just after the first checkpoint falls in its middle.
RECIPE = {"epochs": 1000 if SOAK else 150, "validation": 0.2, "patience": 0}

#: For a fault that tells nothing more of a bucket than the others do.
briefly = pytest.mark.parametrize(
    "cluster", ["folder", "s3"] if SOAK else ["folder"], indirect=True
)


@pytest.fixture
def begin(cluster, training, undisturbed):
    """Submits a job, and gives it once it has a checkpoint. The test's end checks its result."""
    begun = []

    def submit(name, replicas=2, **given):
        cluster.scale(replicas)
        begun.append((name, undisturbed(cluster.client, **RECIPE)))
        arguments = {**RECIPE, "checkpoint_seconds": 0.2, "publish": name, **given}
        job = training.submit(cluster.client, name, **arguments)
        when(
            job,
            lambda status: (
                status.checkpoint_step or ("checkpoint_seconds" in given and status.step)
            ),
        )
        return job

    yield submit
    for name, expected in begun:
        status = (job := cluster.client.job(name)).wait()
        assert (status.state, status.published_version, status.error) == ("succeeded", 1, None)
        assert weights_of(job) == expected
        assert [each.epoch for each in status.history] == [*range(1, RECIPE["epochs"] + 1)]
        (model,) = cluster.client.list_models(name).models
        assert [each.version for each in model.versions] == [1]
        cluster.client.published(name).remove()
        eventually(lambda: len(cluster.place.keys(status.id)) == 2)  # noqa: B023 - the result


def other_than(replica, cluster):
    return next(each for each in cluster.replicas if each is not replica)


@briefly
def test_its_process_is_killed_again_and_again(cluster, begin):
    job = begin("process")
    for _ in range(2):
        step = job.status().checkpoint_step
        cluster.running("process")[0].job_process("process").kill()
        when(job, lambda status: status.crashes)
        when(job, lambda status: status.checkpoint_step > step and not status.crashes)  # noqa: B023


def test_its_replica_is_killed(cluster, begin, report):
    begin("replica")
    (victim,) = cluster.running("replica")
    job = other_than(victim, cluster).client.job("replica")
    victim.kill()
    killed_at, step = time.monotonic(), job.status().checkpoint_step
    assert when(job, lambda status: status.checkpoint_step > step).crashes == 0
    report(seconds_to_the_next_checkpoint=round(time.monotonic() - killed_at, 1))


def test_a_frozen_replica_wakes_after_another_took_over(cluster, begin):
    begin("frozen")
    (victim,) = cluster.running("frozen")
    job = other_than(victim, cluster).client.job("frozen")
    with victim.frozen():
        step = job.status().checkpoint_step
        when(job, lambda status: status.checkpoint_step > step)
    eventually(lambda: not victim.job_process("frozen"))


def test_sigterm_loses_no_step(cluster, begin):
    job = begin("sigterm", checkpoint_seconds=3600)
    (leaving,) = cluster.running("sigterm")
    staying = other_than(leaving, cluster)
    with staying.frozen():  # Or it might finish the job before anyone has looked.
        step = leaving.client.job(job.name).status().step
        leaving.terminate()
    status = staying.client.job(job.name).status()
    assert status.checkpoint_step >= step > 0
    assert "has gone silent" not in staying.log.partition("'sigterm'")[2]


@briefly
def test_every_replica_is_killed(cluster, begin):
    job = begin("all", replicas=1)
    step = job.status().checkpoint_step
    (only,) = cluster.replicas
    with only.connect(retry_for=120) as client, ThreadPoolExecutor() as threads:
        seen = []
        watching = threads.submit(client.pytorch.job("all").watch, seen.append)
        eventually(lambda: seen)
        only.kill()
        successor = cluster.start("--listen", only.address)
        assert successor.client.job("all").status().checkpoint_step >= step
        assert watching.result().state == "succeeded"


def test_the_store_is_down_for_longer_than_a_claim_lasts(cluster, begin):
    job = begin("outage")
    (replica,) = cluster.running("outage")
    logs = [each.log for each in cluster.replicas]
    with cluster.place.down():
        time.sleep(6)
    assert job.wait().state == "succeeded"
    since = "".join(each.log[len(log) :] for each, log in zip(cluster.replicas, logs, strict=True))
    assert "evicted" not in since
    assert replica.log.count("the job 'outage' runs in process") == 1


@briefly
def test_the_client_is_killed(cluster, training):
    (replica, *_) = cluster.replicas or cluster.scale(1)
    command = ["jobs", "submit", training.data, "--model", training.model, "--name", "client"]
    environment = {"OUTBOARD_PYTORCH": replica.address, "OUTBOARD_TOKEN": TOKEN}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in environment.items():
            patch.setenv(name, value)
        client = subprocess.Popen([*COMMAND, *command, "--epochs", str(ENDLESS)])
    cluster.running("client")
    client.send_signal(signal.SIGKILL)
    client.wait()
    step = (job := replica.client.job("client")).status().step
    when(job, lambda status: status.step > step + STEPS_IN_EPOCH)
    job.stop()
    assert job.wait().state == "succeeded"
