"""HTTP while callers leave, queues fill, processes die and the worker drains."""

import json
import select
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from outboard_workers.core.front.calls import MAX_CONCURRENT_CALLS
from tests.faults.blows import stopped
from tests.faults.checks import Prober
from tests.serving.conftest import descriptors, instances
from tests.serving.http import models
from tests.serving.http.client import HttpWorker, answer_on, head, tensor
from tests.serving.http.models import INFER, NEGATE
from tests.support import eventually, scrape

MAX_QUEUE = 4
ONE = json.dumps({"inputs": [tensor([1])]}).encode()
MANY = json.dumps({"instances": [1.5] * 100_000})


@pytest.fixture
def worker(tmp_path):
    folder = models.write(tmp_path, f"max_queue = {MAX_QUEUE}")
    (folder / "strings.tflite").unlink()
    served = HttpWorker("tflite", "--models", folder, "--metrics-listen=127.0.0.1:0", token=None)
    (served.instance,) = instances(served)
    yield served
    assert "Traceback" not in served.log
    served.stop()


def start(worker, stack, body=ONE):
    (connection := stack.enter_context(worker.dial())).sendall(head(INFER, len(body)) + body)
    return connection


def await_metric(worker, value, *key):
    eventually(lambda: scrape(worker)[key] == value)


def json_processes(worker):
    return [each for each in worker.descendants() if "offload" in " ".join(each.cmdline())]


@pytest.mark.parametrize("padding", [0, 100_000])
def test_a_full_queue_refuses_and_callers_who_leave_free_their_places(worker, padding):
    before = descriptors(worker)
    with ExitStack() as stack:
        with stopped(worker.instance):
            running = start(worker, stack)
            await_metric(worker, 2, "outboard_calls_in_flight")  # As HTTP, and as inference.
            waiting = [start(worker, stack, ONE + b" " * padding) for _ in range(MAX_QUEUE)]
            await_metric(worker, MAX_QUEUE, "outboard_model_queue_depth", "negate")
            full = answer_on(start(worker, stack))
            assert (full.status, full.reason, full.headers["retry-after"]) == (
                429,
                "QUEUE_FULL",
                "1",
            )
            assert worker.call("/v2/health/ready") == {"ready": True}
            for connection in waiting:
                connection.close()
            await_metric(worker, 0, "outboard_model_queue_depth", "negate")
            late = start(worker, stack)
        assert answer_on(running).status == answer_on(late).status == 200
    assert worker.call("/v2/models/stats")["model_stats"][0]["inference_count"] == 2
    eventually(lambda: descriptors(worker) <= before)


def test_stalled_requests_leave_health_checks_and_heartbeats_alone(worker):
    with ExitStack() as stack, Prober(SimpleNamespace(address=worker.address)) as prober:
        connections = [stack.enter_context(worker.dial()) for _ in range(MAX_CONCURRENT_CALLS + 1)]
        for connection in connections:
            connection.sendall(head(INFER, 100))
        (refused,) = select.select(connections, [], [], 60)[0]
        assert answer_on(refused).reason == "WORKER_BUSY"
        assert worker.send("GET", "/v2/health/live").status == 200
        prober.await_answers()
    await_metric(worker, 0, "outboard_calls_in_flight")


def test_large_json_holds_up_nothing_else_and_its_process_may_die(worker):
    assert worker.send("POST", NEGATE, MANY).status == 200
    (parser,) = json_processes(worker)
    with ThreadPoolExecutor() as threads, Prober(SimpleNamespace(address=worker.address)) as prober:
        with stopped(parser):
            stuck = threads.submit(worker.send, "POST", NEGATE, MANY)
            await_metric(worker, 1, "outboard_calls_in_flight")
            prober.await_answers()
            assert worker.call(NEGATE, {"instances": [1]}) == {"predictions": [-1]}
            assert not stuck.done()
            parser.kill()
        assert stuck.result().reason == "OUT_OF_SPACE"
    assert worker.send("POST", NEGATE, MANY).status == 200
    (parser,) = json_processes(worker)
    worker.process.kill()
    eventually(lambda: not parser.is_running() or parser.status() == "zombie")


def test_a_crash_fails_its_request_and_the_model_comes_back(worker):
    with ExitStack() as stack, stopped(worker.instance):
        running = start(worker, stack)
        await_metric(worker, 2, "outboard_calls_in_flight")
        worker.instance.kill()
        answer = answer_on(running)
    assert (answer.status, answer.reason) == (500, "RUNTIME_CRASHED")
    eventually(lambda: worker.send("GET", "/v2/models/negate/ready").status == 200)
    assert worker.call(NEGATE, {"instances": [1]}) == {"predictions": [-1]}


def test_a_draining_worker_finishes_requests_and_sends_their_callers_elsewhere(worker):
    with worker.dial() as uploading, worker.dial():
        uploading.sendall(head(INFER, len(ONE)))
        await_metric(worker, 1, "outboard_calls_in_flight")
        worker.process.send_signal(signal.SIGTERM)
        eventually(lambda: worker.send("GET", "/v2/health/ready").status == 503)
        assert worker.call("/v2/health/live") == {"live": True}
        assert worker.call(NEGATE, {"instances": [1]}) == {"predictions": [-1]}
        uploading.sendall(ONE)
        answer = answer_on(uploading)
        assert (answer.status, answer.headers["connection"]) == (200, "close")
        assert worker.process.wait(60) == 0


def test_a_request_that_outlasts_the_worker_is_told_so(worker):
    with ExitStack() as stack, stopped(worker.instance):
        running = start(worker, stack)
        await_metric(worker, 2, "outboard_calls_in_flight")
        worker.process.send_signal(signal.SIGINT)
        answer = answer_on(running)
        assert (answer.status, answer.reason) == (503, "WORKER_UNAVAILABLE")
        assert worker.process.wait(60) == 0
