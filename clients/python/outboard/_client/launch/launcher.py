"""Starts workers as child processes that cannot outlive this one."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import IO, Protocol

from outboard import wire
from outboard._client import forks
from outboard._client.transport.connection import Endpoint
from outboard.errors import (
    InvalidArgumentError,
    OutboardError,
    WorkerUnavailableError,
)

# -P keeps the current folder off the path, where a stray torch/ would shadow the real one.
WORKER_COMMAND = (sys.executable, "-P", "-m", "outboard_workers")

STOP_SECONDS = 10
#: These describe a worker's listeners, which whoever starts a private worker chooses.
_NETWORK_SETTINGS = (
    "OUTBOARD_ADVERTISE",
    "OUTBOARD_HEALTH_LISTEN",
    "OUTBOARD_HTTP_LISTEN",
    "OUTBOARD_INFERENCE_TOKEN",
    "OUTBOARD_LISTEN",
    "OUTBOARD_METRICS_LISTEN",
    "OUTBOARD_NO_TOKEN",
    "OUTBOARD_TLS",
    "OUTBOARD_TOKEN",
)


def check_names(workers: Iterable[str]) -> None:
    for worker in workers:
        if worker not in wire.WORKERS:
            raise InvalidArgumentError(
                f"there is no worker called {worker!r}; the workers are {', '.join(wire.WORKERS)}"
            )


class Supervised(Protocol):
    """A worker run with ``--supervised``. It writes one line, ``OK ADDRESS`` or ``REASON message``,
    to its standard output, and stops when its standard input closes. If it serves HTTP, a tab and
    the URL follow the address.
    """

    worker: str
    #: Known once its address is. Empty without HTTP.
    url: str

    def await_address(self) -> str: ...
    def has_ended(self) -> bool: ...
    def request_stop(self) -> None: ...
    def await_stop(self) -> None: ...


def addresses_in(report: bytes) -> tuple[str, str]:
    """The address and the URL. Empty if the worker ended with no report. A failure is raised."""
    reason, _, rest = report.decode(errors="replace").strip().partition(" ")
    if reason and reason != "OK":
        raise OutboardError.from_reason(reason, rest)
    address, _, url = rest.partition("\t")
    return address, url


class WorkerProcess:
    def __init__(
        self,
        worker: str,
        flags: Sequence[str],
        environment: Mapping[str, str],
        log: IO[bytes] | None = None,
    ) -> None:
        self.worker, self.url = worker, ""
        self.process = subprocess.Popen(
            [*WORKER_COMMAND, worker, "--supervised", *flags],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            env=environment,
            start_new_session=True,  # Ctrl-C is for the application, which then closes us.
        )
        assert self.process.stdin
        forks.keep_from_children(self.process.stdin)

    def await_address(self) -> str:
        assert self.process.stdout
        address, self.url = addresses_in(self.process.stdout.readline())
        if address:
            return address
        raise WorkerUnavailableError(
            f"the {self.worker} worker exited with status {self.process.wait()} as it started; "
            f"'outboard serve {self.worker} --no-token' shows its log"
        )

    def has_ended(self) -> bool:
        return self.process.poll() is not None

    def request_stop(self) -> None:
        self.process.terminate()

    def await_stop(self) -> None:
        try:
            self.process.communicate(timeout=STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()


def stop_all(workers: Sequence[Supervised]) -> None:
    for each in workers:
        each.request_stop()
    for each in workers:
        each.await_stop()


class OwnedWorkers:
    """Workers that serve one client, and stop with it."""

    def __init__(self, folder: str | None = None) -> None:
        self.endpoints: dict[str, Endpoint] = {}
        self._started: list[Supervised] = []
        self.stop = weakref.finalize(self, _clean_up, self._started, folder, os.getpid())
        forks.in_child(self, OwnedWorkers._disown)

    def await_ready(self) -> None:
        with self._stopping_on_failure():
            for each in self._started:
                each.await_address()

    def _disown(self) -> None:
        self._started = []  # Their reports are for the parent to read.

    @contextmanager
    def _stopping_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.stop()
            raise


class LocalWorkers(OwnedWorkers):
    """Processes that listen on sockets in a folder that only this user can enter."""

    def __init__(self, workers: Sequence[str], flags: Sequence[str]) -> None:
        check_names(workers)
        super().__init__(folder := _socket_folder())
        environment = private_environment()
        with local_log() as log:
            for name in dict.fromkeys(workers):
                self.endpoints[name] = Endpoint(f"unix:{folder}/{name}.sock")
                listen = ["--listen", self.endpoints[name].address, *flags]
                listen.append(f"--port-offset={len(self._started)}")
                self._started.append(WorkerProcess(name, listen, environment, log))


def without(prefixes: tuple[str, ...], environment: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if not name.startswith(prefixes)}


def with_hub(environment: Mapping[str, str]) -> dict[str, str]:
    """Workers on the user's own machine may reach the hub, unless OUTBOARD_HUB says not."""
    return {"OUTBOARD_HUB": "1", **environment}


def private_environment() -> dict[str, str]:
    """For a client's own workers, which must not publish into the store of a deployment."""
    environment = with_hub(without(_NETWORK_SETTINGS, os.environ))
    environment.pop("OUTBOARD_STORE", None)
    return environment


def local_log() -> IO[bytes]:
    return open(os.getenv("OUTBOARD_LOCAL_LOG") or os.devnull, "ab")  # noqa: PTH123


def _socket_folder() -> str:
    # A socket's whole path must fit in about 100 bytes, and gRPC reads it as a list of URIs.
    usable = re.fullmatch(r"[\w./-]{1,63}", tempfile.gettempdir(), re.ASCII)
    return tempfile.mkdtemp(prefix="outboard-", dir=None if usable else "/tmp")


def _clean_up(started: list[Supervised], folder: str | None, owner: int) -> None:
    if os.getpid() == owner:  # A forked child that exits must leave its parent's workers alone.
        stop_all(started)
        if folder:
            shutil.rmtree(folder, ignore_errors=True)
