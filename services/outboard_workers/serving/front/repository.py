"""All of a worker's published models, kept in step with its folder."""

import logging
import tempfile
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from outboard import wire
from outboard.errors import (
    InvalidArgumentError,
    LimitExceededError,
    ModelNotFoundError,
    ModelNotReadyError,
    OutboardError,
)
from outboard.v1.lease_pb2 import Quota
from outboard.v1.publish_pb2 import ModelSettings
from outboard_workers.core.common.inputs import listing
from outboard_workers.core.front.process import Host
from outboard_workers.serving.front import discovery, folder
from outboard_workers.serving.front.deployment import Deployment
from outboard_workers.serving.front.discovery import Source
from outboard_workers.serving.front.model import Model
from outboard_workers.serving.front.unpacking import unpack

log = logging.getLogger(__name__)

MAX_MODELS = 256  # Limit: Published models (LIMIT_EXCEEDED)
_MAX_NAME_LENGTH = 128  # Limit: Characters in a model's name (INVALID_ARGUMENT)
_LOADS_AT_ONCE = 4


class Repository:
    def __init__(
        self, folder: Path | None, suffixes: tuple[str, ...], host: Host, quota: Quota
    ) -> None:
        self._folder = folder
        self._suffixes = suffixes
        self._host = host
        self._quota = quota
        self._lock = threading.Lock()
        self._loaders = threading.Semaphore(_LOADS_AT_ONCE)
        self._models: dict[str, Model] = {}
        #: What the folder held for each model when it was last acted on.
        self._seen: dict[str, Source] = {}
        self._started = False
        self._closed = threading.Event()

    def start(self, poll_seconds: float) -> None:
        """Returns when every model in the folder is ready or has failed."""
        try:
            sources = self._scan()
        except OSError as error:
            raise InvalidArgumentError(f"cannot read {self._folder}: {error.strerror}") from None
        for loader in [self._follow(name, source) for name, source in sources.items()]:
            loader.join()
        self._started = True
        if self._folder and poll_seconds:
            threading.Thread(
                target=self._poll, args=(poll_seconds,), name="poll", daemon=True
            ).start()

    def close(self) -> None:
        self._closed.set()
        for model in self.models():
            for deployment in model.serving.values():
                deployment.stop()

    def models(self) -> list[Model]:
        return sorted(list(self._models.values()), key=lambda model: model.name)  # noqa: C414

    def model(self, name: str) -> Model:
        if not (model := self._models.get(name)):
            if not self._started:
                raise ModelNotReadyError("the worker is starting", wire.TRANSIENT)
            others = listing(sorted(self._models)[:20])
            raise ModelNotFoundError(f"no model {name!r} is published; this worker has {others}")
        return model

    def load(self, name: str, triton_config: str, files: Mapping[str, bytes]) -> None:
        if files:
            with tempfile.TemporaryDirectory(dir=self._host.scratch) as folder:
                source = unpack(files, Path(folder), self._suffixes)
                model = self._named(name)
                try:
                    model.load(source, triton_config)
                finally:
                    self._forget_if_empty(model)
        elif found := self._scan().get(name):
            self._seen[name] = found
            self._named(name).load(found, triton_config)
        elif triton_config or not self.model(name).serving:
            raise ModelNotFoundError(f"{name!r} has no files in the worker's folder to load")

    def publish(
        self, name: str, fill: Callable[[Path], None], settings: ModelSettings | None
    ) -> Deployment:
        model = self._named(name)
        try:
            return model.publish(fill, settings)
        finally:
            self._forget_if_empty(model)

    def unload(self, name: str) -> None:
        model = self.model(name)
        model.unload()
        self._forget_if_empty(model)

    def _named(self, name: str) -> Model:
        if not (0 < len(name) <= _MAX_NAME_LENGTH and name.isprintable()):
            raise InvalidArgumentError(
                f"a model needs a name of 1 to {_MAX_NAME_LENGTH} printable characters"
            )
        with self._lock:
            if name not in self._models and len(self._models) >= MAX_MODELS:
                raise LimitExceededError(f"the worker already has {MAX_MODELS} models")
            return self._models.setdefault(name, Model(name, self._host, self._quota))

    def _forget_if_empty(self, model: Model) -> None:
        """A name that serves nothing and has no files should take up no place."""
        with self._lock:
            if not model.serving and model.name not in self._seen and not model.changing:
                self._models.pop(model.name, None)

    def _scan(self) -> dict[str, Source]:
        return discovery.scan(self._folder, self._suffixes) if self._folder else {}

    def _poll(self, seconds: float) -> None:
        for name, source in folder.changes(self._scan, self._seen, seconds, self._closed):
            self._follow(name, source)

    def _follow(self, name: str, source: Source | None) -> threading.Thread:
        """Load or drop a model on a thread of its own, so that a slow one holds up no other."""

        def follow() -> None:
            try:
                model = self._named(name)
            except OutboardError as error:
                log.error("%r is not served: %s", name, error.message)
                return
            # The model has logged a failure, and keeps it for the index.
            with self._loaders, suppress(OutboardError):
                if self._seen.get(name) is not source:
                    return  # It has changed again while this waited.
                if not source:
                    self.unload(name)
                elif not model.unloaded:
                    model.load(source)

        if source:
            self._seen[name] = source
        else:
            del self._seen[name]
        loader = threading.Thread(target=follow, name="loader", daemon=True)
        loader.start()
        return loader
