import os
import signal

import numpy as np
import pytest

import outboard
from outboard.v1 import batch_pb2, handle_pb2, lease_pb2, tensor_pb2, worker_pb2
from outboard_workers.core.front.reply_cache import REMEMBERED_BYTES, REMEMBERED_CALLS
from tests.faults.relay import Relay
from tests.support import refused

CREATE = tensor_pb2.CreateTensorRequest(copy_of={"numbers": [1]})


def live_handles(raw):
    return raw.call(handle_pb2.GetMemoryStatsRequest()).stats.live_handles


@pytest.fixture
def relay(workers):
    with Relay(workers.addresses["caffe"]) as relay:
        yield relay


@pytest.mark.parametrize("size", [1, 5 << 20], ids=["inline", "chunked"])
def test_lost_replies_apply_nothing_twice(relay, size):
    with outboard.connect(caffe=relay.address) as ob:
        ob.caffe.info()
        tensors = []
        for n in range(8):
            relay.lose_reply()
            tensors.append(ob.caffe.tensor(np.full(size, n, np.uint8)))
        relay.lose_reply()
        assert [tensor.numpy()[-1] for tensor in tensors] == list(range(8))
        assert relay.faults == 9
        assert ob.caffe.memory().live_handles == 8


def test_a_repeat_gets_the_first_reply_in_any_order(raw):
    replies = {n: raw.call(CREATE, n) for n in (3, 1, 2)}
    assert all(raw.call(CREATE, n) == reply for n, reply in replies.items())
    assert live_handles(raw) == 3


def test_a_repeat_gets_the_first_error_too(raw):
    batch = batch_pb2.RunBatchRequest()
    for request in (CREATE, handle_pb2.RetainRequest()):
        batch.steps.add().Pack(request)
    first = raw.call(CREATE).tensor.handle.id
    for _ in range(2):
        with refused("INVALID_ARGUMENT", "step 1"):
            raw.call(batch, 1)
    assert raw.call(CREATE).tensor.handle.id == first + 2  # The batch took one id, once.


def test_a_repeat_joins_a_call_that_is_still_running(raw):
    pid = raw.call(worker_pb2.GetInfoRequest()).lease_pid
    os.kill(pid, signal.SIGSTOP)
    attempts = [raw.start(CREATE, 1) for _ in range(3)]
    raw.call(lease_pb2.HeartbeatRequest())
    attempts[0].cancel()
    os.kill(pid, signal.SIGCONT)
    assert attempts[1].result() == attempts[2].result()
    assert live_handles(raw) == 1


def test_a_forgotten_reply_is_an_error_and_never_a_second_run(raw):
    raw.call(CREATE, 1)
    large = tensor_pb2.Tensor(dtype="DATA_TYPE_UINT8", shape=[2 << 20], data=bytes(2 << 20))
    read = tensor_pb2.ReadTensorRequest(tensor=large)
    for n in range(2, 4 + REMEMBERED_BYTES // (2 << 20)):
        raw.call(read, n)
    with refused("SEQUENCE_EXPIRED"):
        raw.call(read, 2)
    raw.call(CREATE, 1)
    for n in range(100, 100 + REMEMBERED_CALLS):
        raw.call(worker_pb2.GetInfoRequest(), n)
    with refused("SEQUENCE_EXPIRED"):
        raw.call(CREATE, 1)
    assert live_handles(raw) == 1


def test_misused_sequence_numbers(raw):
    raw.call(CREATE, 1)
    with refused("INVALID_ARGUMENT", "was used for CreateTensor"):
        raw.call(handle_pb2.TrimRequest(), 1)
    with refused("INVALID_ARGUMENT", "whole number"):
        raw.call(CREATE, "-1")
