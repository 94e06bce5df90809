"""One version of a published model: its instances, kept alive until it is retired."""

import logging
import shutil
import threading
import time
from contextlib import suppress

from outboard.errors import OutboardError
from outboard_workers.core.common.internal_pb2 import OpenModelResponse
from outboard_workers.core.common.scratch import Backup
from outboard_workers.core.front.calls import explain
from outboard_workers.serving.front.instance import Instance, VersionSpec
from outboard_workers.serving.front.scheduler import RetiredError, Scheduler
from outboard_workers.serving.front.sources import Version
from outboard_workers.serving.front.statistics import Statistics
from outboard_workers.serving.front.validation import Signature

log = logging.getLogger(__name__)

_WATCH_SECONDS = 0.2
_FIRST_PAUSE_SECONDS = 0.5
_LONGEST_PAUSE_SECONDS = 60.0


class Deployment:
    """Made ready, or not at all. It owns its spec's folder."""

    def __init__(self, spec: VersionSpec, origin: Version) -> None:
        self.spec = spec
        #: What it was made from.
        self.origin = origin
        self.statistics = Statistics()
        #: Why an instance last ended, or could not restart.
        self.trouble = ""
        #: When it last became the live version, on the monotonic clock.
        self.live_since = 0.0
        self._title = f"version {spec.version} of {spec.name!r}"
        self.scheduler = Scheduler(self._title, spec.settings, self.statistics)
        self.warnings = [spec.config.ignored] if spec.config.ignored else []
        self.stopped = threading.Event()
        self._retired = threading.Event()
        self._lock = threading.Lock()
        self._instances: dict[int, Instance] = {}
        self._warm: set[int] = set()
        self._backup = Backup(spec.folder)
        try:
            opened = self._start(0, check_batching=True)
            for slot in range(1, spec.settings.instances):
                self._start(slot)
        except BaseException:
            self.stop()
            raise
        self.signature = Signature(opened.inputs, opened.outputs, bool(opened.batch_size))
        self.stateful = opened.stateful
        self.float_type = opened.float_type
        self.properties = dict(opened.properties)
        self.is_table = self.properties.get("task", "").startswith("table")
        if opened.batch_size and not spec.settings.max_batch_size:
            self.scheduler.max_rows = opened.batch_size
            # Requests gather while the instance is busy, so a lone caller need not wait for any.
            self.scheduler.max_wait_ns = int(spec.settings.max_wait_ms * 1e6)
        if opened.why_not_batched:
            self.warnings.append(f"requests are not batched, because {opened.why_not_batched}")
            self.scheduler.max_rows = 0
        #: When it was loaded for a caller. Zero if it was loaded ahead of any.
        self.wanted_at = time.time()
        for slot in self._instances:
            threading.Thread(target=self._keep, args=(slot,), name="keeper", daemon=True).start()

    @property
    def ready(self) -> bool:
        instances = (self._instances.get(slot) for slot in list(self._warm))
        return any(each and not each.process.failure for each in instances)

    @property
    def hub_source(self) -> str:
        return self.properties.get("source", "")

    def physical_bytes(self) -> int:
        return sum(each.process.physical_bytes() for each in list(self._instances.values()))

    def private_bytes(self) -> int:
        """What stopping it would free. The rest is the fork server's, and shared."""
        return sum(each.process.private_bytes() for each in list(self._instances.values()))

    @property
    def used_at(self) -> float:
        return max(self.wanted_at, self.statistics.last_at)

    @property
    def idle(self) -> bool:
        """It has no request, and no sequence's state."""
        forgotten_at = self.statistics.last_at + self.spec.settings.sequence_idle_seconds
        return self.scheduler.drained and not (self.stateful and time.time() < forgotten_at)

    def retire(self) -> None:
        """Finish the requests already taken. Each instance's watch ends one that hangs."""
        self.scheduler.retire()
        while not (self.scheduler.drained or self._retired.wait(0.01)):
            pass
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
        self.stopped.set()

    def _start(self, slot: int, check_batching: bool = False) -> OpenModelResponse:
        instance = Instance(self.spec, slot)
        try:
            with self._lock:
                if self._retired.is_set():
                    raise RetiredError(f"{self._title} was unloaded")
                self._instances[slot] = instance
            self._backup.restore()
            opened = instance.load(check_batching)
        except BaseException:
            instance.stop()
            raise
        self.scheduler.add(instance)
        self._warm.add(slot)
        return opened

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
                instance.check()
                if instance.needs_rest:
                    with self.scheduler.borrow(instance) as idle, suppress(OutboardError):
                        if idle:
                            instance.rest()
            self.trouble = failure.message
            self.scheduler.remove(instance)
        self._warm.discard(slot)
