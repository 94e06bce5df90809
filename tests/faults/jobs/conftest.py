"""Replicas of the PyTorch worker on one store, and a job whose undisturbed result is known."""

import re
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress

import psutil
import pytest

from tests.jobs.training import Training, weights_of
from tests.store.conftest import Bucket, Folder, s3  # noqa: F401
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


@pytest.fixture(scope="module", params=["folder", "s3"])
def cluster(request, tmp_path_factory):
    if request.param == "folder":
        place = Folder(tmp_path_factory.mktemp("cluster") / "store")
    else:
        place = Bucket(request.getfixturevalue("s3"))
    with Cluster(place) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def training(tmp_path_factory):
    return Training(tmp_path_factory.mktemp("training"))


@pytest.fixture(scope="session")
def undisturbed(training, tmp_path_factory):
    """The weights of a job with these arguments that ran alone, and to which nothing happened."""
    known = {}

    def weights(client, **arguments):
        if (key := repr(sorted(arguments.items()))) not in known:
            job = training.submit(client, f"undisturbed-{len(known)}", **arguments)
            assert job.wait().state == "succeeded"
            known[key] = weights_of(job)
        return known[key]

    return weights
