import copy
import os
import signal
import time

import grpc
import numpy as np
import pytest

import outboard
from outboard.v1 import handle_pb2, tensor_pb2, worker_pb2
from outboard.wire.sizes import parse_size
from tests.support import fails, refused


def held(worker):
    stats = worker.memory()
    return stats.live_handles, stats.live_bytes


def test_use_after_release_has_its_own_reason(any_worker):
    with any_worker.tensor(np.ones(10, np.float32)) as tensor:
        assert held(any_worker) == (1, 40)
    assert held(any_worker) == (0, 0)
    assert any_worker.memory().peak_bytes == 40
    with fails("HANDLE_RELEASED"):
        tensor.numpy()
    tensor.release()


def test_each_retain_takes_a_release(ob):
    tensor = ob.tflite.tensor([1]).retain()
    assert tensor.reference_count == 2
    tensor.release()
    assert tensor.numpy() == [1]
    tensor.release()
    with fails("HANDLE_RELEASED"):
        tensor.retain().numpy()


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 0, 2)])
def test_memory_lasts_until_the_last_user_in_any_order(ob, order):
    tensor = ob.tflite.tensor(np.arange(8, dtype=np.uint8))
    users = [tensor, tensor.alias(), tensor.view(4)]
    assert len({user.id for user in users}) == 3
    for released, index in enumerate(order):
        assert held(ob.tflite) == (3 - released, 8)
        assert users[index].numpy()[-1] == 7
        users[index].release()
    assert held(ob.tflite) == (0, 0)


def test_deallocate_frees_at_once_whatever_refers_to_the_object(ob):
    tensor = ob.tflite.zeros(64 << 20, np.uint8).retain()
    tensor.fill(1)
    others = [tensor.alias(), tensor.view(1).view(1)]
    before = ob.tflite.memory().physical_bytes
    tensor.deallocate()
    assert held(ob.tflite) == (0, 0)
    assert ob.tflite.memory().physical_bytes < before - (60 << 20)
    for each in (tensor, *others):
        with fails("HANDLE_RELEASED"):
            each.numpy()
        each.deallocate()


def test_a_long_chain_of_views_is_freed(ob):
    with ob.tflite.batch() as batch:
        steps = [batch.add(ob.tflite.zeros, 1)]
        for _ in range(3000):
            steps.append(batch.add(steps[-1].tensor().view))
    last = steps[-1].result()
    del steps
    assert last.numpy() == [0]
    last.release()
    assert held(ob.tflite) == (0, 0)


def test_scopes_nest_and_span_workers(ob):
    with ob.scope():
        outer = ob.caffe.tensor([0])
        with ob.scope() as inner:
            passing, retained = ob.tflite.tensor([1]), ob.tflite.tensor([2]).retain()
            kept = inner.keep(ob.tflite.tensor([3]))
        assert [t.numpy()[0] for t in (outer, retained, kept)] == [0, 2, 3]
        with fails("HANDLE_RELEASED"):
            passing.numpy()
    assert (held(ob.caffe), held(ob.tflite)) == ((0, 0), (1, 8))
    assert retained.numpy() == [2]


def test_a_scope_releases_after_an_error(ob):
    tensors = []
    with pytest.raises(KeyError), ob.scope():
        tensors.append(ob.tflite.tensor([1]))
        raise KeyError
    assert held(ob.tflite) == (0, 0)


def test_a_forgotten_handle_is_released(ob):
    ob.tflite.tensor([1])
    assert held(ob.tflite) == (0, 0)
    with fails("INVALID_ARGUMENT", "cannot be copied"):
        copy.copy(ob.tflite.tensor([1]))


def test_a_handle_works_only_in_its_own_lease(ob, workers):
    mine = ob.tflite.tensor([1])
    with workers.new_client() as other:
        theirs = other.tflite.tensor([2])
        with fails("HANDLE_UNKNOWN"):
            mine.copy_from(theirs)


def test_release_is_all_or_nothing_and_repeatable(raw):
    spec = tensor_pb2.TensorSpec(dtype=tensor_pb2.DATA_TYPE_BOOL)
    handle = raw.call(tensor_pb2.CreateTensorRequest(zeros=spec)).tensor.handle
    assert handle.id < 2**53
    with refused("HANDLE_UNKNOWN"):
        raw.call(handle_pb2.ReleaseRequest(handles=[handle, handle_pb2.Handle(id=handle.id + 1)]))
    assert raw.call(handle_pb2.GetMemoryStatsRequest()).stats.live_handles == 1
    for _ in range(2):
        raw.call(handle_pb2.ReleaseRequest(handles=[handle, handle]))
    assert raw.call(handle_pb2.GetMemoryStatsRequest()).stats.live_handles == 0


def test_a_quota_refuses_and_the_lease_lives_on(workers):
    with workers.new_client(outboard.Options(max_bytes="8M", max_handles=2)) as ob:
        first = ob.tflite.zeros(6 << 20, np.uint8)
        for too_much in (np.zeros(3 << 20, np.uint8), np.zeros(9 << 20, np.uint8), first):
            with fails("QUOTA_EXCEEDED", "8.0 MiB"):
                ob.tflite.tensor(too_much)
        with fails("QUOTA_EXCEEDED"):
            ob.tflite.zeros(1 << 50)
        with first.view(0, 1), fails("QUOTA_EXCEEDED", "2 handles"):
            first.alias()
        first.release()
        assert ob.tflite.zeros(8 << 20, np.uint8).size == 8 << 20


def test_strings_count_toward_the_quota_as_they_grow(workers):
    with workers.new_client(outboard.Options(max_bytes="1M")) as ob:
        strings = ob.tflite.zeros(1000, "string")
        empty = ob.tflite.memory().live_bytes
        strings.view(0, 10).fill(b"x" * 100)
        assert ob.tflite.memory().live_bytes == empty + 1000
        with fails("QUOTA_EXCEEDED"):
            strings.fill(b"x" * 2000)


def test_trim_returns_freed_memory(ob):
    with ob.scope():
        for _ in range(60):
            ob.tflite.tensor(np.ones(1 << 20, np.uint8))
    before = ob.tflite.memory().physical_bytes
    assert ob.tflite.trim().physical_bytes < before - (40 << 20)


@pytest.mark.parametrize(
    ("text", "size"),
    [("4G", 4 << 30), ("512m", 512 << 20), ("1.5 KiB", 1536), ("2TB", 2 << 40), (" 77 ", 77)],
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "G", "-1", "4X", "1e9", "4 G B", "9999999P", "1,5G"])
def test_what_is_not_a_size(text):
    with fails("INVALID_ARGUMENT", "not a size"):
        parse_size(text)


def test_the_worker_frees_what_a_call_with_no_number_made_after_its_deadline(raw):
    pid = raw.call(worker_pb2.GetInfoRequest()).lease_pid
    os.kill(pid, signal.SIGSTOP)
    try:
        with pytest.raises(grpc.RpcError, match="DEADLINE_EXCEEDED"):
            raw.call(tensor_pb2.CreateTensorRequest(zeros={"dtype": 1, "shape": [3]}), timeout=0.3)
        time.sleep(1)  # The front looks for the caller several times a second.
    finally:
        os.kill(pid, signal.SIGCONT)
    assert raw.call(handle_pb2.GetMemoryStatsRequest()).stats.live_handles == 0
