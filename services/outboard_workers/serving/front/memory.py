"""The memory budget of published models, and the eviction that keeps them to it."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from weakref import WeakKeyDictionary

import psutil

from outboard_workers.serving.front.deployment import Deployment
from outboard_workers.serving.front.model import Model
from outboard_workers.serving.front.sources import StoredFiles, Version
from outboard_workers.serving.front.stored import Stored

log = logging.getLogger(__name__)

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_MEASURE_SECONDS = 5.0
#: By then an idle instance has given back what its requests used.
_SETTLE_SECONDS = 10.0
_STOP_SECONDS = 1.0


class Budget:
    """Every loaded version counts against it. Only the store's can leave, as they can come back."""

    def __init__(self, limit: int, models: Callable[[], Sequence[Model]], stored: Stored) -> None:
        self.limit = limit or _default_limit()
        self._models = models
        self._stored = stored
        self._lock = threading.RLock()
        #: Bytes, and when they were measured.
        self._measured: WeakKeyDictionary[Deployment, tuple[int, float]] = WeakKeyDictionary()

    def bytes_of(self, deployment: Deployment) -> int:
        with self._lock:
            size, at = self._measured.get(deployment, (0, 0.0))
            may_differ = at < deployment.used_at + _SETTLE_SECONDS
            if not at or (may_differ and time.time() > at + _MEASURE_SECONDS):
                size = deployment.private_bytes()
                self._measured[deployment] = size, time.time()
            return size

    def spare(self) -> int:
        """The bytes of weights that may be loaded ahead of any call.

        That is only a favour, so it also leaves the machine's other users their memory.
        """
        sizes = [self.bytes_of(each) for _, _, each in self._loaded()]
        memory = psutil.virtual_memory()
        free = min(self.limit - sum(sizes), int(memory.available - memory.total // 4))
        # A process takes some for itself, and a runtime may keep the weights in two forms.
        return (free - min(sizes, default=0)) // 2

    def make_room(self, version: Version | None = None) -> None:
        """Evict the least recently used, until all fit with this version, or none can leave."""
        with self._lock:
            loaded = sorted(self._loaded(), key=lambda each: each[2].used_at)
            stored = [each for each in loaded if each[2].origin.stored]
            if not stored or self._stored.problem:  # Nothing could come back.
                return
            excess = sum(self.bytes_of(each) for _, _, each in loaded) - self.limit
            excess += weight_bytes(version) if version else 0
            evicted = []
            # The last one stays, or a model larger than the budget would load for each call.
            for model, key, deployment in stored if version else stored[:-1]:
                if excess <= 0:
                    break
                size = self.bytes_of(deployment)
                if deployment.idle and model.evict(key, deployment):
                    log.info("version %s of %r leaves memory until its next call", key, model.name)
                    excess -= size
                    evicted.append(deployment)
        for deployment in evicted:
            deployment.stopped.wait(_STOP_SECONDS)

    def _loaded(self) -> Iterator[tuple[Model, str, Deployment]]:
        for model in self._models():
            for key, deployment in model.serving.items():
                yield model, key, deployment


def weight_bytes(version: Version) -> int:
    """The least that it can take, before it has been measured."""
    size = version.files.provenance.size_bytes if isinstance(version.files, StoredFiles) else 0
    return size * version.config.settings.instances


def _default_limit() -> int:
    """Half of a container's, or a quarter of a machine's, where all four workers may run."""
    machine = int(psutil.virtual_memory().total)
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # "max" is no limit.
            if (limit := int(Path(path).read_text())) < machine:
                return limit // 2
    return machine // 4
