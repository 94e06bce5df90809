"""How many calls an asyncio client makes at once, and what waits behind what."""

import asyncio
import os
import signal

import numpy as np
import pytest

import outboard
from tests.support import fails

NET = b"""input: "x" input_shape { dim: [1, 1] }
layer { name: "r" type: "ReLU" bottom: "x" top: "y" }"""


@pytest.fixture
def connect(workers):
    return lambda **options: outboard.aio.connect(
        **workers.addresses, options=outboard.Options(**options)
    )


def test_a_batch_fills_and_more_calls_than_the_queue_holds_succeed(connect):
    async def main():
        async with connect() as ob:
            net = await ob.caffe.load(NET)
            await net.publish("crowded", max_batch_size=64, max_wait_ms=10_000)
            calls = (ob.caffe.published("crowded").run(np.float32([[n]])) for n in range(320))
            assert [each["y"].item() for each in await asyncio.gather(*calls)] == [*range(320)]
            (statistics,) = await ob.caffe.published("crowded").statistics()
            assert [each.batch_size for each in statistics.batch_stats] == [64]
            await ob.caffe.published("crowded").unload()

    asyncio.run(main())


def test_a_stuck_lease_holds_up_only_its_own_calls_and_each_times_out_from_its_start(connect):
    async def main():
        async with connect() as ob:
            served = await (await ob.caffe.load(NET)).publish("beside")
            garbage, pid = await ob.caffe.tensor([1]), (await ob.caffe.info()).lease_pid
            os.kill(pid, signal.SIGSTOP)
            waiting = asyncio.gather(*(ob.caffe.memory() for _ in range(200)))
            await asyncio.sleep(0.2)
            del garbage
            with outboard.deadline(60):
                assert (await served.run(np.float32([[2]])))["y"] == 2
                assert (await ob.caffe.status()).ready
            lease = ob.caffe._driver.lease
            lease.options = outboard.Options(timeout=0.2)  # Only for the call that comes last.
            late = asyncio.create_task(ob.caffe.zeros(1))
            await asyncio.sleep(0)
            lease.options = outboard.Options()
            with fails("DEADLINE_EXCEEDED"):
                await asyncio.wait_for(late, 60)
            os.kill(pid, signal.SIGCONT)
            await waiting
            await served.unload()

    asyncio.run(main())


def test_tasks_that_wait_for_events_leave_the_lease_to_others(connect):
    async def main():
        async with connect() as ob:

            async def follow():
                return await anext(aiter(ob.tensorflow.watch(follow=True)))

            followers = asyncio.gather(*(follow() for _ in range(30)))
            await asyncio.sleep(0.2)
            with outboard.deadline(60):
                await (await ob.tensorflow.stream()).record()
                assert all(await followers)

    asyncio.run(main())


def test_callbacks_that_await_the_lease_do_not_starve_it(connect):
    async def main():
        async with connect() as ob:
            loop, arrived = asyncio.get_running_loop(), asyncio.Barrier(24)

            async def use_the_lease():
                await arrived.wait()  # Every slot is now taken by an operation in its callback.
                await ob.caffe.memory()

            def report(done, total):
                if done == total:
                    asyncio.run_coroutine_threadsafe(use_the_lease(), loop).result()

            tensor = await ob.caffe.zeros(1 << 18)
            with outboard.deadline(60), outboard.transfer_progress(report):
                await asyncio.gather(*(tensor.numpy() for _ in range(24)))

    asyncio.run(main())
