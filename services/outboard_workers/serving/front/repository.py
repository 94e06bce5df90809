"""All of a worker's published models: the loop that reconciles them, and what clients ask of it."""

import logging
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from outboard import wire
from outboard.errors import (
    AlreadyExistsError,
    InvalidArgumentError,
    LimitExceededError,
    ModelNotFoundError,
    ModelNotReadyError,
    OutboardError,
)
from outboard.v1.lease_pb2 import Quota
from outboard_workers.core.common.inputs import listing
from outboard_workers.core.front import audit
from outboard_workers.core.front.calls import CallerLeftError, Waiters, pauses
from outboard_workers.core.front.identity import Identity
from outboard_workers.core.front.process import Host
from outboard_workers.core.spec import WorkerSpec
from outboard_workers.serving.front.deployment import Deployment
from outboard_workers.serving.front.engines import choose_engine
from outboard_workers.serving.front.folder import Folder
from outboard_workers.serving.front.instance import VersionSpec
from outboard_workers.serving.front.memory import ModelCache, weight_bytes
from outboard_workers.serving.front.model import Model
from outboard_workers.serving.front.reconciler import Reconciler
from outboard_workers.serving.front.settings import Config
from outboard_workers.serving.front.sources import Requests, Version
from outboard_workers.serving.front.stored import Stored
from outboard_workers.serving.front.unpacking import unpack

log = logging.getLogger(__name__)

MAX_MODELS = 1024  # Limit: Published models (LIMIT_EXCEEDED)
_MAX_NAME_LENGTH = 128  # Limit: Characters in a model's name (INVALID_ARGUMENT)
_LOADS_AT_ONCE = 4
_TICK_SECONDS = 0.5


