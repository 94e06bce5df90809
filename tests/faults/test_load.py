"""Long use leaves a worker no larger."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from statistics import median_low

import grpc
import numpy as np
import pytest

from outboard import wire
from outboard.v1 import tensor_pb2, transfer_pb2
from outboard.wire import chunks
from tests.faults import checks
from tests.faults.traffic import Crowd, reason_of
from tests.support import SOAK, Raw, eventually

CLIENTS = 32
SECONDS = 20 * 60 if SOAK else 12
SAMPLES = 120 if SOAK else 12
LEASES = 1000 if SOAK else 100


@pytest.mark.timeout(SECONDS + 600)
def test_mixed_work_meets_no_error_and_memory_and_descriptors_stay_flat(sites, report):
    sites = {name: sites[name] for name in wire.WORKERS}
    fronts, samples = [site.front.pid for site in sites.values()], []
    # In a process of its own, where it does not queue behind the clients for the GIL.
    sampler = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with sampler, checks.nothing_left(*sites.values()), Crowd() as crowd:
        for site in sites.values():
            for number in range(CLIENTS // len(sites)):  # Half keep one lease throughout.
                crowd.add(site, lease_jobs=100 if number % 2 else None)
        crowd.await_jobs(1)
        end = time.monotonic() + SECONDS
        while time.monotonic() < end or len(samples) < 4:
            crowd.pause(SECONDS / SAMPLES)
            samples.append(dict(zip(sites, sampler.map(checks.sample, fronts), strict=True)))
    report(clients=CLIENTS, seconds=SECONDS, jobs=crowd.jobs, samples=len(samples))
    quarters = np.array_split(samples, 4)
    medians = {
        f"{name} {figure}": [median_low(each[name][figure] for each in q) for q in quarters]
        for name in sites
        for figure in samples[0][name]
    }
    report(**medians)
    # The first quarter fills caches and allocators, and a quick run ends before they are full.
    judged = {key: each for key, each in medians.items() if SOAK or key.endswith("descriptors")}
    assert not [key for key, (_, warm, _, last) in judged.items() if last > 1.1 * warm + 16]


def abandon_a_lease(site):
    """Whether one was opened, and given a tensor and a file."""
    raw = Raw(site.address)
    upload = chunks.send(transfer_pb2.TransferHeader(size=4096), [bytes(4096)])
    with raw.channel:
        try:
            raw.open(ttl={"seconds": 1})
            raw.call(tensor_pb2.CreateTensorRequest(copy_of={"numbers": [1]}), 1)
            kind = transfer_pb2.UploadRequest
            raw.stream(kind, map(kind.FromString, upload), 2)
        except grpc.RpcError as error:
            if reason_of(error) not in ("TOO_MANY_LEASES", "LEASE_EXPIRED"):
                raise
            return False
    return True


@pytest.mark.timeout(1800 if SOAK else 240)
@pytest.mark.parametrize("name", wire.WORKERS if SOAK else ["tflite"])
def test_abandoned_leases_give_everything_back(sites, name, report):
    site = sites[name]

    def abandon(count):
        with checks.nothing_left(site), ThreadPoolExecutor(4) as threads:
            list(threads.map(lambda _: eventually(lambda: abandon_a_lease(site)), range(count)))
        return checks.sample(site.front.pid)

    before, after = abandon(LEASES // 10), abandon(LEASES)
    report(leases=LEASES, before=before, after=after)
    assert after["front_mib"] <= before["front_mib"] + 16
