"""What must hold after a fault: health tells the truth, and nothing is left behind."""

import operator
import os
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil
from grpc_health.v1 import health_pb2, health_pb2_grpc

from outboard import wire
from outboard.v1 import lease_pb2, worker_pb2
from tests.faults import traffic
from tests.faults.sites import links
from tests.support import Raw, eventually

PATIENCE_SECONDS = 120


class Holdings(NamedTuple):
    """What a worker has taken from its host."""

    processes: int
    descriptors: int
    mappings: int
    files: int


def holdings(site):
    family = site.family()
    return Holdings(
        processes=len(family),
        descriptors=descriptors(site.front),
        mappings=links(site.front),
        files=sum(len(folders) + len(names) for _, folders, names in os.walk(site.temporary)),
    )


def descriptors(front):
    """Those of a front and its fork server."""
    return sum(each.num_fds() for each in (front, *front.children()))


def sample(front_pid):
    """A worker's size. ``all_mib`` is of all its processes, with shared pages counted once.

    It leaves out the pages of files, whose share moves as other programs map the same libraries.
    """
    front, total = psutil.Process(front_pid), 0
    for process in (front, *front.children(recursive=True)):
        with suppress(OSError):
            rollup = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
            total += sum(map(int, re.findall(r"^Pss_(?:Anon|Shmem): +(\d+)", rollup, re.M))) << 10
    return {
        "front_mib": front.memory_info().rss >> 20,
        "all_mib": total >> 20,
        "descriptors": descriptors(front),
    }


def segments():
    return set(Path(wire.SHARED_MEMORY_FOLDER).glob(f"{wire.UPLOAD_KEY_PREFIX}[0-9a-f]*"))


def is_serving(site):
    with Raw(site.address) as raw:
        return _says_serving(raw)


def _says_serving(raw):
    answer = health_pb2_grpc.HealthStub(raw.channel).Check(health_pb2.HealthCheckRequest(), 60)
    return answer.status == health_pb2.HealthCheckResponse.SERVING


class Prober:
    """Sends health checks, and heartbeats for a lease of its own, for the length of a block."""

    def __init__(self, site):
        #: Seconds, for one of each.
        self.slowest = 0
        self._answers = 0
        self._raw = Raw(site.address).open()
        self._stop = threading.Event()
        self._thread = ThreadPoolExecutor(1)

    def await_answers(self):
        goal = self._answers + 2
        eventually(lambda: self._answers >= goal or self._probing.done(), PATIENCE_SECONDS)

    def __enter__(self):
        self._probing = self._thread.submit(self._probe)
        return self

    def __exit__(self, *_):
        self._stop.set()
        with self._raw, self._thread:
            self._probing.result()

    def _probe(self):
        while not self._stop.wait(0.02):
            began = time.monotonic()
            assert _says_serving(self._raw)
            self._raw.call(lease_pb2.HeartbeatRequest())
            self.slowest = max(self.slowest, time.monotonic() - began)
            self._answers += 1


def await_rest(site):
    """Returns when the worker has no lease, and its pool and its published model both work."""
    with site.served.connect(retry_for=PATIENCE_SECONDS) as ob, Raw(site.address) as raw:
        worker = getattr(ob, site.name)
        eventually(lambda: is_serving(site) and not worker.status().leases, PATIENCE_SECONDS)
        raw.call(worker_pb2.GetInfoRequest())
        outputs = worker.published(traffic.PUBLISHED).run(traffic.INPUTS[site.name])
        traffic.assert_same(outputs, site.expected)


@contextmanager
def nothing_left(*sites):
    """After the block, the workers hold no more than they did before it."""
    before, named = list(map(_at_rest, sites)), segments()
    yield
    for site, held in zip(sites, before, strict=True):
        await_rest(site)
        give_up_at = time.monotonic() + PATIENCE_SECONDS / 4
        while any(map(operator.gt, now := holdings(site), held)):
            assert time.monotonic() < give_up_at, f"{site.name} had {held}, and has {now}"
            time.sleep(0.1)
    eventually(lambda: segments() <= named)


def _at_rest(site):
    """Once the connections that were just closed have gone."""
    await_rest(site)
    eventually(lambda: all(each.status == "LISTEN" for each in site.front.net_connections()))
    return holdings(site)
