"""Many times what a worker can hold is refused, while health checks and heartbeats are answered.

The admitted calls cannot finish meanwhile, so no refusal can have waited for one.
"""

import threading
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from statistics import median

import psutil
import pytest
from grpc_reflection.v1alpha import reflection_pb2_grpc

from outboard.inference.v1 import inference_pb2
from outboard.v1 import lease_pb2, transfer_pb2, worker_pb2
from outboard_workers.core.front.calls import MAX_CONCURRENT_CALLS
from outboard_workers.core.front.leases import MAX_CALLS_PER_LEASE
from outboard_workers.core.front.reflection import MAX_STREAMS
from outboard_workers.core.front.relay import MAX_POOLED_CALLS
from tests.faults import checks, traffic
from tests.faults.blows import stopped
from tests.faults.checks import PATIENCE_SECONDS, Prober
from tests.faults.traffic import reason_of
from tests.support import SOAK, Raw, eventually

pytestmark = pytest.mark.timeout(1800 if SOAK else 240)

TIMES = 10 if SOAK else 2
MAX_LEASES = 64
MAX_QUEUE = 128
INFO = worker_pb2.GetInfoRequest()


@pytest.fixture
def site(sites):
    with checks.nothing_left(sites["tflite"]):
        yield sites["tflite"]


@pytest.fixture
def prober(site):
    with Prober(site) as prober:
        yield prober


@pytest.fixture
def raw(site):
    with Raw(site.address) as raw:
        yield raw


@pytest.fixture
def flood(prober, report):
    """Starts ``TIMES * capacity`` calls, and returns those that were not refused."""

    def flood(start, capacity, reason):
        began, waits, refused = time.monotonic(), [], set()

        def send(number):
            def note(call):
                if call.code().name != "OK":
                    waits.append(time.monotonic() - sent_at)
                    refused.add(call)

            sent_at = time.monotonic()
            (call := start(number)).add_done_callback(note)
            return call

        calls = list(map(send, range(TIMES * capacity)))
        eventually(lambda: len(refused) >= len(calls) - capacity, PATIENCE_SECONDS)
        seconds = round(time.monotonic() - began, 1)
        prober.await_answers()
        report(
            sent=len(calls),
            refused=len(refused),
            seconds=seconds,
            median_refusal_ms=round(1000 * median(waits)),
            slowest_probe_ms=round(1000 * prober.slowest),
        )
        assert Counter(map(reason_of, refused)) == {reason: len(calls) - capacity}
        return [call for call in calls if call not in refused]

    return flood


def held_open(method, **options):
    """A call whose stream of requests is empty, and does not end."""
    ended = threading.Event()
    call = method(iter(lambda: ended.wait() and None, None), **options)
    call.add_done_callback(lambda _: ended.set())
    return call


@contextmanager
def leases_that_fill_the_lane(site):
    with ExitStack() as stack:
        yield [
            stack.enter_context(Raw(site.address).open(ttl={"seconds": 600}))
            for _ in range(MAX_CONCURRENT_CALLS // MAX_CALLS_PER_LEASE)
        ]


def test_leases(raw, flood):
    request = lease_pb2.OpenLeaseRequest(ttl={"seconds": 600})
    for call in flood(lambda _: raw.start(request), MAX_LEASES - 1, "TOO_MANY_LEASES"):
        raw.headers["outboard-lease"] = call.result().lease_id
        assert raw.call(INFO).lease_pid
        raw.call(lease_pb2.CloseLeaseRequest())


def test_calls_on_leases(site, flood):
    with leases_that_fill_the_lane(site) as leases:
        with stopped(*(psutil.Process(each.call(INFO).lease_pid) for each in leases)):
            calls = flood(
                lambda n: leases[n % len(leases)].start(INFO), MAX_CONCURRENT_CALLS, "WORKER_BUSY"
            )
        assert all(call.result().lease_pid for call in calls)


def test_calls_to_the_pool_leave_room_for_leases(site, raw, flood):
    with site.served.connect(retry_for=0) as ob:
        with stopped(*site.runtimes()):
            calls = flood(lambda _: raw.start(INFO), MAX_POOLED_CALLS, "WORKER_BUSY")
            assert ob.tflite.tensor([7]).numpy() == [7]
        assert all(call.result().worker for call in calls)


def test_requests_to_a_published_model(site, raw, flood):
    request = traffic.inference_request(site)
    with stopped(*site.instances()):
        calls = flood(lambda _: raw.start(request), MAX_QUEUE + 1, "QUEUE_FULL")
    assert len({call.result().raw_output_contents[0] for call in calls}) == 1


def test_every_kind_of_stream_at_once(site, raw, flood):
    infer = raw.channel.stream_stream("/inference.GRPCInferenceService/ModelStreamInfer")
    reflect = reflection_pb2_grpc.ServerReflectionStub(raw.channel).ServerReflectionInfo
    with leases_that_fill_the_lane(site) as leases:

        def upload(number):
            lease = leases[number % len(leases)]
            method = lease.method(transfer_pb2.UploadRequest).future
            return held_open(method, metadata=lease.metadata())

        calls = [
            *flood(upload, MAX_CONCURRENT_CALLS, "WORKER_BUSY"),
            *flood(lambda _: held_open(infer), MAX_CONCURRENT_CALLS, "WORKER_BUSY"),
            *flood(lambda _: held_open(reflect), MAX_STREAMS, "WORKER_BUSY"),
        ]
        for call in calls:
            call.cancel()
        for lease in leases:
            eventually(lambda lease=lease: not lease.start(INFO).exception())
    request = traffic.inference_request(site).SerializeToString()
    (reply,) = map(inference_pb2.ModelStreamInferResponse.FromString, infer(iter([request])))
    assert reply.infer_response.raw_output_contents
