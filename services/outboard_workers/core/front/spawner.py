"""The front's side of the fork server, which it starts, asks for processes, and restarts."""

import logging
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from outboard.errors import WorkerUnavailableError
from outboard_workers.core.common import cpus, logs
from outboard_workers.core.common.secret_variables import runtime_environment
from outboard_workers.core.spec import WorkerSpec

log = logging.getLogger(__name__)

_RESTART_PAUSE_SECONDS = 1.0


class Spawner:
    def __init__(
        self,
        spec: WorkerSpec,
        variables: Mapping[str, str],
        scratch: Path,
        on_change: Callable[[], None],
    ) -> None:
        self._spec = spec
        self._variables = variables
        self._scratch = scratch
        self._on_change = on_change
        self._control: socket.socket | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        self._stopped = threading.Event()

    @property
    def ready(self) -> bool:
        return self._control is not None

    def start(self) -> None:
        """Returns once the framework has been imported."""
        self._launch()
        threading.Thread(target=self._keep_running, name="fork-server", daemon=True).start()

    def stop(self) -> None:
        with self._lock:
            self._stopped.set()
        if self._process:
            self._process.kill()
            self._process.wait()

    def fork(self, descriptors: Sequence[int]) -> None:
        """Ask for a process that owns a socket, a buffer and a lifeline."""
        with self._lock:
            try:
                if not self._control:
                    raise BrokenPipeError
                socket.send_fds(self._control, [b"F"], descriptors)
            except OSError:
                raise WorkerUnavailableError("the worker is starting its runtime") from None

    def _launch(self) -> None:
        ours, theirs = socket.socketpair()
        environment = runtime_environment()
        defaults = {**cpus.thread_variables(), **self._spec.environment}
        # Or the hub's client would find the token's usual file by itself.
        environment |= {"HF_HOME": str(self._scratch / "huggingface"), "HF_HUB_OFFLINE": "1"}
        command = [sys.executable, "-P", "-m", "outboard_workers.core.runtime.forkserver"]
        records, other_output = logs.runtime_output()
        with theirs, self._lock:
            if self._stopped.is_set():
                return
            self._process = subprocess.Popen(
                [*command, self._spec.name, str(theirs.fileno()), self._scratch],
                stdin=subprocess.PIPE,  # Its lifeline.
                stdout=records,
                stderr=other_output,
                pass_fds=[theirs.fileno()],
                env={**defaults, **environment, **self._variables},
                start_new_session=True,
            )
        with ours.makefile(errors="replace") as replies:
            report = replies.readline().strip()
        if report != "OK":
            ours.close()
            status = self._reap()
            raise WorkerUnavailableError(
                f"the {self._spec.name} runtime did not start: {report or f'exit status {status}'}"
            )
        self._control = ours
        self._on_change()

    def _reap(self) -> int:
        assert self._process
        assert self._process.stdin
        if os.getpid() == 1:
            _reap_orphans(until=self._process.pid)
        status = self._process.wait()
        self._process.stdin.close()
        return status

    def _keep_running(self) -> None:
        while True:
            status = self._reap()
            with self._lock:
                if self._control:
                    self._control.close()
                self._control = None
            if self._stopped.is_set():
                return
            self._on_change()
            log.error("the fork server ended with status %d; open leases are unaffected", status)
            try:
                self._launch()
            except WorkerUnavailableError as error:
                log.error("%s", error)
                self._stopped.wait(_RESTART_PAUSE_SECONDS)


def _reap_orphans(until: int) -> None:
    """A container's first process inherits the runtime processes of a fork server that died."""
    with suppress(ChildProcessError):
        while (ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)) and ended.si_pid != until:
            os.waitpid(ended.si_pid, 0)
