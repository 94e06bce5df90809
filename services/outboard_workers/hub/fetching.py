"""Turns a name on the hub into files in the cache.

Each download is a process of its own. The hub's client then costs the front no memory and no turns
at the GIL, and can be stopped wherever it is.
"""

import json
import logging
import os
import shutil
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from outboard.errors import HubUnavailableError, OutboardError, PermissionDeniedError
from outboard.wire.pretrained import HubName
from outboard_workers.core.common.pretrained import SOURCE_FILE
from outboard_workers.core.common.secret_variables import hub_environment
from outboard_workers.core.front.calls import CallerLeftError, explain

log = logging.getLogger(__name__)

#: Further downloads wait.
_PROCESSES = 8
_REPORT_SECONDS = 0.2
#: The time that a cancelled download has to delete its unfinished file.
_STOP_SECONDS = 2.0


class Progress(NamedTuple):
    #: "hf:NAME@COMMIT".
    source: str
    done_bytes: int
    total_bytes: int


@dataclass(frozen=True)
class Snapshot:
    """The files that a model needs, at one commit."""

    #: "hf:NAME@COMMIT".
    source: str
    #: Where each is in the cache, by its path in the model's folder. They must not be changed.
    files: Mapping[str, Path]

    def copy_to(self, folder: Path) -> None:
        """The copy outlasts the cache, and has no path to it, as the token's file lies there."""
        for relative, cached in self.files.items():
            (copy := folder / relative).parent.mkdir(parents=True, exist_ok=True)
            try:
                os.link(cached.resolve(), copy)
            except OSError:  # The cache is on another file system, or is another user's.
                shutil.copyfile(cached, copy)
        (folder / SOURCE_FILE).write_text(f"{self.source}\n")


class Hub:
    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._lock = threading.Lock()
        self._slots = threading.Semaphore(_PROCESSES)
        self._downloads: dict[HubName, _Download] = {}
        #: By their sources. A commit never changes, so the hub is not asked about one again.
        self._fetched: dict[str, Snapshot] = {}

    def fetch(self, name: str, wanted: Callable[[], bool] = lambda: True) -> Snapshot:
        """Download "hf:NAME[@REVISION]", unless it is cached, for as long as it is ``wanted``."""
        *_, progress = self.watch(name, wanted)
        return self._fetched[progress.source]

    def watch(self, name: str, wanted: Callable[[], bool]) -> Iterator[Progress]:
        """Like ``fetch``, with a report for each advance, and at least one."""
        parsed = HubName.parse(name)
        if not self._enabled:
            raise PermissionDeniedError(
                f"this worker may not download {name}; start the PyTorch worker with --hub, or "
                "send the model's folder"
            )
        if (known := self._fetched.get(str(parsed))) and all(
            map(Path.exists, known.files.values())
        ):
            yield Progress(known.source, 0, 0)
            return
        with self._joined(parsed) as download:
            reported = None
            while not download.ended.wait(_REPORT_SECONDS):
                if not wanted():
                    raise CallerLeftError(f"the caller left while {name} was downloading")
                if (progress := download.progress) and progress != reported:
                    yield (reported := progress)
        if isinstance(outcome := download.outcome, OutboardError):
            raise outcome.copy()
        self._fetched[outcome.source] = outcome
        total = download.progress.total_bytes if download.progress else 0
        yield Progress(outcome.source, total, total)

    def close(self) -> None:
        with self._lock:
            for download in self._downloads.values():
                download.cancel()

    @contextmanager
    def _joined(self, name: HubName) -> Iterator["_Download"]:
        """Callers share a name's download, which stops when the last one leaves."""
        with self._lock:
            if not (download := self._downloads.get(name)) or download.ended.is_set():
                download = self._downloads[name] = _Download(name, self._slots)
            download.callers += 1
        try:
            yield download
        finally:
            with self._lock:
                download.callers -= 1
                if not download.callers:
                    download.cancel()
                    if self._downloads.get(name) is download:
                        del self._downloads[name]


class _Download:
    """The front's side of ``outboard_workers.hub.download``."""

    def __init__(self, name: HubName, slots: threading.Semaphore) -> None:
        self.callers = 0
        self.progress: Progress | None = None
        self.outcome: Snapshot | OutboardError = HubUnavailableError(
            f"the download of {name} ended early; try again"
        )
        self.ended = threading.Event()
        self._name = name
        self._lock = threading.Lock()
        self._cancelled = False
        self._process: subprocess.Popen[bytes] | None = None
        threading.Thread(target=self._run, args=(slots,), name="hub", daemon=True).start()

    def cancel(self) -> None:
        with self._lock:
            self._cancelled = True
            if self._process and not self.ended.is_set():
                self._process.terminate()
                killer = threading.Timer(_STOP_SECONDS, self._process.kill)
                killer.daemon = True
                killer.start()

    def _run(self, slots: threading.Semaphore) -> None:
        command = [sys.executable, "-P", "-m", "outboard_workers.hub.download", str(self._name)]
        try:
            with slots:
                with self._lock:
                    if self._cancelled:
                        return
                    self._process = process = subprocess.Popen(
                        command,
                        stdin=subprocess.PIPE,  # Its lifeline.
                        stdout=subprocess.PIPE,
                        env=hub_environment(),
                        start_new_session=True,
                    )
                with process:
                    for line in process.stdout or ():
                        self._hear(line)
        except Exception as error:
            self.outcome = explain(error)
        finally:
            self.ended.set()

    def _hear(self, line: bytes) -> None:
        match json.loads(line):
            case {"progress": [source, done, total]}:
                if total and not self.progress:
                    log.info("downloading %s, %d bytes", source, total)
                self.progress = Progress(source, done, total)
            case {"warning": text}:
                log.warning("%s", text)
            case {"source": source, "files": files}:
                self.outcome = Snapshot(source, {name: Path(at) for name, at in files.items()})
            case {"reason": reason, "message": message}:
                self.outcome = OutboardError.from_reason(reason, message, {})
