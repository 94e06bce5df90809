"""Published models' share of the memory, and the eviction that keeps them to it."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias
from weakref import WeakKeyDictionary

from outboard_workers.core.front.budget import MemoryBudget
from outboard_workers.serving.front.deployment import Deployment
from outboard_workers.serving.front.model import Model
from outboard_workers.serving.front.sources import StoredFiles, Version
from outboard_workers.serving.front.stored import Stored

log = logging.getLogger(__name__)

_MEASURE_SECONDS = 5.0
#: By then an idle instance has given back what its requests used.
_SETTLE_SECONDS = 10.0
_STOP_SECONDS = 1.0
#: A version with a call this recently does not make way for a lease or a job.
_UNUSED_SECONDS = 60.0

_Loaded: TypeAlias = tuple[Model, str, Deployment]


class ModelCache:
    """Every loaded version counts against it. Only the store's can leave, as they can come back."""

    def __init__(
        self,
        limit: int,
        budget: MemoryBudget,
        models: Callable[[], Sequence[Model]],
        stored: Stored,
    ) -> None:
        # With no limit of its own, a worker may share the machine with the other three.
        self.limit = limit or budget.assigned // 2 or budget.usage.limit // 4
        self._budget = budget
        self._models = models
        self._stored = stored
        self._lock = threading.RLock()
        #: Bytes, and when they were measured.
        self._measured: WeakKeyDictionary[Deployment, tuple[int, float]] = WeakKeyDictionary()
        budget.reclaimers.append(self._give_back)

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

        That is only a favour, so it also leaves leases, jobs and other programs their memory.
        """
        sizes = [self.bytes_of(each) for _, _, each in self._loaded()]
        usage = self._budget.usage
        free = min(self.limit - sum(sizes), usage.limit * 3 // 4 - usage.used)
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
            # The last one stays, or a model larger than the limit would load for each call.
            evicted = self._evict(stored if version else stored[:-1], excess)
        _await_stop(evicted)

    def _give_back(self, lacking: int) -> None:
        """For the worker's budget, which would otherwise end a process."""
        with self._lock:
            unused = [
                each
                for each in sorted(self._loaded(), key=lambda each: each[2].used_at)
                if each[2].origin.stored and each[2].used_at < time.time() - _UNUSED_SECONDS
            ]
            evicted = [] if self._stored.problem else self._evict(unused, lacking)
        _await_stop(evicted)

    def _evict(self, candidates: Sequence[_Loaded], excess: int) -> list[Deployment]:
        evicted = []
        for model, key, deployment in candidates:
            if excess <= 0:
                break
            size = self.bytes_of(deployment)
            if deployment.idle and model.evict(key, deployment):
                log.info("version %s of %r leaves memory until its next call", key, model.name)
                excess -= size
                evicted.append(deployment)
        return evicted

    def _loaded(self) -> Iterator[_Loaded]:
        for model in self._models():
            for key, deployment in model.serving.items():
                yield model, key, deployment


def weight_bytes(version: Version) -> int:
    """The least that it can take, before it has been measured."""
    size = version.files.provenance.size_bytes if isinstance(version.files, StoredFiles) else 0
    return size * version.config.settings.instances


def _await_stop(evicted: Sequence[Deployment]) -> None:
    for deployment in evicted:
        deployment.stopped.wait(_STOP_SECONDS)
