"""Jobs as a client sees them. tests/faults/jobs kills things, and tests/pytorch checks the math."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import outboard
from outboard.pytorch import SGD
from tests.jobs.training import ENDLESS, STEPS_IN_EPOCH, weights_of, when
from tests.support import cli, fails


def test_a_job_goes_from_its_submission_to_a_served_model(ob, training, name, tmp_path):
    given = {"validation": 0.25, "epochs": 8, "publish": name, "min_score": 0.5}
    job = training.submit(ob.pytorch, name, **given, publish_settings={"max_queue": 7})
    seen = []
    status = ob.pytorch.job(name).watch(seen.append)
    assert (status.state, status.published_version, status.epoch) == ("succeeded", 1, 8)
    assert status.step == status.steps == status.history[-1].step
    assert [each.step for each in seen] == sorted(each.step for each in seen)
    assert [each.epoch for each in status.history] == [*range(1, 9)]
    confusion, best = np.array(status.validation.confusion), status.validation
    assert confusion.trace() / confusion.sum() == pytest.approx(best.accuracy)
    assert status.history[best.epoch - 1].validation.loss == best.loss

    job.save(tmp_path / "tuned.bundle")
    tuned = ob.pytorch.load(tmp_path / "tuned.bundle")
    (served,) = ob.pytorch.published(name).run(training.x).values()
    assert np.array_equal(served, *tuned.run(training.x).values())
    assert weights_of(job) == {key: array.tobytes() for key, array in tuned.state_dict().items()}

    assert (
        training.submit(ob.pytorch, name, **given, publish_settings={"max_queue": 7}).status().id
        == status.id
    )
    with fails("ALREADY_EXISTS", "differs in 'epochs', 'publish_settings'"):
        training.submit(ob.pytorch, name, **given | {"epochs": 9})
    assert job.cancel().state == job.stop().state == "succeeded"
    with fails("WRONG_JOB_STATE"):
        job.set_lr(0.1)
    (listed,) = ob.pytorch.jobs(name)
    assert (listed.id, listed.history, listed.validation.confusion) == (status.id, (), ())

    job.delete()
    assert ob.pytorch.jobs(name) == []
    for call in (job.status, job.wait, job.stop, job.cancel, job.delete):
        with fails("JOB_NOT_FOUND"):
            call()
    assert ob.pytorch.published(name).remove() == (1,)


def test_a_running_job_takes_a_new_rate_and_stops_with_its_result(ob, training, name):
    job = training.submit(ob.pytorch, name, epochs=ENDLESS, scheduler=None, scheduler_interval=None)
    running = when(job, lambda status: status.seconds_left)
    assert (running.state, running.replicas, running.lr) == ("running", 1, 0.05)
    assert running.seconds_left > 60
    for call in (job.delete, lambda: weights_of(job)):
        with fails("WRONG_JOB_STATE"):
            call()
    with fails("DATA_SET_IN_USE"):
        ob.pytorch.dataset(training.data).delete()
    with fails("INVALID_ARGUMENT"):
        job.set_lr(float("nan"))
    job.set_lr(0.003)
    when(job, lambda status: status.lr == 0.003)
    job.stop()
    status = job.wait()
    assert (status.state, status.stopped, status.replicas) == ("succeeded", True, 0)
    assert running.step < status.step < status.steps
    assert weights_of(job)


def test_jobs_wait_for_a_slot_in_order(ob, training, name):
    first, second, third, fourth = (
        training.submit(ob.pytorch, f"{name}-{n}", epochs=ENDLESS) for n in range(4)
    )
    when(second, lambda status: status.state == "running")
    assert (third.status().state, fourth.status().state) == ("queued", "queued")
    assert first.cancel().state == "cancelled"
    when(third, lambda status: status.state == "running")
    assert fourth.stop().state == "cancelled"  # It has nothing to keep.
    with fails("WRONG_JOB_STATE", "cancelled"):
        weights_of(first)


def test_a_low_score_keeps_the_result_from_going_live(ob, training, name):
    given = {"optimizer": SGD(lr=0), "epochs": 1, "validation": 0.3}
    status = training.submit(ob.pytorch, name, **given, publish=name, min_score=0.99).wait()
    assert (status.state, status.published_version) == ("succeeded", None)
    assert "below the min_score of 0.99" in status.not_published
    with fails("MODEL_NOT_FOUND"):
        ob.pytorch.list_models(name)


def test_a_failure_gives_its_cause_and_is_not_tried_again(ob, training, name):
    status = training.submit(ob.pytorch, name, optimizer=SGD(lr=1e38)).wait()
    assert (status.state, status.error.reason, status.crashes) == ("failed", "NOT_FINITE", 0)


@pytest.mark.parametrize(
    ("given", "reason", "match"),
    [
        ({"data": "0" * 32}, "DATA_SET_NOT_FOUND", "no data set"),
        ({"validation": "0" * 32}, "DATA_SET_NOT_FOUND", "no data set"),
        ({"model": b"not a model"}, "INVALID_MODEL", None),
        ({"loss": "unheard_of"}, "INVALID_ARGUMENT", "unheard_of"),
        ({"replicas": 0}, "INVALID_ARGUMENT", "replicas"),
        ({"min_score": 0.5}, "INVALID_ARGUMENT", "give a name to publish"),
        ({"publish": "\n"}, "INVALID_ARGUMENT", "a model needs a name"),
        ({"publish": "m", "publish_settings": {"instances": 99}}, "INVALID_ARGUMENT", "instances"),
        ({"publish": "m", "publish_settings": {"engine": "steam"}}, "INVALID_ARGUMENT", "steam"),
        ({"epochs": -1}, "INVALID_ARGUMENT", "range"),
    ],
)
def test_a_mistake_is_found_before_the_job_is_queued(ob, training, name, given, reason, match):
    with fails(reason, match):
        training.submit(ob.pytorch, name, **given)
    assert ob.pytorch.jobs(name) == []


def test_a_model_of_the_lease_is_fixed_at_submission(ob, training, name):
    model = ob.pytorch.load(training.model)
    job = training.submit(ob.pytorch, name, model=model)
    assert training.submit(ob.pytorch, name, model=model).status().id == job.status().id
    ob.pytorch.optimizer(model, SGD(lr=1)).train_step(training.x, training.y, loss="cross_entropy")
    with fails("ALREADY_EXISTS", "differs in 'model'"):
        training.submit(ob.pytorch, name, model=model)
    from_file = training.submit(ob.pytorch, f"{name}-file")
    assert job.wait().step == from_file.wait().step == 3 * STEPS_IN_EPOCH
    assert weights_of(job) == weights_of(from_file)


def test_racing_submissions_make_one_job(ob, training, name):
    def submit(epochs):
        try:
            return training.submit(ob.pytorch, name, epochs=epochs).status().epochs
        except outboard.OutboardError as error:
            return error.reason

    with ThreadPoolExecutor() as threads:
        outcomes = list(threads.map(submit, [1, 2, 1]))
    assert outcomes in ([1, "ALREADY_EXISTS", 1], ["ALREADY_EXISTS", 2, "ALREADY_EXISTS"])


def test_the_asyncio_form(ob, training, name):
    async def main():
        async with outboard.aio.connect(**ob.addresses) as client:
            arguments = training.arguments(ob.pytorch, epochs=ENDLESS)
            job = await client.pytorch.submit(name, **arguments)
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(job.wait(), 0.05)

            async def stop_once_it_trains(status):
                if status.step:
                    await job.stop()

            return await job.watch(stop_once_it_trains)

    status = asyncio.run(main())
    assert (status.state, status.stopped) == ("succeeded", True)


@pytest.mark.large
@pytest.mark.usefixtures("cli_workers")
def test_the_commands(ob, training, name, tmp_path):
    submit = ["jobs", "submit", training.data, "--model", training.model, "--validation", 0.2]
    first = cli(*submit, "--epochs", 2, "--lr", 0.01, "--publish", name).stdout
    assert f"Published {name} version 1." in first
    assert "True \\ predicted" in first
    again = json.loads(
        cli(*submit, "--epochs", 2, "--lr", 0.01, "--publish", name, "--json").stdout
    )
    assert (again["published_version"], again["name"] in first) == (1, True)
    cli("jobs", "save", again["name"], tmp_path / "tuned.safetensors")
    cli("jobs", "delete", again["name"])
    ob.pytorch.published(name).remove()

    cli(*submit, "--epochs", ENDLESS, "--patience", 0, "--name", name, "--detach")
    when(ob.pytorch.job(name), lambda status: status.step)
    assert "running" in cli("jobs", "list", name).stdout
    assert "was stopped after" in cli("jobs", "stop", name).stdout
    assert json.loads(cli("jobs", "watch", name, "--json").stdout)["stopped"]
    failed = cli(*submit, "--optimizer", "sgd", "--lr", 1e38, "--name", f"{name}-2", status=1)
    assert "NOT_FINITE" in failed.stderr
    assert "JOB_NOT_FOUND" in cli("jobs", "cancel", "unheard-of", status=1).stderr
