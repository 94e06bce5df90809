"""One version of a published model: its instances, kept alive until it is retired."""

import logging
import shutil
import threading
import time
from collections.abc import Hashable
from contextlib import suppress

from outboard.errors import OutboardError
from outboard_workers.core.common.scratch import Backup
from outboard_workers.core.front.calls import explain
from outboard_workers.serving.front.instance import Instance, VersionSpec
from outboard_workers.serving.front.scheduler import RetiredError, Scheduler
from outboard_workers.serving.front.statistics import Statistics

log = logging.getLogger(__name__)

_WATCH_SECONDS = 0.2
_REST_AFTER_SECONDS = 5.0
_FIRST_PAUSE_SECONDS = 0.5
_LONGEST_PAUSE_SECONDS = 60.0


class Deployment:
    """Made ready, or not at all. It owns its spec's folder."""

    def __init__(self, spec: VersionSpec, origin: Hashable = None) -> None:
        self.spec = spec
        #: What the files were when they were copied.
        self.origin = origin
        self.statistics = Statistics()
        #: Why an instance last ended, or could not restart.
        self.trouble = ""
        self._title = f"version {spec.version} of {spec.name!r}"
        self.scheduler = Scheduler(self._title, spec.settings, self.statistics)
        self._retired = threading.Event()
        self._lock = threading.Lock()
        self._instances: dict[int, Instance] = {}
        self._warm: set[int] = set()
        self._backup = Backup(spec.folder)
        try:
            for slot in range(spec.settings.instances):
                self._start(slot)
        except BaseException:
            self.stop()
            raise
        for slot in self._instances:
            threading.Thread(target=self._keep, args=(slot,), name="keeper", daemon=True).start()

    @property
    def ready(self) -> bool:
        instances = (self._instances.get(slot) for slot in list(self._warm))
        return any(each and not each.process.failure for each in instances)

    def physical_bytes(self) -> int:
        return sum(each.process.physical_bytes() for each in list(self._instances.values()))

    def retire(self) -> None:
        """Finish the requests already taken, for as long as the worker lets a call run on."""
        self.scheduler.retire()
        give_up_at = time.monotonic() + self.spec.host.call_grace
        while not self.scheduler.drained and time.monotonic() < give_up_at:
            time.sleep(0.01)
        self.stop()

    def stop(self) -> None:
        self.scheduler.retire()
        with self._lock:
            self._retired.set()
            instances, self._instances = self._instances, {}
        for instance in instances.values():
            instance.stop()
            self.scheduler.remove(instance)
        self._backup.close()
        shutil.rmtree(self.spec.folder, ignore_errors=True)

    def _start(self, slot: int) -> None:
        instance = Instance(self.spec)
        try:
            with self._lock:
                if self._retired.is_set():
                    raise RetiredError(f"{self._title} was unloaded")
                self._instances[slot] = instance
            self._backup.restore()
            self.signature = instance.load()
        except BaseException:
            instance.stop()
            raise
        self.scheduler.add(instance)
        self._warm.add(slot)

    def _keep(self, slot: int) -> None:
        """Restart one instance whenever it ends, ever more slowly if it does not last."""
        pause = _FIRST_PAUSE_SECONDS
        while True:
            started = time.monotonic()
            self._watch(slot)
            if time.monotonic() - started > _LONGEST_PAUSE_SECONDS:
                pause = _FIRST_PAUSE_SECONDS
            while slot not in self._warm:
                if self._retired.is_set():
                    return
                log.warning("%s restarts in %g s: %s", self._title, pause, self.trouble)
                if not self._retired.wait(pause):
                    try:
                        self._start(slot)
                    except Exception as error:
                        self.trouble = explain(error).message
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def _watch(self, slot: int) -> None:
        """Returns when the instance has ended."""
        if instance := self._instances.get(slot):
            while not (failure := instance.process.failure):
                self._retired.wait(_WATCH_SECONDS)
                instance.process.check()
                used_at = instance.used_at
                if used_at and time.monotonic() > used_at + _REST_AFTER_SECONDS:
                    with self.scheduler.borrow(instance) as idle, suppress(OutboardError):
                        if idle:
                            instance.rest()
            self.trouble = failure.message
            self.scheduler.remove(instance)
        self._warm.discard(slot)
