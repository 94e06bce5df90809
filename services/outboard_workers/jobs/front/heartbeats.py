"""How replicas know that each other are alive, and how far their jobs have come.

A replica that has claims writes a numbered heartbeat, one for all its jobs. Others list the numbers
and time the silence themselves, so no two clocks need agree. A wrong verdict is safe: it costs the
steps since the last checkpoint, and the evicted member can commit nothing.
"""

import logging
import secrets
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress

from google.protobuf.message import DecodeError

from outboard.errors import OutboardError
from outboard.pytorch.v1.jobs_pb2 import JobStatus
from outboard_workers.jobs.record_pb2 import Claim, Heartbeat
from outboard_workers.store.catalog import ABANDONED_AFTER_SECONDS
from outboard_workers.store.objects import Objects

log = logging.getLogger(__name__)

BEATS_IN_TIMEOUT = 4
#: However many are watching, the store is asked for other replicas' progress no more often.
_SHARED_SECONDS = 0.5


class Heartbeats:
    def __init__(self, objects: Objects, folder: str, timeout: float) -> None:
        self.replica = secrets.token_hex(8)
        self.timeout = timeout
        self.interval = timeout / BEATS_IN_TIMEOUT
        self._objects = objects
        self._folder = f"{folder}/heartbeats"
        self._lock = threading.Lock()
        self._numbers: dict[str, int] = {}
        self._listed_at = float("-inf")
        self._read: dict[str, tuple[int, Heartbeat]] = {}
        #: For each replica, its last number, and for how long that has been seen to stand.
        self._silences: dict[str, tuple[int, float]] = {}
        self._timed_at = 0.0

    def beat_until(self, closed: threading.Event, current: Callable[[], Heartbeat]) -> None:
        written: list[str] = []
        number, due = 0, time.monotonic()
        while not closed.wait(due - time.monotonic()):
            due = time.monotonic() + self.interval
            with suppress(OutboardError):  # The scheduler says when the store is down.
                if (heartbeat := current()).progress:
                    number += 1
                    written.append(f"{self._folder}/{self.replica}.{number}")
                    self._objects.create(written[-1], heartbeat.SerializeToString(), durable=False)
                # A reader may just have listed the one before.
                old = written[:-2] if heartbeat.progress else written[:]
                self._objects.delete(old)
                del written[: len(old)]
        with suppress(OutboardError):
            self._objects.delete(written)

    def lapsed(self, claims: Collection[Claim]) -> set[str]:
        """The ids of those whose replicas are silent. Call it at every interval, with all."""
        others = [claim for claim in claims if claim.replica != self.replica]
        numbers = self._list(0) if others else {}
        now = time.monotonic()
        # While this replica was frozen, or the store hung, the others may not have been silent.
        passed, self._timed_at = min(now - self._timed_at, 1.25 * self.interval), now
        before, self._silences = self._silences, {}
        for replica in {claim.replica for claim in others}:
            last, silence = before.get(replica, (-1, 0.0))
            number = numbers.get(replica, 0)
            self._silences[replica] = (number, silence + passed if number == last else 0.0)
        return {c.id for c in others if self._silences[c.replica][1] >= 0.99 * c.timeout_seconds}

    def forget_silences(self) -> None:
        """After the store has failed, when others could not have written either."""
        self._silences = {}

    def progress_of(self, claims: Collection[Claim]) -> Iterator[JobStatus]:
        """That of other replicas' members, as far as they have told."""
        for claim in claims:
            if claim.joined and claim.replica != self.replica:
                heartbeat = self._latest(claim.replica)
                if claim.id in heartbeat.progress:
                    yield heartbeat.progress[claim.id]

    def sweep(self, abandoned_after: float = ABANDONED_AFTER_SECONDS) -> None:
        old = time.time() - abandoned_after
        written = self._objects.list(self._folder)
        self._objects.delete([f"{self._folder}/{name}" for name, at in written.items() if at < old])

    def _latest(self, replica: str) -> Heartbeat:
        number = self._list(_SHARED_SECONDS).get(replica, 0)
        known, heartbeat = self._read.get(replica) or (0, Heartbeat())
        if number > known and (content := self._objects.read(f"{self._folder}/{replica}.{number}")):
            with suppress(DecodeError):  # It is not synced, so a power cut may have left anything.
                self._read[replica] = (number, heartbeat := Heartbeat.FromString(content))
        return heartbeat

    def _list(self, max_age: float) -> dict[str, int]:
        if (now := time.monotonic()) >= self._listed_at + max_age:
            numbers: dict[str, int] = {}
            for name in self._objects.list(self._folder):
                replica, _, number = name.partition(".")
                if number.isdecimal():
                    numbers[replica] = max(numbers.get(replica, 0), int(number))
            with self._lock:
                if now > self._listed_at:
                    self._numbers, self._listed_at = numbers, now
                    self._read = {r: each for r, each in self._read.copy().items() if r in numbers}
        return self._numbers