class Repository:
    def __init__(
        self,
        folder: Folder,
        stored: Stored,
        memory: int,
        spec: WorkerSpec,
        host: Host,
        quota: Quota,
        on_change: Callable[[], None],
    ) -> None:
        self.stored = stored
        self.cache = ModelCache(memory, host.budget, self.models, stored)
        self._folder = folder
        self._spec = spec
        self._host = host
        self._quota = quota
        self._reconciler = Reconciler(host, quota)
        self._on_change = on_change
        self._lock = threading.Lock()
        self._reading_folder = threading.Lock()
        self._loaders = threading.Semaphore(_LOADS_AT_ONCE)
        self._models: dict[str, Model] = {}
        #: The threads that are changing each model, or are about to.
        self._users: Counter[str] = Counter()
        self._started = False
        self._closed = threading.Event()

    @property
    def all_ready(self) -> bool:
        return all(m.ready for m in self.models() if m.serving or m.expected_from_folder)

    @property
    def folder_failed(self) -> bool:
        """Whether the folder has models for this worker, and none of them has loaded."""
        expected = [model for model in self.models() if model.expected_from_folder]
        return any(m.failures for m in expected) and not any(m.serving for m in expected)

    def start(self, poll_seconds: float, store_poll_seconds: float) -> None:
        """Returns when every model in the folder is ready or has failed. The store's load later."""
        self.stored.start(store_poll_seconds, self._follow_store)
        try:
            self._poll(at_once=True)
        except OSError as error:
            raise InvalidArgumentError(self._unreadable(error)) from None
        for loader in self._reconcile_due():
            loader.join()
        self._started = True
        if self.folder_failed:
            log.error("the worker is not ready, as none of its folder's models has loaded")
        threading.Thread(
            target=self._run, args=(poll_seconds,), name="reconcile", daemon=True
        ).start()
        threading.Thread(target=self._keep_cache, name="model-cache", daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        self.stored.close()
        for model in self.models():
            for deployment in (*model.serving.values(), *model.retiring):
                deployment.stop()

    def models(self, seen_by: Identity | None = None) -> list[Model]:
        seen = (m for m in list(self._models.values()) if not seen_by or seen_by.sees(m.name))
        return sorted(seen, key=lambda model: model.name)

    def model(self, name: str, seen_by: Identity | None = None) -> Model:
        """Only for a caller does the error name other models: those that it may see."""
        if seen_by:
            seen_by.check_name(name, "model")
        if not (model := self._models.get(name)):
            if not self._started:
                raise ModelNotReadyError("the worker is starting", wire.TRANSIENT)
            message = f"no model {name!r} is published"
            if seen_by:
                others = listing([each.name for each in self.models(seen_by)[:20]])
                message += f"; {'this token' if seen_by.prefix else 'this worker'} has {others}"
            raise ModelNotFoundError(message)
        return model

    def wake(self, name: str, version: str, seen_by: Identity, waiters: Waiters) -> Deployment:
        """Find a version that is not in memory: on standby, or just published elsewhere."""
        self.stored.catch_up()
        model = self.model(name, seen_by)
        if not (self._started and (version or not model.live) and model.stored.order):
            return model.find(version)
        if not (model.stale or model.standby or model.turn.locked()):
            return model.find(version)
        with self.using(name) as model:
            for pause in pauses():
                if model.turn.acquire(timeout=pause):
                    break
                if not waiters.present():
                    raise CallerLeftError("the caller left while the model was loading")
            try:
                if model.stale:
                    self._reconciler.reconcile(model)
                if (key := version or next(iter(model.served), "")) in model.standby:
                    self._load_standby(model, key)
                return model.find(version)
            finally:
                model.turn.release()

    def choose_engine(self, name: str, folder: Path, config: Config) -> None:
        """For a version that has no number yet."""
        choose_engine(VersionSpec(name, 0, folder, config, self._host, self._quota))

    @contextmanager
    def preparing(self, model: Model, number: int, version: Version) -> Iterator[Deployment]:
        """Load a version, which serves only if the store makes it live during the block."""
        if (loaded := model.served.get(str(number))) and loaded.origin == version:
            yield loaded
            return
        self.cache.make_room(version)
        model.prepared = loaded = self._reconciler.prepare(model.name, number, version)
        try:
            yield loaded
        finally:
            with model.turn:
                unused, model.prepared = model.prepared, None
            if unused:
                unused.stop()

    def settle(self, model: Model, live: int | None = None) -> None:
        """Serve what this replica has just written to the store."""
        self.stored.follow()
        with self._changing(model.name):
            if live in (before := model.requests).unloaded or (
                live is not None and live not in model.stored.versions
            ):
                unloaded = before.unloaded - {live}
                model.requests = replace(before, unloaded=unloaded, all_unloaded=False)
            self._reconciler.reconcile(model, load=None if live is None else str(live))
        self.cache.make_room()

    def load(
        self, name: str, triton_config: str, files: Mapping[str, bytes], caller: Identity
    ) -> None:
        """Lift any unload, and read the folder again, or take these files in its place."""
        caller.check_name(name, "model")
        if not files:
            with self._reading_folder:
                try:
                    self._folder.read_now(name)
                except OSError as error:
                    raise ModelNotReadyError(self._unreadable(error)) from None
                self._follow(name)
            known = self.model(name, caller)
            if not (
                known.folder or ((known.served or known.stored.versions) and not triton_config)
            ):
                raise ModelNotFoundError(f"{name!r} has no files in the worker's folder to load")
        with self._changing(name) as model, self.staging() as folder:
            before = model.requests
            sent = None if model.folder else before.sent
            if files:
                sent = unpack(files, folder, self._spec, triton_config)
                if taken := sent.versions.keys() & model.stored.versions.keys():
                    raise AlreadyExistsError(
                        f"a client published version {max(taken)} of {name!r}; remove it first"
                    )
            self._ask(model, Requests(sent, "" if files else triton_config), load=True)
            if failure := next(iter(model.failures.values()), None):
                if files or triton_config:
                    self._ask(model, before)
                raise failure.error.copy()
            audit.record(caller, "load", model=name)

    def unload(self, name: str, version: str, caller: Identity) -> None:
        self.model(name, caller)
        with self._changing(name) as model:
            before = model.requests
            if version and version not in (*model.served, *map(str, before.unloaded)):
                raise ModelNotFoundError(f"{name!r} serves no version {version!r}")
            every = (*map(int, model.served), *model.stored.versions)
            unloaded = before.unloaded.union([int(version)] if version else every)
            whole = before.all_unloaded or not version
            self._ask(model, replace(before, unloaded=unloaded, all_unloaded=whole))
            audit.record(caller, "unload", model=name, version=version or "all")

    def _ask(self, model: Model, requests: Requests, load: bool = False) -> None:
        before, model.requests = model.requests, requests
        if requests.config != before.config:
            with self._reading_folder:
                self._follow(model.name)
        self._reconciler.reconcile(model, retry=load, load="" if load else None)

    def _run(self, poll_seconds: float) -> None:
        polled_at = time.monotonic()
        while not self._closed.wait(min(poll_seconds or _TICK_SECONDS, _TICK_SECONDS)):
            try:
                if poll_seconds and time.monotonic() >= polled_at + poll_seconds:
                    polled_at = time.monotonic()
                    self._poll()
            except OSError as error:
                log.warning("%s", self._unreadable(error))
            try:
                self._reconcile_due()
            except RuntimeError as error:  # The host is out of threads, which may pass.
                log.warning("models cannot be loaded: %s", error)

    def _poll(self, at_once: bool = False) -> None:
        with self._reading_folder:
            for name in self._folder.poll(at_once):
                try:
                    self._follow(name)
                except OutboardError as error:
                    log.error("%r is not served: %s", name, error.message)

    def _follow(self, name: str) -> None:
        """Pass on what the folder now states."""
        known = self._models.get(name) or Model(name, self.stored.offer(name))
        offer = self._folder.offer(name, known.requests.config, known.folder)
        if offer or known.folder:
            with self.using(name) as model:
                model.folder, model.stale = offer, True

    def _follow_store(self, names: list[str]) -> None:
        for name in names:
            if name in self._models or self.stored.offer(name).versions:
                with self.using(name) as model:
                    model.stored, model.stale = self.stored.offer(name), True

    def _load_standby(self, model: Model, key: str) -> None:
        """The caller has the model's turn."""
        if key not in model.failures and isinstance(
            version := model.stored.versions.get(int(key)), Version
        ):
            self.cache.make_room(version)
        with self._loaders:
            self._reconciler.reconcile(model, load=key)
        self.cache.make_room()

    def _keep_cache(self) -> None:
        """Evict as models grow, and load live versions ahead of their calls while they fit."""
        while not self._closed.wait(_TICK_SECONDS):
            try:
                self.cache.make_room()
                self._load_ahead()
            except Exception:  # If this thread ended, nothing would be evicted again.
                log.exception("the models' memory was not checked")

    def _load_ahead(self) -> None:
        spare = None
        for model in self.models():
            key = next(iter(model.served), "")
            if not key or model.live or key in model.failures or key in model.evicted:
                continue
            spare = self.cache.spare() if spare is None else spare
            version = model.stored.versions.get(int(key))
            if not isinstance(version, Version) or weight_bytes(version) > spare:
                continue
            with self.using(model.name) as model, model.turn:
                if key in model.standby and not self._closed.is_set():
                    self._reconciler.reconcile(model, load=key)
                    if loaded := model.served.get(key):
                        loaded.wanted_at = 0.0
            spare = None

    def _reconcile_due(self) -> list[threading.Thread]:
        """Each model on a thread of its own, so that a slow one holds up no other."""

        def reconcile(name: str) -> None:
            with self.using(name) as model, model.turn, self._loaders:
                if model.due:
                    self._reconciler.reconcile(model)

        due = [model.name for model in self.models() if model.due and not self._users[model.name]]
        loaders = [threading.Thread(target=reconcile, args=(name,), daemon=True) for name in due]
        for loader in loaders:
            loader.start()
        return loaders

    @contextmanager
    def _changing(self, name: str) -> Iterator[Model]:
        """For a client, who then waits a while for the versions that it displaced to end."""
        with self.using(name) as model:
            with model.turn:
                earlier = model.retiring
                yield model
            give_up_at = time.monotonic() + self._host.call_grace
            for deployment in set(model.retiring) - set(earlier):
                deployment.stopped.wait(give_up_at - time.monotonic())

    @contextmanager
    def using(self, name: str) -> Iterator[Model]:
        """Afterwards a name that serves nothing, and has no files, is forgotten."""
        check_name(name, "a model")
        with self._lock:
            stored = self.stored.offer(name)
            if name not in self._models and len(self._models) >= MAX_MODELS and not stored.versions:
                raise LimitExceededError(f"the worker already has {MAX_MODELS} models")
            model = self._models.setdefault(name, Model(name, stored))
            self._users[name] += 1
        try:
            yield model
        finally:
            with self._lock:
                self._users[name] -= 1
                if not (self._users[name] or model.served or model.folder or model.stored.versions):
                    del self._models[name], self._users[name]
            self._on_change()

    @contextmanager
    def staging(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=self._host.scratch) as folder:
            yield Path(folder)

    def _unreadable(self, error: OSError) -> str:
        return f"cannot read {self._folder.path}: {error.strerror}"


def check_name(name: str, owner: str) -> None:
    if not (0 < len(name) <= _MAX_NAME_LENGTH and name.isprintable()):
        raise InvalidArgumentError(
            f"{owner} needs a name of 1 to {_MAX_NAME_LENGTH} printable characters"
        )
