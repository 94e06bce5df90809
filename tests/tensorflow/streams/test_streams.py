import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf

import outboard
from outboard.tensorflow.v1 import devices_pb2, streams_pb2
from tests.support import Raw, eventually, fails, refused

ONES = np.ones((2, 3), np.float32)


class Machine(tf.Module):
    def __init__(self):
        self.open = tf.Variable(False, name="open")
        self.digits = tf.Variable(0, dtype=tf.int64, name="digits")

    @tf.function(input_signature=[])
    def gate(self):
        """Blocks its stream until ``open`` is assigned, so that no test depends on timing."""
        return {"turns": tf.while_loop(lambda _: ~self.open, lambda n: [n + 1], [0])[0]}

    @tf.function(input_signature=[tf.TensorSpec([], tf.int64)])
    def append(self, digit):
        return {"digits": self.digits.assign(self.digits * 10 + digit)}

    @tf.function(input_signature=[tf.TensorSpec([None])])
    def pick(self, x):
        return {"fifth": tf.gather(x, 4, name="fifth")}


@pytest.fixture(scope="module")
def machine(save):
    return save(Machine(), "gate", "append", "pick")


class Blocked:
    """A stream whose work waits until ``go``."""

    def __init__(self, worker, machine, device="CPU:1", **options):
        self.model = worker.load(machine, device=device)
        self.stream = worker.stream(device, **options)
        self.stream.run(self.model)

    def go(self):
        self.model.assign_variables({"open": True})


def test_work_is_queued_at_once_and_runs_in_order(worker, machine):
    blocked = Blocked(worker, machine)
    results = [blocked.stream.run(blocked.model, n, signature="append") for n in range(1, 10)]
    event = blocked.stream.record()
    assert not event.query().done
    assert blocked.stream.query().unfinished == 11
    assert blocked.model.read_variables("digits")["digits"] == 0
    with fails("DEADLINE_EXCEEDED", "its work goes on"):
        event.wait(timeout=0.05)
    with fails("DEADLINE_EXCEEDED"), outboard.deadline(0.05):
        results[0]["digits"].numpy()
    blocked.go()
    event.wait()
    assert event.query().done
    assert blocked.stream.query().unfinished == 0
    assert [each["digits"].numpy() for each in results[::4]] == [1, 12345, 123456789]


def test_copies_and_ops_chain_across_devices(worker):
    first, second = worker.stream("CPU:1"), worker.stream("CPU:2")
    x = np.random.default_rng(0).random((700, 1300), np.float32)  # Too large to go inline.
    there = first.upload(x)
    product = first.op("MatMul", there, there, transpose_b=True)
    moved = first.copy(product, "CPU:2")
    back = second.download(second.op("Neg", moved))
    np.testing.assert_allclose(back.numpy(), -tf.matmul(x, x, transpose_b=True), rtol=1e-5)
    assert [t.device for t in (there, moved, back)] == ["/device:CPU:1", "/device:CPU:2", ""]
    assert (moved.result().shape, moved.result().dtype) == ((700, 700), "float32")


def test_a_stream_waits_for_anothers_event_while_a_third_runs(worker, machine):
    blocked, follower, free = Blocked(worker, machine), worker.stream("CPU:2"), worker.stream()
    follower.wait_for(first := blocked.stream.record())
    second = follower.record()
    assert free.op("Square", [3.0]).numpy() == 9
    assert not second.query().done
    blocked.go()
    second.wait()
    assert first.query().position < second.query().position


def test_the_time_between_events_is_that_of_the_work(worker, machine):
    model, stream = worker.load(machine), worker.stream()
    began = time.monotonic()
    (start := stream.record()).wait()
    stream.run(model)
    end, held_from = stream.record(), time.monotonic()
    with fails("INVALID_ARGUMENT", "has not completed"):
        end.seconds_since(start)
    held = time.monotonic() - held_from
    model.assign_variables({"open": True})
    end.wait()
    assert held <= end.seconds_since(start) <= time.monotonic() - began
    assert start.seconds_since(end) == -end.seconds_since(start)


def test_waiting_and_watching_leave_the_lease_free(worker, machine):
    blocked, other = Blocked(worker, machine), worker.stream("CPU:2")
    slow = blocked.stream.record("slow")
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(slow.wait)
        watching = threads.submit(lambda: [status.label for status in worker.watch()])
        eventually(lambda: waiting.running() and watching.running())
        for label in "abc":
            other.op("Neg", ONES)
            other.record(label).wait()
        assert [waiting.done(), watching.done()] == [False, False]
        blocked.go()
        assert watching.result() == ["a", "b", "c", "slow"]
        waiting.result()
    assert [(s.id, s.position) for s in worker.watch(after=3)] == [(slow.id, 4)]


def test_watching_as_a_server_stream_with_plain_stubs(workers):
    with Raw(workers.addresses["tensorflow"]).open() as raw:
        stream = raw.call(streams_pb2.CreateStreamRequest()).stream
        for label in "xy":
            event = raw.call(streams_pb2.RecordEventRequest(stream=stream, label=label)).event
        request = streams_pb2.WatchEventsRequest(timeout={"seconds": 50})
        responses = list(raw.method(type(request))(request, metadata=raw.metadata()))
        assert [e.label for each in responses for e in each.events] == ["x", "y"]
        assert (responses[-1].position, responses[-1].pending) == (2, 0)
        assert raw.call(streams_pb2.WaitEventRequest(event=event, timeout={"seconds": 50})).done
        raw.call(devices_pb2.CallOpRequest(name="Neg", inputs=[{"numbers": [1]}], stream=stream))
        with refused("INVALID_ARGUMENT", "negative"):
            raw.call(streams_pb2.WaitEventRequest(event=event, timeout={"seconds": -1}))


