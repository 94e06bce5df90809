"""Keeps the workers of ``outboard up`` running, each at the address that it first had."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, NoReturn
from urllib.parse import urlsplit

from outboard._client.launch import discovery
from outboard._client.launch.launcher import Supervised, stop_all
from outboard._client.transport.connection import Endpoint
from outboard.errors import OutboardError, WorkerNotInstalledError

_POLL_SECONDS = 0.2
#: The pause before a restart doubles for as long as the worker does not outlast the longest.
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.5, 30.0


class Ports(NamedTuple):
    grpc: int
    #: Zero without HTTP.
    http: int


@dataclass
class _Restarts:
    ports: Ports
    announcement: discovery.Announcement
    started_at: float
    pause: float = 0.0
    #: Set while the worker is down.
    due_at: float | None = None

    def schedule(self) -> None:
        now = time.monotonic()
        if now > self.started_at + _LONGEST_PAUSE_SECONDS:
            self.pause = 0.0
        self.pause = min(max(2 * self.pause, _FIRST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS)
        self.due_at = now + self.pause


class Supervisor:
    def __init__(
        self,
        launch: Callable[[str, Ports | None], Supervised],
        token: str | None,
        has_teams: bool,
        warn: Callable[[str], None],
    ) -> None:
        """``launch`` starts a worker: for the first time, or again on the ports that it had."""
        self._launch = launch
        self._token = token
        self._has_teams = has_teams
        self._warn = warn
        self._workers: dict[str, Supervised] = {}
        self._restarts: dict[str, _Restarts] = {}

    def start(self, names: Sequence[str], optional: bool) -> dict[Supervised, str]:
        """Each worker that runs, with its address. If they are optional, one installed will do."""
        missing: list[WorkerNotInstalledError] = []

        @contextmanager
        def passing_over_missing() -> Iterator[None]:
            try:
                yield
            except WorkerNotInstalledError as error:
                missing.append(error)
                if not optional or len(missing) == len(names):
                    raise
                self._warn(error.message)

        for name in names:
            with passing_over_missing():
                self._workers[name] = self._launch(name, None)
        running = {}
        for each in self._workers.values():
            with passing_over_missing():
                running[each] = each.await_address()
        discovery.forget_crashes()
        for each, address in running.items():
            ports = Ports(int(address.rpartition(":")[2]), urlsplit(each.url).port or 0)
            endpoint = Endpoint(address, self._token)
            announcement = discovery.Announcement(each.worker, endpoint, self._has_teams)
            self._restarts[each.worker] = _Restarts(ports, announcement, time.monotonic())
            announcement.publish()
        return running

    def keep_running(self) -> NoReturn:
        while True:
            time.sleep(_POLL_SECONDS)
            for name, restarts in self._restarts.items():
                if restarts.due_at is None and self._workers[name].has_ended():
                    self._workers.pop(name).await_stop()
                    restarts.schedule()
                    self._warn(
                        f"the {name} worker has stopped; it restarts in {restarts.pause:g} s"
                    )
                elif restarts.due_at is not None and time.monotonic() >= restarts.due_at:
                    self._restart(name, restarts)

    def close(self) -> None:
        for restarts in self._restarts.values():
            restarts.announcement.close()
        stop_all(list(self._workers.values()))

    def _restart(self, name: str, restarts: _Restarts) -> None:
        try:
            self._workers[name] = self._launch(name, restarts.ports)
            self._workers[name].await_address()
        except (OutboardError, OSError) as error:
            restarts.announcement.withdraw()  # Something else may have taken the port.
            if failed := self._workers.pop(name, None):
                stop_all([failed])
            restarts.started_at = time.monotonic()
            restarts.schedule()
            self._warn(f"{error}; the {name} worker is tried again in {restarts.pause:g} s")
        else:
            restarts.started_at, restarts.due_at = time.monotonic(), None
            restarts.announcement.publish()
            self._warn(f"the {name} worker is back; its clients need new leases")
