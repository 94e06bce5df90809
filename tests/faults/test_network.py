"""Real clients and workers, with a relay between them that drops, delays and cuts."""

import io
import itertools
import time
from contextlib import ExitStack, contextmanager, suppress

import numpy as np
import psutil
import pytest

import outboard
from outboard._client.transport import transfer
from outboard.errors import WorkerUnavailableError
from outboard.pytorch import Adam, layers
from outboard.v1 import tensor_pb2
from outboard_workers.core.front.reply_cache import REMEMBERED_BYTES, REMEMBERED_BYTES_IN_ALL
from tests.faults import traffic
from tests.faults.checks import PATIENCE_SECONDS, nothing_left
from tests.faults.relay import Relay, Weather
from tests.faults.traffic import LARGE
from tests.support import SEED, SOAK, Raw, eventually, fails, refused

#: Of single steps, and as many again of streamed ones.
LOST_REPLIES = 500 if SOAK else 100
STORM = Weather(lost_reply=0.3, lost_request=0.01, late_request=0.01, delay=0.02)
CE = {"loss": "cross_entropy"}


@contextmanager
def relayed(site, **options):
    """A relay, and a worker as a client behind it sees it."""
    options = outboard.Options(**{"retry_for": PATIENCE_SECONDS, **options})
    with (
        Relay(site.address) as relay,
        outboard.connect(**{site.name: relay.address}, options=options) as ob,
    ):
        worker = getattr(ob, site.name)
        worker.info()
        yield relay, worker


def learner(worker):
    """A step that is lost or repeated changes its weights, moments, statistics and random state."""
    worker.seed(SEED)
    hidden = [layers.Linear(out_features=8), layers.BatchNorm(), layers.Dropout(p=0.2)]
    model = worker.build(4, [*hidden, layers.Linear(out_features=3)])
    return model, worker.optimizer(model, Adam(lr=0.01))


def batches():
    numbers = np.random.default_rng(SEED)
    while True:
        yield numbers.random((6, 4), np.float32), numbers.integers(3, size=6)


@pytest.mark.timeout(3600 if SOAK else 480)
@pytest.mark.parametrize("way", ["single", "streamed"])
def test_no_step_is_lost_or_applied_twice(sites, way, report):
    with relayed(sites["pytorch"]) as (relay, worker):
        model, optimizer = learner(worker)
        relay.weather = STORM
        some = itertools.takewhile(lambda _: relay.tally["lost_reply"] < LOST_REPLIES, batches())
        if way == "single":
            losses = [optimizer.train_step(*batch, **CE).loss for batch in some]
        else:
            losses = optimizer.train_stream(some, **CE)
        relay.weather = Weather()
        steps, weights = optimizer.state().steps, model.state_dict()
    report(steps=steps, **relay.tally)
    with sites["pytorch"].served.connect() as ob:
        model, optimizer = learner(ob.pytorch)
        undisturbed = itertools.islice(batches(), steps)
        assert losses == [optimizer.train_step(*batch, **CE).loss for batch in undisturbed]
        np.testing.assert_equal(weights, model.state_dict())


def test_a_fit_that_is_cut_stops_between_batches_and_says_how_far_it_came(sites):
    x, y = next(batches())
    with relayed(sites["pytorch"]) as (relay, worker):
        model, optimizer = learner(worker)
        relay.cut("down", after=300)
        with fails("WORKER_UNAVAILABLE"):
            optimizer.fit(x, y, epochs=1_000_000, shuffle=False, **CE)
        steps, weights = optimizer.state().steps, model.state_dict()
        assert steps
        model, optimizer = learner(worker)
        optimizer.fit(x, y, epochs=steps, shuffle=False, **CE)
        np.testing.assert_equal(weights, model.state_dict())


@pytest.mark.parametrize("name", ["tflite", "caffe"], ids=["shared memory", "gRPC"])
def test_transfers_that_are_cut_arrive_whole_and_once(sites, name, dice):
    with nothing_left(sites[name]), relayed(sites[name]) as (relay, worker):
        for _ in range(rounds := 30 if SOAK else 3):
            relay.cut("up", after=dice.randrange(200 if name == "tflite" else LARGE.nbytes))
            with worker.tensor(LARGE) as tensor:
                relay.cut("down", after=dice.randrange(LARGE.nbytes))
                assert np.array_equal(tensor.numpy(), LARGE)
        assert (relay.faults, worker.memory().live_handles) == (2 * rounds, 0)


def test_a_request_that_outlives_its_connection_does_not_spoil_an_upload(sites):
    with relayed(sites["tflite"]) as (relay, worker):
        worker.tensor(LARGE).release()
        relay.detain(after=30)  # Past CreateTensor, among the first requests to copy a slot.
        tensor = worker.tensor(LARGE)
        relay.deliver()
        assert np.array_equal(tensor.numpy(), LARGE)


