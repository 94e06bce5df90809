import numpy as np
import pytest
from google.protobuf.any_pb2 import Any

import outboard
from outboard.v1 import batch_pb2, handle_pb2, lease_pb2, tensor_pb2, transfer_pb2
from tests.support import fails, refused


def batch_of(*requests):
    steps = [Any() for _ in requests]
    for step, request in zip(steps, requests, strict=True):
        step.Pack(request)
    return batch_pb2.RunBatchRequest(steps=steps)


def test_later_steps_use_earlier_results(any_worker):
    with any_worker.batch() as batch:
        made = batch.add(any_worker.tensor, np.arange(4))
        tail = batch.add(made.tensor().view, 2)
        before = batch.add(made.tensor().numpy)
        batch.add(tail.tensor().fill, 9)
        batch.add(tail.tensor().release)
        after = batch.add(made.tensor().numpy)
        with fails("INVALID_ARGUMENT", "only after"):
            after.result()
    assert before.result().tolist() == [0, 1, 2, 3]
    assert after.result().tolist() == made.result().numpy().tolist() == [0, 1, 9, 9]
    assert any_worker.memory().live_handles == 1


def test_a_batch_may_carry_more_than_one_message_could(ob):
    arrays = [np.full(1 << 20, n, np.uint8) for n in range(140)]
    with ob.scope(), ob.caffe.batch() as batch:
        made = [batch.add(ob.caffe.tensor, array) for array in arrays]
        read = [batch.add(step.tensor().numpy) for step in made]
        batch.add(made[-1].tensor().zero)
    assert all((step.result() == n).all() for n, step in enumerate(read))
    assert ob.caffe.memory().live_handles == 0


def test_a_failure_names_its_step_and_releases_what_the_batch_made(ob):
    tensor = ob.caffe.tensor([0]).retain()
    with fails("INVALID_ARGUMENT", "step 2") as caught, ob.caffe.batch() as batch:
        batch.add(tensor.release)  # Makes no request, so the worker does not count it.
        batch.add(tensor.fill, 1)
        batch.add(ob.caffe.zeros, 5)
        batch.add(tensor.view, 99)
        batch.add(tensor.fill, 2)
    assert caught.value.metadata["step"] == "3"
    assert tensor.numpy() == [1]
    assert ob.caffe.memory().live_handles == 1


def test_a_block_that_raises_sends_nothing(ob):
    tensor = ob.caffe.tensor([5])
    with pytest.raises(KeyError), ob.caffe.batch() as batch:
        batch.add(tensor.zero)
        raise KeyError
    assert tensor.numpy() == [5]


def test_a_stand_in_is_good_only_in_its_batch(ob):
    with ob.caffe.batch() as batch:
        stale = batch.add(ob.caffe.zeros, 1).tensor()
        with fails("INVALID_ARGUMENT", "only inside its batch"):
            stale.zero()
        with fails("INVALID_ARGUMENT", "not an operation of this batch"):
            batch.add(ob.tflite.info)
    with fails("INVALID_ARGUMENT", "past batch"), ob.caffe.batch() as batch:
        batch.add(ob.caffe.zeros, 1)
        batch.add(stale.zero)


@pytest.mark.parametrize(
    "step",
    [
        batch_pb2.RunBatchRequest(),
        lease_pb2.CloseLeaseRequest(),
        transfer_pb2.DownloadRequest(),
        handle_pb2.Handle(),
        handle_pb2.RetainRequest(handle={"from_step": {"step": 1}}),
        handle_pb2.RetainRequest(handle={"from_step": {"step": 0, "index": 1}}),
    ],
)
def test_steps_that_cannot_run(raw, step):
    first = tensor_pb2.CreateTensorRequest(copy_of={"numbers": [1]})
    with refused("INVALID_ARGUMENT", "step 1"):
        raw.call(batch_of(first, step))
    assert raw.call(handle_pb2.GetMemoryStatsRequest()).stats.live_handles == 0


@pytest.mark.large
def test_a_long_batch_stops_when_its_caller_leaves(serve):
    worker = serve("caffe", "--call-grace", 3)
    with worker.connect(timeout=60) as ob:
        tensor = ob.caffe.zeros(64 << 20, np.uint8)
        with fails("DEADLINE_EXCEEDED"), outboard.deadline(1), ob.caffe.batch() as batch:
            for _ in range(10_000):
                batch.add(tensor.compare, tensor)
        assert ob.caffe.memory().live_handles == 1  # It stopped, and so was not killed.
