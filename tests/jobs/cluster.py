"""Replicas of the PyTorch worker on one store."""

import re
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress

import psutil

from tests.jobs.training import STEPS_IN_EPOCH, when
from tests.support import Served, eventually, is_gone

TOKEN = "shared by the replicas"


class Replica(Served):
    def __init__(self, place, *flags, **options):
        options = {"env": place.env, "token": TOKEN, **options}
        super().__init__(
            "pytorch", "--store", place.location, "--store-poll", 0.2, *flags, **options
        )
        self._client = self.connect()
        self.client = self._client.pytorch

    @property
    def alive(self):
        return self.process.poll() is None

    def job_process(self, name):
        """Its process for the job, or None."""
        pids = re.findall(rf"the job '{name}' runs in process (\d+)", self.log)
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(int(pids[-1])) if pids and not is_gone(int(pids[-1])) else None

    def kill(self):
        """As when its machine loses power."""
        for process in self._freeze():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()

    def terminate(self):
        self._client.close()  # Or the replica would wait for its lease.
        self.process.send_signal(signal.SIGTERM)
        assert self.process.wait(60) == 0, self.log

    @contextmanager
    def frozen(self):
        processes = self._freeze()
        try:
            yield
        finally:
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.resume()

    def close(self):
        self._client.close()
        print(self.log)  # Shown if the test fails.
        self.stop()

    def _freeze(self):
        processes = [psutil.Process(self.process.pid), *self.descendants()]
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.suspend()
        return processes


class Cluster(ExitStack):
    """Tests share it, since a replica takes seconds to start. Each asks for as many as it needs."""

    def __init__(self, place):
        super().__init__()
        self.place = place
        self._replicas = []

    @property
    def replicas(self):
        return [each for each in self._replicas if each.alive]

    @property
    def client(self):
        return self.replicas[-1].client

    def start(self, *flags, **options):
        self._replicas.append(self.enter_context(closing(Replica(self.place, *flags, **options))))
        return self._replicas[-1]

    def scale(self, count):
        for spare in self.replicas[count:]:
            spare.terminate()
        with ThreadPoolExecutor() as threads:
            list(threads.map(lambda _: self.start(), range(count - len(self.replicas))))
        return self.replicas

    def running(self, name):
        """The replicas that have a process for the job, once any has."""
        return eventually(lambda: [each for each in self.replicas if each.job_process(name)])


def place_of(replica, name):
    """Its rank, the size of its group and their first step, as it last logged them."""
    process = replica.job_process(name)
    pattern = rf"process {process and process.pid} trains as rank (\d+) of (\d+), from step (\d+)"
    return tuple(map(int, [(0, 0, 0), *re.findall(pattern, replica.log)][-1]))


def training_on(replicas, name):
    """Those replicas by rank, once they have taken steps as a group."""

    def places():
        found = {place_of(each, name): each for each in replicas}
        ranks = sorted(place[:2] for place in found)
        return ranks == [(rank, len(replicas)) for rank in range(len(replicas))] and found

    found = eventually(places, 120)
    ranked = [found[place] for place in sorted(found)]
    when(ranked[0].client.job(name), lambda s: s.step > min(found)[2] + 2 * STEPS_IN_EPOCH)
    return ranked