def test_a_slow_read_by_a_failed_attempt_does_not_move_the_file_under_the_next(sites):
    class Slow(io.BytesIO):
        def read(self, size):
            if self.tell() == 2 << 20 and relay.connections == 1:
                relay.cut_all()
                time.sleep(1)  # The next attempt begins meanwhile.
            elif relay.connections > 1:
                time.sleep(0.2)
            return super().read(size)

    with relayed(sites["caffe"]) as (relay, worker):
        transfer.upload_file(worker._driver.lease, Slow(bytes(8 << 20)))
        assert (relay.connections, worker.memory().live_bytes) == (2, 8 << 20)


def test_no_kind_of_call_outlasts_its_deadline_when_the_network_goes_silent(sites, tmp_path):
    x, y = next(batches())
    with relayed(sites["pytorch"], ttl=2) as (relay, worker):
        model, optimizer = learner(worker)
        tensor, published = worker.tensor(LARGE), worker.published(traffic.PUBLISHED)
        calls = [
            lambda: optimizer.train_step(x, y, **CE),
            lambda: optimizer.train_stream(batches(), **CE),
            lambda: optimizer.fit(x, y, **CE),
            lambda: worker.tensor(LARGE),
            lambda: worker.load(LARGE.tobytes()),
            tensor.numpy,
            lambda: model.save_weights(tmp_path / "weights"),
            lambda: published.run(traffic.INPUTS["pytorch"]),
            worker.status,
        ]
        for _ in range(4):  # It has several connections.
            published.run(traffic.INPUTS["pytorch"])
        relay.go_silent()
        for call in calls:
            with fails("DEADLINE_EXCEEDED"), outboard.deadline(0.2):
                call()
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(not SOAK, reason="it waits half a minute; left to make soak")
def test_a_lease_outlives_a_connection_that_goes_silent(sites, report):
    with relayed(sites["caffe"], ttl=45) as (relay, worker):
        tensor, started = worker.tensor([7]), time.monotonic()
        relay.go_silent()
        assert tensor.numpy() == [7]
        report(seconds=round(time.monotonic() - started))


@pytest.mark.parametrize("array", [LARGE[:1], LARGE], ids=["by value", "uploaded"])
def test_what_a_call_made_is_released_if_its_reply_never_came(sites, array):
    with relayed(sites["caffe"], retry_for=0) as (relay, worker):
        kept = worker.tensor([7])
        worker.tensor(LARGE[: 1 << 20]).release()  # It learns that no memory is shared.
        relay.weather = Weather(lost_reply=1)
        with fails("WORKER_UNAVAILABLE"):
            worker.tensor(array)
        relay.weather = Weather()
        assert relay.tally["lost_reply"]

        def only_one_is_left():
            with suppress(WorkerUnavailableError):  # With no retries, it may meet the cut too.
                return worker.memory().live_handles == 1

        eventually(only_one_is_left)
        assert kept.numpy() == [7]


def test_what_a_call_made_after_its_deadline_is_released(sites):
    with sites["tflite"].served.connect() as ob:
        runtime = psutil.Process(ob.tflite.info().lease_pid)
        runtime.suspend()
        with fails("DEADLINE_EXCEEDED"), outboard.deadline(2):
            ob.tflite.zeros(1000, np.uint8)
        runtime.resume()
        assert ob.tflite.memory().peak_bytes == 1000
        eventually(lambda: not ob.tflite.memory().live_handles)


def test_the_replies_kept_for_retries_have_a_total_and_a_quiet_lease_keeps_its_own(sites):
    size = 2 << 20
    read = tensor_pb2.ReadTensorRequest(
        tensor={"dtype": "DATA_TYPE_UINT8", "shape": [size], "data": bytes(size)}
    )
    with ExitStack() as stack:
        quiet, *busy = (
            stack.enter_context(Raw(sites["caffe"].address).open(ttl={"seconds": 600}))
            for _ in range(2 + REMEMBERED_BYTES_IN_ALL // REMEMBERED_BYTES)
        )
        for raw, count in [(quiet, 2), *((raw, REMEMBERED_BYTES // size - 1) for raw in busy)]:
            for number in range(count):
                raw.call(read, number)
        # A repeat needs no request, so one that ran again would fail in another way.
        repeat = tensor_pb2.ReadTensorRequest()
        eventually(lambda: busy[0].start(repeat, 0).exception())
        with refused("SEQUENCE_EXPIRED"):
            busy[0].call(repeat, 0)
        assert len(quiet.call(repeat, 0).tensor.data) == size
