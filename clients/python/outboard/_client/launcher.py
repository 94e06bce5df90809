"""Starts workers as child processes that cannot outlive this one."""

import os
import shutil
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import IO

from outboard import wire
from outboard._client.connection import Endpoint
from outboard.errors import (
    InvalidArgumentError,
    OutboardError,
    WorkerUnavailableError,
)

# -P keeps the current folder off the path, where a stray torch/ would shadow the real one.
WORKER_COMMAND = (sys.executable, "-P", "-m", "outboard_workers")

_STOP_SECONDS = 10
# These describe a network listener, which a worker on a private socket is not.
_NETWORK_SETTINGS = ("OUTBOARD_TLS", "OUTBOARD_TOKEN", "OUTBOARD_ADVERTISE")


def check_names(workers: Iterable[str]) -> None:
    for worker in workers:
        if worker not in wire.WORKERS:
            raise InvalidArgumentError(
                f"there is no worker called {worker!r}; the workers are {', '.join(wire.WORKERS)}"
            )


class WorkerProcess:
    """A supervised worker. It writes one line, ``OK ADDRESS`` or ``REASON message``, to its
    standard output, and stops when its standard input closes.
    """

    def __init__(
        self,
        worker: str,
        flags: Sequence[str],
        environment: Mapping[str, str],
        log: IO[bytes] | None = None,
    ) -> None:
        self.worker = worker
        self.process = subprocess.Popen(
            [*WORKER_COMMAND, worker, "--supervised", *flags],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            env=environment,
            start_new_session=True,  # Ctrl-C is for the application, which then closes us.
        )

    def await_address(self) -> str:
        assert self.process.stdout
        reason, _, rest = self.process.stdout.readline().decode().strip().partition(" ")
        if reason == "OK":
            return rest
        if reason:
            raise OutboardError.from_reason(reason, rest)
        raise WorkerUnavailableError(
            f"the {self.worker} worker exited with status {self.process.wait()} as it started; "
            f"'outboard serve {self.worker} --no-token' shows its log"
        )


def stop_all(processes: Sequence[WorkerProcess]) -> None:
    for each in processes:
        each.process.terminate()
    for each in processes:
        try:
            each.process.communicate(timeout=_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            each.process.kill()
            each.process.wait()


class LocalWorkers:
    """Workers that listen on sockets in a folder that only this user can enter."""

    def __init__(self, workers: Sequence[str], flags: Sequence[str]) -> None:
        check_names(workers)
        folder = _socket_folder()
        environment = {k: v for k, v in os.environ.items() if not k.startswith(_NETWORK_SETTINGS)}
        self.endpoints = {name: Endpoint(f"unix:{folder}/{name}.sock") for name in workers}
        self._processes: list[WorkerProcess] = []
        self.stop = weakref.finalize(self, _clean_up, self._processes, folder, os.getpid())
        with open(os.getenv("OUTBOARD_LOCAL_LOG") or os.devnull, "ab") as log:  # noqa: PTH123
            for name, endpoint in self.endpoints.items():
                listen = ["--listen", endpoint.address, *flags]
                self._processes.append(WorkerProcess(name, listen, environment, log))

    def await_ready(self) -> None:
        try:
            for process in self._processes:
                process.await_address()
        except BaseException:
            self.stop()
            raise


def _socket_folder() -> str:
    # A socket's whole path must fit in about 100 bytes.
    short_enough = len(os.fsencode(tempfile.gettempdir())) < 64
    return tempfile.mkdtemp(prefix="outboard-", dir=None if short_enough else "/tmp")


def _clean_up(processes: list[WorkerProcess], folder: str, owner: int) -> None:
    if os.getpid() == owner:  # A forked child that exits must leave its parent's workers alone.
        stop_all(processes)
        shutil.rmtree(folder, ignore_errors=True)
