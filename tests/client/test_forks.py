"""A client that a forked child inherits. Each case is a program, because pytest has threads."""

import os
import subprocess
import sys
import textwrap

import psutil
import pytest

from tests.support import eventually, is_gone

PRELUDE = """
import asyncio, multiprocessing, os, signal, sys, threading, time
import numpy as np
import outboard
from tests.support import eventually, fails, is_gone

fork = multiprocessing.get_context("fork")
NET = b'''input: "x" input_shape { dim: [1, 1] }
layer { name: "r" type: "ReLU" bottom: "x" top: "y" }'''

def in_child(work):
    "It leaves through every enclosing block, finalizer and exit handler."
    if not (pid := os.fork()):
        signal.alarm(60)
        work()
        sys.exit()
    assert os.waitpid(pid, 0)[1] == 0
"""


@pytest.fixture
def run(cli_workers):
    def run(program, **environment):
        command = [sys.executable, "-c", PRELUDE + textwrap.dedent(program)]
        subprocess.run(command, env=os.environ | environment, check=True, timeout=120)

    return run


def test_children_get_their_own_answers_on_leases_of_their_own(run):
    run("""
    def job(n):
        with fails("HANDLE_UNKNOWN", "forked from; make it after the fork, or publish"):
            model.run([[n]])
        with fails("HANDLE_UNKNOWN", "forked"), ob.caffe.batch() as batch:
            batch.add(ob.caffe.tensor, large)
        own = ob.caffe.tensor(np.full(1 << 20, n))  # Through shared memory.
        answers = own.numpy().mean(), served.run(np.float32([[n]]))["y"].item()
        return answers, ob.caffe.info().lease_pid

    with outboard.connect() as ob:
        model, large = ob.caffe.load(NET), ob.caffe.tensor(np.arange(1 << 20))
        served = model.publish("forked")
        served.run(np.float32([[1]]))
        pool = fork.Pool(3)
        answers, pids = zip(*pool.map(job, range(12), 1))
        pool.close()
        pool.join()
        assert answers == tuple((n, n) for n in range(12))
        assert ob.caffe.info().lease_pid not in pids
        eventually(lambda: all(map(is_gone, pids)), 20)  # Long before they would expire.
        assert [model.run([[n]])["y"].item() for n in range(12)] == list(range(12))
        assert np.array_equal(large.numpy(), np.arange(1 << 20))
        served.unload()
    """)


@pytest.mark.large
def test_nothing_that_a_child_releases_or_closes_is_its_parents(run):
    run("""
    def release_everything():
        global dropped
        del dropped
        released.release()
        with fails("HANDLE_UNKNOWN"):
            scoped.deallocate()
        assert ob.tflite.memory().live_handles == 0

    with outboard.local("tflite", options=outboard.Options(ttl=2)) as ob:
        dropped, released = ob.tflite.tensor([1]), ob.tflite.tensor([2])
        with ob.scope(), ob.tflite.tensor([3]) as scoped:
            for work in (release_everything, ob.close, lambda: None):
                in_child(work)
            assert [each.numpy().item() for each in (dropped, released, scoped)] == [1, 2, 3]

            def outlive_the_time_to_live():
                own = ob.tflite.tensor([4])
                time.sleep(3)
                assert own.numpy() == [4]

            in_child(outlive_the_time_to_live)
            assert ob.tflite.memory().live_handles == 3

    def stay_closed():
        with fails("LEASE_CLOSED"):
            ob.tflite.info()

    in_child(stay_closed)
    """)


def test_an_asyncio_client_works_in_a_child(run):
    run("""
    async def echo(n):
        assert await (await ob.tflite.tensor([n])).numpy() == [n]
        assert (await ob.tflite.status()).ready

    ob = outboard.aio.connect()
    asyncio.run(echo(1))
    in_child(lambda: asyncio.run(echo(2)))
    asyncio.run(echo(3))
    ob.close()
    """)


@pytest.mark.large
def test_a_fork_waits_for_short_calls_and_the_child_of_a_long_one_is_told(run):
    run("""
    def echo():
        assert ob.tflite.tensor([5]).numpy() == [5]

    def refused():
        with fails("UNSUPPORTED", "forked while a call was running"):
            echo()

    def keep_calling():
        while not done.is_set():
            echo()
        results.append("steady")

    ob, done, results = outboard.connect(), threading.Event(), []
    pid = ob.tflite.info().lease_pid
    outboard._client.forks._SHORT_CALL_SECONDS = 60  # However loaded this machine is.
    (caller := threading.Thread(target=keep_calling, daemon=True)).start()
    for _ in range(10):
        in_child(echo)
    outboard._client.forks._SHORT_CALL_SECONDS = 0.1
    os.kill(pid, signal.SIGSTOP)
    eventually(lambda: any(
        time.monotonic() > call.started + 0.5 for call in outboard._client.forks._running.copy()
    ))
    in_child(refused)
    os.kill(pid, signal.SIGCONT)
    done.set()
    caller.join()
    assert results == ["steady"]
    ob.close()
    """)


def test_without_grpcs_fork_support_only_an_unused_client_works(run):
    program = """
    def refused():
        with fails("UNSUPPORTED", "GRPC_ENABLE_FORK_SUPPORT=0"):
            worker.info()
        os._exit(0)

    with outboard.connect() as ob:
        worker = ob.tflite
        in_child(worker.info)
        worker.info()
        in_child(refused)
        worker.info()
    """
    run(program, GRPC_ENABLE_FORK_SUPPORT="0")


def test_a_child_does_not_keep_a_killed_parents_workers_alive():
    program = """
ob = outboard.local("tflite")
worker = ob.tflite.status().front_pid
(child := fork.Process(target=time.sleep, args=(120,))).start()
print(worker, child.pid, flush=True)
os.kill(os.getpid(), signal.SIGKILL)
"""
    with subprocess.Popen([sys.executable, "-c", PRELUDE + program], stdout=subprocess.PIPE) as app:
        worker, child = map(int, app.stdout.readline().split())
    try:
        eventually(lambda: is_gone(worker))
    finally:
        psutil.Process(child).kill()
