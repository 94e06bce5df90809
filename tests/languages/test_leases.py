import os
import signal
import time
from contextlib import contextmanager

import grpc
import pytest

from outboard.v1 import batch_pb2, handle_pb2, worker_pb2
from tests.languages.messages import CREATE, SMALL
from tests.languages.puppet import fails
from tests.support import eventually, is_gone

INFO = worker_pb2.GetInfoRequest()


@contextmanager
def stopped(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def test_heartbeats_alone_keep_a_short_lease_alive(puppet, served):
    puppet.open(served["tflite"].address, ttl=2000)
    held, pid = puppet.hold("upload", SMALL), puppet.lease_pid
    time.sleep(4.5)
    assert puppet.tensor("read", held) == SMALL
    with stopped(puppet.process.pid):
        eventually(lambda: is_gone(pid))
    with fails("LEASE_EXPIRED") as caught:
        puppet.call(INFO)
    assert caught.value.lease_lost == "true"


@pytest.mark.parametrize("what", ["close", "disconnect"], ids=["lease", "worker"])
def test_closing_ends_the_process_and_may_be_repeated(leased, what):
    held, pid = leased.hold("upload", SMALL), leased.lease_pid
    assert leased.do("is_open") == ["true"]
    leased.do(what)
    leased.do(what)
    eventually(lambda: is_gone(pid))
    assert leased.do("is_open") == ["false"]
    for command in (("read", held), ("upload", SMALL)):
        with fails("LEASE_CLOSED"):
            leased.do(*command)
    assert leased.do("release", held) == ["0"]


def test_a_closed_worker_takes_no_calls(leased):
    leased.do("disconnect")
    with fails("LEASE_CLOSED"):
        leased.call(INFO, "unleased")
    with fails("LEASE_CLOSED"):
        leased.do("open")


def test_a_crash_is_a_typed_error_that_stays_until_a_new_lease(leased):
    held = leased.hold("upload", SMALL)
    os.kill(leased.lease_pid, signal.SIGSEGV)
    for _ in range(2):
        with fails("RUNTIME_CRASHED", "SIGSEGV") as caught:
            leased.call(CREATE)
        assert caught.value.lease_lost == "true"
        assert int(caught.value.code) == grpc.StatusCode.ABORTED.value[0]
    assert leased.do("is_open") == ["false"]
    with fails("RUNTIME_CRASHED"):
        leased.do("read", held)
    leased.do("deallocate", held)
    leased.do("open")
    assert leased.live_handles == 0


def test_an_error_has_its_details_and_the_request_id(puppet, served):
    worker, request_id = served["tflite"], f"order-{puppet.language}"
    batch = batch_pb2.RunBatchRequest()
    for request in (CREATE, handle_pb2.RetainRequest(handle={"id": 2**60})):
        batch.steps.add().Pack(request)
    with fails("HANDLE_UNKNOWN") as caught:
        puppet.open(worker.address, request_id=request_id).call(batch)
    failure = caught.value
    assert (failure.lease_lost, failure.step, failure.request_id) == ("false", "1", request_id)
    eventually(lambda: request_id in worker.log)

    with fails("HANDLE_UNKNOWN") as caught:
        puppet.open(worker.address).call(batch)
    assert caught.value.request_id not in ("", request_id)


def test_a_timeout_and_a_cancellation_free_the_caller_and_spare_the_lease(puppet, served):
    puppet.open(served["tflite"].address, timeout=2000)
    with stopped(puppet.lease_pid):
        with fails("DEADLINE_EXCEEDED"):
            puppet.call(INFO)
        with fails("CANCELLED"):
            puppet.call(INFO, "cancel")
    assert puppet.live_handles == 0


def test_a_call_with_no_state_needs_no_lease(puppet, served):
    puppet.connect(served["tflite"].address)
    assert puppet.call(INFO, "unleased").lease_pid == 0
    with fails("LEASE_REQUIRED"):
        puppet.call(CREATE, "unleased")
