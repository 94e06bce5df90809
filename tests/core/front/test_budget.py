"""Under --memory-limit, which needs no container. tests/deploy has the limits of real ones."""

from contextlib import ExitStack

import numpy as np
import pytest

from tests.store.conftest import answer, times
from tests.store.test_replicas import states
from tests.support import eventually, fails, is_gone


def hold(worker, mebibytes):
    (tensor := worker.zeros(mebibytes << 20, np.uint8)).fill(1)
    return tensor


def is_whole(tensor):
    return tensor.view(0, 1).numpy() == [1]


def test_the_largest_lease_ends_though_another_took_the_last_of_the_budget(serve):
    served = serve("tflite", "--memory-limit", "800M")
    with served.connect() as first, served.connect() as second:
        assert first.tflite.memory().quota.max_bytes == 600 << 20
        assert first.tflite.devices()[0].memory_limit == 600 << 20
        pid, large = first.tflite.info().lease_pid, hold(first.tflite, 350)
        assert is_whole(large)
        small = hold(second.tflite, 250)
        eventually(lambda: is_gone(pid))
        with fails("MEMORY_LIMIT_EXCEEDED", r"budget, 600.0 MiB .* held 3\d\d.* a new lease"):
            is_whole(large)
        assert is_whole(small)
    assert served.logged(r"process (\d+) \(lease \w+\): MEMORY_LIMIT_EXCEEDED") == str(pid)


@pytest.mark.large
def test_pages_that_processes_share_count_once(serve):
    served = serve("tflite", "--memory-limit", "400M")
    with ExitStack() as stack:
        workers = [stack.enter_context(served.connect()).tflite for _ in range(24)]
        assert sum(worker.memory().physical_bytes for worker in workers) > 400 << 20
        assert all(map(is_whole, [hold(worker, 1) for worker in workers]))


@pytest.mark.large
def test_a_model_that_nobody_calls_leaves_memory_before_a_lease_is_ended(serve, tmp_path):
    with serve("tflite", "--store", tmp_path).connect() as ob:
        ob.tflite.load(times(7)).publish("m")
    served = serve("tflite", "--store", tmp_path, "--memory-limit", "800M")
    with served.connect() as ob:
        eventually(lambda: "'m' is ready" in served.log)
        with fails("MEMORY_LIMIT_EXCEEDED"):
            hoard = hold(ob.tflite, 599)
            eventually(lambda: not is_whole(hoard))
    assert served.log.index("leaves memory") < served.log.index("MEMORY_LIMIT_EXCEEDED")
    with served.connect() as ob:
        assert states(ob.tflite) == {1: "STANDBY"}
        assert answer(ob.tflite.published("m")) == 7


@pytest.mark.large
def test_no_process_starts_while_the_worker_itself_fills_the_budget(serve):
    served = serve("tflite", "--memory-limit", "16M")
    served.logged("(no process starts)")
    with served.connect() as ob, fails("OUT_OF_SPACE", "--memory-limit is 16.0 MiB"):
        ob.tflite.info()
