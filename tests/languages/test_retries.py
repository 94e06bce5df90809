import itertools
import time
from contextlib import suppress

import numpy as np
import pytest

from outboard.pytorch.v1 import training_pb2
from outboard.v1 import handle_pb2, transfer_pb2, worker_pb2
from tests.faults.relay import Weather
from tests.languages.messages import (
    CREATE,
    LARGE,
    SMALL,
    by_value,
    linear_model,
    noise,
    sgd,
    steps_taken,
)
from tests.languages.puppet import Failure, fails, nested_call
from tests.network import free_port
from tests.support import eventually

X, Y = by_value(np.eye(4, dtype=np.float32)), by_value(np.int64([0, 1, 0, 1]))
LOSS = {"name": "cross_entropy"}


def fit(optimizer, epochs):
    data = {"inputs": [X], "target": Y}
    return training_pb2.FitRequest(optimizer=optimizer, data=data, loss=LOSS, epochs=epochs)


def test_a_step_whose_reply_is_lost_is_applied_once(puppet, relay_to, served):
    relay = relay_to(served["pytorch"])
    optimizer = sgd(puppet.open(relay.address), linear_model(puppet))
    step = training_pb2.TrainStepRequest(optimizer=optimizer, inputs=[X], target=Y, loss=LOSS)
    for number in range(1, 5):
        relay.lose_reply()
        assert puppet.call(step).steps == number
    assert (relay.faults, steps_taken(puppet, optimizer)) == (4, 4)


@pytest.mark.parametrize("tensor", [SMALL, LARGE], ids=["small", "large"])
def test_an_upload_whose_reply_is_lost_is_stored_once(puppet, relay, tensor):
    relay.lose_reply()
    held = puppet.hold("upload", tensor)
    assert (relay.faults, puppet.live_handles) == (1, 1)
    assert puppet.tensor("read", held) == tensor


def test_a_transfer_that_is_cut_halfway_starts_again(puppet, relay):
    relay.cut("up", after=3 << 20)
    held = puppet.hold("upload", LARGE)
    relay.cut("down", after=3 << 20)
    assert puppet.tensor("read", held) == LARGE
    assert (relay.faults, puppet.live_handles) == (2, 1)


def test_concurrent_calls_are_each_applied_once_across_a_cut(puppet, relay):
    replies = []
    for direction, after in itertools.product(("up", "down"), (0, 100, 400)):
        relay.cut(direction, after)
        replies += puppet.calls("burst", CREATE, 64)  # Twice as many as a lease lets wait.
    assert len({reply.tensor.handle.id for reply in replies}) == 6 * 64
    assert (relay.faults, puppet.live_handles) == (6, 6 * 64)


def test_a_stream_is_read_to_its_end_or_cancelled_early(torch):
    optimizer = sgd(torch, linear_model(torch))
    reports = torch.calls("stream", fit(optimizer, 3), 100)
    assert {report.epoch for report in reports} == {0, 1, 2}
    assert len(torch.calls("stream", fit(optimizer, 10**9), 2)) == 2
    assert steps_taken(torch, optimizer) == steps_taken(torch, optimizer) > 3
    with fails("INVALID_ARGUMENT"):
        torch.calls("stream", training_pb2.FitRequest(), 1)


def test_a_stream_both_ways_runs_on_the_lease(torch):
    step = {"optimizer": sgd(torch, linear_model(torch)), "inputs": [X], "target": Y, "loss": LOSS}
    replies = torch.calls("converse", training_pb2.TrainStreamRequest(step=step), 5)
    assert [reply.step.steps for reply in replies] == [1, 2, 3, 4, 5]


def test_fit_is_never_run_again(puppet, relay_to, served):
    relay = relay_to(served["pytorch"])
    optimizer = sgd(puppet.open(relay.address), linear_model(puppet))
    relay.lose_reply()
    with fails("WORKER_UNAVAILABLE"):
        puppet.calls("stream", fit(optimizer, 1), 100)
    assert steps_taken(puppet, optimizer) == 1


def test_retries_end_with_an_error_that_names_the_address(puppet):
    address = f"127.0.0.1:{free_port()}"
    with fails("WORKER_UNAVAILABLE", address) as caught:
        puppet.open(address, retry_for=200)
    assert caught.value.lease_lost == "false"


@pytest.mark.parametrize("request_", [CREATE, LARGE], ids=["call", "upload"])
def test_what_a_call_made_is_released_if_its_reply_never_came(puppet, relay, request_):
    puppet.open(relay.address, retry_for=300)
    kept = puppet.hold("upload", SMALL)
    relay.weather = Weather(lost_reply=1)
    with fails("WORKER_UNAVAILABLE"):
        puppet.call(CREATE) if request_ is CREATE else puppet.do("upload", LARGE)
    relay.weather = Weather()
    assert relay.tally["lost_reply"]

    def reconnected():
        with suppress(Failure):  # It may still be dialling.
            return puppet.call(handle_pb2.GetMemoryStatsRequest())

    assert eventually(reconnected).stats.live_handles == 1
    assert puppet.tensor("read", kept) == SMALL


def test_a_lease_whose_grant_was_lost_is_not_opened_twice(puppet, relay):
    before = puppet.call(worker_pb2.GetStatusRequest()).leases
    relay.lose_reply()
    puppet.do("open")
    assert (relay.faults, puppet.call(worker_pb2.GetStatusRequest()).leases) == (1, before + 1)


def test_a_short_lease_outlives_a_connection_that_goes_silent(puppet, relay):
    held = puppet.open(relay.address, ttl=3000).hold("upload", SMALL)
    relay.go_silent()
    time.sleep(5)
    relay.cut_all()  # As gRPC's keepalive would, much later.
    assert puppet.tensor("read", held) == SMALL


def test_the_reader_of_a_stream_may_call_its_lease(puppet, served):
    """The stream is longer than gRPC buffers."""
    puppet.open(served["tflite"].address, timeout=60_000)
    request = transfer_pb2.DownloadRequest(handle={"id": puppet.hold("upload", noise(40 << 20))})
    assert len(puppet.calls("stream", request, 2, nested_call(CREATE))) == 2
    assert puppet.live_handles == 2


def test_the_reader_of_a_fit_sets_the_rate_even_while_a_release_waits(puppet, served):
    puppet.open(served["pytorch"].address, timeout=60_000)
    optimizer, held = sgd(puppet, linear_model(puppet)), puppet.hold("upload", SMALL)
    slower = nested_call(training_pb2.SetLearningRateRequest(optimizer=optimizer, lr=0.5))
    puppet.calls("stream", fit(optimizer, 10**9), 2, f"release {held}", slower)
    state = puppet.call(training_pb2.GetOptimizerStateRequest(optimizer=optimizer))
    assert state.groups[0].lr == 0.5
