"""Whatever a progress callback does, its transfer ends."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import outboard
from outboard._client.transport import progress
from tests.support import eventually, fails

NUMBERS = np.arange(3 << 20)
STRINGS = np.array([bytes([n]) * (1 << 20) for n in range(24)], object)


@pytest.fixture(params=["shared memory", "upload", "download"])
def transfer(request, ob, monkeypatch):
    """Returns the array that it has moved. Each is more than gRPC buffers."""
    monkeypatch.setattr(progress, "_LONGEST_WAIT_SECONDS", 0.05)
    if request.param == "download":
        return ob.tflite.tensor(NUMBERS).numpy, NUMBERS
    value = STRINGS if request.param == "upload" else NUMBERS
    return lambda: ob.tflite.tensor(value), value


@pytest.mark.parametrize("where", ["here", "on another thread"])
def test_a_callback_may_use_the_lease(ob, transfer, where):
    move, expected = transfer
    seen = []

    def use():
        return ob.tflite.tensor(NUMBERS[: 1 << 19] if not seen else [1]).numpy()

    def report(done, total):
        use() if where == "here" else other.submit(use).result()
        seen.append(done / total)

    with ThreadPoolExecutor() as other, outboard.deadline(60), outboard.transfer_progress(report):
        moved = move()
    assert seen == sorted(set(seen))
    assert seen[-1] == 1
    np.testing.assert_array_equal(getattr(moved, "numpy", lambda: moved)(), expected)


@pytest.mark.parametrize("at", [0, 1], ids=["first", "last"])
def test_a_callback_that_raises_stops_it_and_leaves_no_handle(ob, transfer, at):
    def report(done, total):
        if done >= at * total:
            ob.tflite.memory() if at else None  # By now the transfer has ended.
            raise KeyError

    before = ob.tflite.memory().live_handles
    with pytest.raises(KeyError), outboard.transfer_progress(report):
        transfer[0]()
    ob.tflite._driver.lease.collect_garbage()  # As the next heartbeat would.
    eventually(lambda: ob.tflite.memory().live_handles == before)


def test_a_callback_may_close_the_client(ob, transfer, monkeypatch):
    monkeypatch.setattr(progress, "_LONGEST_WAIT_SECONDS", 60)
    with fails("LEASE_CLOSED"), outboard.transfer_progress(lambda *_: ob.close()):
        transfer[0]()
