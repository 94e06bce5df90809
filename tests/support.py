"""Helpers for tests: the corpus, real worker processes, and calls without the client library."""

import http.client
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path

import grpc
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

import outboard
from outboard._client.launch.launcher import WORKER_COMMAND
from outboard.v1 import lease_pb2
from outboard.wire.methods import method_for

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"
COMMAND = [sys.executable, "-P", "-m", "outboard"]
STRICT = bool(os.getenv("OUTBOARD_TESTS_STRICT"))
#: Tests of faults, load and bad input are brief unless ``make soak`` sets this.
SOAK = bool(os.getenv("OUTBOARD_SOAK"))
#: ``make test-cuda`` sets it.
TEST_DEVICE = os.getenv("OUTBOARD_TEST_DEVICE", "")
SEED = int(os.getenv("OUTBOARD_SEED", "0"))


def lacking(what):
    (pytest.fail if STRICT else pytest.skip)(f"{what} is missing")


def tool(name):
    return shutil.which(name) or lacking(name)


def installed(relative):
    """Something that ``make test-tools`` puts in .tools."""
    path = ROOT / ".tools" / relative
    return path if path.exists() else lacking(f".tools/{relative}, from 'make test-tools',")


def shared(relative):
    path = SHARED / relative
    return path if path.exists() else lacking(f"the corpus ../shared/{relative}")


def corpus(*patterns):
    """Paths in the corpus, to parametrize over and pass to ``shared``. Never an empty list."""
    return [
        name
        for pattern in patterns
        for name in sorted(str(p.relative_to(SHARED)) for p in SHARED.glob(pattern)) or [pattern]
    ]


def eventually(condition, seconds=30):
    give_up = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < give_up, "the condition never came true"
        time.sleep(0.02)
    return result


def is_gone(pid):
    try:
        # Its main thread is a zombie while the others still keep its sockets open.
        process = psutil.Process(pid)
        return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
    except psutil.NoSuchProcess:
        return True


def clean_temporary_folder(worker):
    """Delete the folder in which a lease has its files open, as a cleaner would."""
    opened = psutil.Process(worker.info().lease_pid).open_files()
    paths, prefix = [Path(each.path) for each in opened], f"outboard-{worker.info().worker}-"
    (folder,) = {p for path in paths for p in path.parents if p.parent.name.startswith(prefix)}
    shutil.rmtree(folder)


@contextmanager
def fails(reason, match=None):
    with pytest.raises(outboard.OutboardError, match=match) as caught:
        yield caught
    assert caught.value.reason == reason, caught.value


def cli(*arguments, status=0, **options):
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, **options
    )
    assert done.returncode == status, done.stderr
    return done


class Served:
    def __init__(self, worker, *flags, env=None, token=None, command=None):
        """With no ``command``, it starts what ``outboard serve`` becomes, which is quicker."""
        self.worker, self.token = worker, token
        serve = [*command, "serve"] if command else WORKER_COMMAND
        self._log = tempfile.NamedTemporaryFile("w+")  # noqa: SIM115
        access = [] if token else ["--no-token"]
        self.process = subprocess.Popen(
            [*serve, worker, "--listen", "127.0.0.1:0", *access, *map(str, flags)],
            stderr=self._log,
            env={**os.environ, **({"OUTBOARD_TOKEN": token} if token else {}), **(env or {})},
        )
        try:
            eventually(lambda: "listening on" in self.log or self.process.poll() is not None, 120)
        except BaseException:
            self.process.kill()
            raise
        assert self.process.poll() is None, self.log
        self.address = self.logged(r'listening on ([^\s"]+)')

    @property
    def log(self):
        return Path(self._log.name).read_text()

    def logged(self, pattern):
        """The first group of the pattern, once the log has it."""
        return eventually(lambda: re.search(pattern, self.log))[1]

    def connect(self, tls=None, **options):
        return outboard.connect(
            **{self.worker: self.address},
            token=self.token,
            tls=tls,
            options=outboard.Options(**options),
        )

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def stop(self):
        self.process.send_signal(signal.SIGINT)  # SIGTERM would wait for open leases.
        self.process.wait()
        self._log.close()


def scrape(worker):
    """Each metric's value, by its name and the values of its labels other than the worker."""
    host, port = worker.logged(r"metrics are at http://([^/]+)").split(":")
    with closing(http.client.HTTPConnection(host, int(port))) as connection:
        connection.request("GET", "/metrics")
        families = text_string_to_metric_families(connection.getresponse().read().decode())
    return {
        (sample.name, *(v for k, v in sorted(sample.labels.items()) if k != "worker")): sample.value
        for family in families
        for sample in family.samples
    }


class Raw:
    """What a client in another language does: messages, headers and gRPC's default limits."""

    def __init__(self, address, **headers):
        self.channel = grpc.insecure_channel(address)
        self.headers = headers

    def open(self, **fields):
        self.grant = self.call(lease_pb2.OpenLeaseRequest(**fields))
        self.headers["outboard-lease"] = self.grant.lease_id
        return self

    def method(self, kind):
        method = method_for(kind)
        return getattr(self.channel, method.shape)(
            method.path, kind.SerializeToString, method.response.FromString
        )

    def metadata(self, sequence=None):
        numbered = [] if sequence is None else [("outboard-sequence", str(sequence))]
        return [*self.headers.items(), *numbered]

    def call(self, request, sequence=None, timeout=60):
        method = self.method(type(request))
        return method(request, metadata=self.metadata(sequence), timeout=timeout)

    def start(self, request, sequence=None):
        return self.method(type(request)).future(request, metadata=self.metadata(sequence))

    def stream(self, kind, requests, sequence=None):
        return self.method(kind)(iter(requests), metadata=self.metadata(sequence), timeout=60)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if "outboard-lease" in self.headers:
            self.start(lease_pb2.CloseLeaseRequest()).exception()
        self.channel.close()


@contextmanager
def refused(reason, match=""):
    """Like ``fails``, for a raw call."""
    with pytest.raises(grpc.RpcError) as caught:
        yield caught
    error = caught.value
    assert dict(error.trailing_metadata()).get("outboard-reason") == reason, error.details()
    assert re.search(match, error.details()), error.details()