@pytest.mark.parametrize("free", ["release", "deallocate"])
def test_what_queued_work_needs_is_freed_only_afterwards(worker, machine, free):
    blocked = Blocked(worker, machine)
    doomed, before = worker.load(machine, device="CPU:1"), worker.memory().live_bytes
    on_device = worker.context("CPU:1").upload(np.full(1 << 18, 2, np.float32))
    on_host = worker.tensor(np.full(1 << 18, 3, np.float32))
    total = blocked.stream.op("AddV2", on_device, on_host)
    fifth = blocked.stream.run(doomed, total, signature="pick")["fifth"]
    for each in (on_device, on_host):
        each.zero()  # The queued work has the values from before.
    for each in (on_device, on_host, total, doomed):
        getattr(each, free)()
    assert worker.memory().live_bytes == before + (2 << 20)
    assert worker.devices()[1].memory_used >= 1 << 20
    blocked.go()
    blocked.stream.synchronize()
    assert fifth.numpy() == 5
    assert worker.memory().live_bytes < before
    assert worker.devices()[1].memory_used < 1 << 20


def test_a_failure_names_its_op_and_reaches_all_who_wait(worker, machine):
    broken, follower, healthy = (worker.stream(f"CPU:{index}") for index in range(3))
    early = broken.op("Neg", ONES)
    skipped = broken.op("Neg", broken.op("MatMul", ONES, ONES))
    follower.wait_for(event := broken.record())
    for wait in (event.wait, skipped.numpy, broken.synchronize, follower.synchronize):
        with fails("EXECUTION_FAILED", "MatMul failed: .*incompatible") as caught:
            wait()
        assert caught.value.metadata["op"] == "MatMul"
    with fails("EXECUTION_FAILED", "MatMul"):
        worker.op("Neg", skipped)
    assert event.query().failure.op == broken.query().failure.op == "MatMul"
    assert next(iter(worker.watch())).failure.reason == "EXECUTION_FAILED"
    assert early.numpy().sum() == healthy.op("Neg", ONES).numpy().sum() == -6

    broken.reset()
    assert broken.op("Neg", ONES).numpy().sum() == -6
    broken.run(worker.load(machine), [1, 2], signature="pick")
    with fails("EXECUTION_FAILED", "GatherV2 at node 'fifth' failed"):
        broken.synchronize()


def test_a_queue_is_bounded_and_a_refusal_changes_nothing(worker, machine):
    blocked = Blocked(worker, machine, capacity=3)
    kept = [blocked.stream.run(blocked.model, n, signature="append") for n in (1, 2)]
    before = worker.memory()
    with fails("LIMIT_EXCEEDED", "is full, with 3"):
        blocked.stream.run(blocked.model, 3, signature="append")
    assert worker.memory().live_handles == before.live_handles
    events = [blocked.stream.record() for _ in range(3)]
    with fails("LIMIT_EXCEEDED"):
        blocked.stream.record()
    blocked.go()
    events[-1].wait()
    assert kept[1]["digits"].numpy() == 12
    assert blocked.stream.run(blocked.model, 4, signature="append")["digits"].numpy() == 124


def test_streams_are_bounded_and_a_released_one_finishes_its_work(worker, machine):
    blocked = Blocked(worker, machine)
    result = blocked.stream.op("Neg", ONES)
    blocked.stream.release()
    streams = [worker.stream() for _ in range(63)]
    with fails("LIMIT_EXCEEDED", "at most 64 streams"):
        worker.stream()
    blocked.go()
    assert result.numpy().sum() == -6
    streams.pop().release()
    worker.stream().synchronize()


def test_queued_results_count_toward_the_quota(workers):
    with workers.new_client(outboard.Options(max_bytes="1M")) as ob:
        stream = ob.tensorflow.stream()
        with fails("QUOTA_EXCEEDED"):
            stream.op("Fill", [1 << 20], 1.0).numpy()


def test_mistakes_are_refused_when_the_work_is_queued(worker, machine):
    stream, model = worker.stream("CPU:1"), worker.load(machine, device="CPU:1")
    with fails("INVALID_ARGUMENT", "CPU:1 and the stream on /device:CPU:0"):
        worker.stream().run(model)
    with fails("INVALID_ARGUMENT", "must have shape"):
        stream.run(model, ONES, signature="pick")
    with fails("DEVICE_NOT_FOUND"):
        stream.copy(ONES, "CPU:3")
    with fails("INVALID_ARGUMENT", "expected Event"):
        stream.wait_for(stream)
    stream.synchronize()


def test_a_batch_queues_a_whole_pipeline_in_one_call(worker):
    stream = worker.stream("CPU:1")
    with worker.batch() as batch:
        uploaded = batch.add(stream.upload, ONES)
        negated = batch.add(stream.op, "Neg", uploaded.tensor())
        recorded = batch.add(stream.record)
        batch.add(recorded.resource(outboard.tensorflow.Event).wait)
    assert recorded.result().query().done
    assert negated.result().numpy().sum() == -6


def test_the_asyncio_form(workers):
    async def main():
        async with outboard.aio.connect(tensorflow=workers.addresses["tensorflow"]) as ob:
            stream = await ob.tensorflow.stream()
            negated = await stream.op("Neg", ONES)
            await stream.record("negated")
            labels = [status.label async for status in ob.tensorflow.watch()]
            return labels, (await negated.numpy()).sum()

    assert asyncio.run(main()) == (["negated"], -6)
