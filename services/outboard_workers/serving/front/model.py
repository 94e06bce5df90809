"""One published name: the versions that serve it, and how new ones replace them."""

import logging
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from outboard import wire
from outboard.errors import (
    InvalidModelError,
    LeaseLostError,
    ModelNotFoundError,
    ModelNotReadyError,
    OutboardError,
)
from outboard.inference.v1.inference_pb2 import ModelIndex
from outboard.v1.lease_pb2 import Quota
from outboard.v1.publish_pb2 import ModelSettings
from outboard_workers.core.front.calls import explain
from outboard_workers.core.front.process import Host
from outboard_workers.serving.front import settings as model_settings
from outboard_workers.serving.front.deployment import Deployment
from outboard_workers.serving.front.discovery import Files, Source
from outboard_workers.serving.front.instance import VersionSpec

log = logging.getLogger(__name__)

READY, LOADING, UNAVAILABLE = "READY", "LOADING", "UNAVAILABLE"


class Model:
    """Changes take turns. Requests never wait for one: they see the old versions or the new."""

    def __init__(self, name: str, host: Host, quota: Quota) -> None:
        self.name = name
        #: Newest first. Replaced whole, never changed.
        self.serving: Mapping[str, Deployment] = {}
        #: A client unloaded it, so changes in the folder do not bring it back.
        self.unloaded = False
        self._host = host
        self._quota = quota
        self._turn = threading.Lock()
        self._loading: str | None = ""
        #: By version, or under "" for the whole model.
        self._failures: dict[str, str] = {}
        self._retiring: list[Deployment] = []
        #: The successes and failures of the versions that have gone.
        self._past = (0, 0)
        self._counting = threading.Lock()

    @property
    def changing(self) -> bool:
        return self._turn.locked()

    def find(self, version: str) -> Deployment:
        """With no version, the newest that is ready, or else the newest."""
        serving = self.serving
        if found := serving.get(version):
            return found
        if serving and not version:
            newest, *older = serving.values()
            return (
                next((each for each in serving.values() if each.ready), newest) if older else newest
            )
        if serving and version != self._loading and version not in self._failures:
            raise ModelNotFoundError(
                f"{self.name!r} has no version {version!r}; it serves {', '.join(serving)}"
            )
        states = [each for each in self.index() if not serving or each.version == version]
        if states and states[-1].reason:
            raise ModelNotReadyError(f"{self.name!r} is not ready: {states[-1].reason}")
        raise ModelNotReadyError(f"{self.name!r} is loading", wire.TRANSIENT)

    def requests(self) -> tuple[int, int]:
        """Successes and failures, over every version that the name has had."""
        with self._counting:
            return _total(self._past, [*self.serving.values(), *self._retiring])

    def index(self) -> Iterator[ModelIndex]:
        states = {version: (UNAVAILABLE, why) for version, why in dict(self._failures).items()}
        if (loading := self._loading) is not None:
            states[loading] = (LOADING, "")
        for version, each in self.serving.items():
            restarting = (UNAVAILABLE, f"it is restarting: {each.trouble or 'it crashed'}")
            states[version] = (READY, self._failures.get(version, "")) if each.ready else restarting
        for version in sorted(states, key=lambda text: int(text or -1)):
            state, reason = states[version]
            yield ModelIndex(name=self.name, version=version, state=state, reason=reason)

    def load(self, source: Source, triton_config: str = "") -> None:
        """Serve the newest versions that load. If any did not, raise the newest's failure."""
        with self._turn:
            self.unloaded, self._failures = False, {}
            try:
                settings = model_settings.read(source.settings)
                if triton_config:
                    settings = model_settings.override(settings, triton_config)
            except (OutboardError, OSError) as error:
                self._loading = None
                raise self._failed("", error) from None
            chosen: dict[str, Deployment] = {}
            failures = []
            for number, files in sorted(source.versions.items(), reverse=True):
                if len(chosen) == settings.versions:
                    break
                current = self.serving.get(str(number))
                try:
                    current = self._refresh(current, number, files, settings)
                except OutboardError as error:
                    failures.append(error)
                if current:
                    chosen[str(number)] = current
            self._swap(chosen or self.serving)
            if failures:
                raise failures[0]

    def publish(self, fill: Callable[[Path], None], given: ModelSettings | None) -> Deployment:
        with self._turn:
            newest = next(iter(self.serving.values()), None)
            if given is None:
                given = newest.spec.settings if newest else ModelSettings()
            number = newest.spec.version + 1 if newest else 1
            try:
                settings = model_settings.complete(given)
                deployment = self._deploy(number, settings, fill)
            finally:
                self._loading = None
            self.unloaded, self._failures = False, {}
            kept = [(str(number), deployment), *self.serving.items()][: settings.versions]
            self._swap(dict(kept))
            return deployment

    def unload(self) -> None:
        with self._turn:
            self.unloaded, self._loading = True, None
            self._failures = dict.fromkeys(self.serving or [""], "unloaded")
            self._swap({})

    def _refresh(
        self, current: Deployment | None, number: int, files: Files, settings: ModelSettings
    ) -> Deployment:
        try:
            if current and (current.origin, current.spec.settings) == (files, settings):
                return current
            return self._deploy(number, settings, files.copy_to, files)
        except (OutboardError, OSError) as error:
            raise self._failed(str(number), error) from None
        finally:
            self._loading = None

    def _deploy(
        self,
        number: int,
        settings: ModelSettings,
        fill: Callable[[Path], None],
        origin: Files | None = None,
    ) -> Deployment:
        self._loading = str(number)
        folder = Path(tempfile.mkdtemp(dir=self._host.scratch))
        try:
            fill(folder)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        try:
            spec = VersionSpec(self.name, number, folder, settings, self._host, self._quota)
            deployment = Deployment(spec, origin)
        except LeaseLostError as error:  # The caller's lease is not what was lost.
            raise InvalidModelError(f"while the model loaded, {error.message}") from None
        log.info("version %d of %r is ready", number, self.name)
        return deployment

    def _failed(self, version: str, cause: OutboardError | OSError) -> OutboardError:
        if isinstance(cause, OSError) and cause.filename:
            cause = InvalidModelError(f"cannot copy {Path(cause.filename).name}: {cause.strerror}")
        error = explain(cause)
        self._failures[version] = error.message
        log.error(
            "%r cannot load%s: %s", self.name, version and f" version {version}", error.message
        )
        return error

    def _swap(self, serving: Mapping[str, Deployment]) -> None:
        with self._counting:
            self._retiring = [
                each for each in self.serving.values() if each not in serving.values()
            ]
            self.serving = serving
        for deployment in self._retiring:
            deployment.retire()
        with self._counting:
            self._past, self._retiring = _total(self._past, self._retiring), []


def _total(start: tuple[int, int], deployments: Sequence[Deployment]) -> tuple[int, int]:
    successes = sum(each.statistics.successes for each in deployments)
    return start[0] + successes, start[1] + sum(each.statistics.failures for each in deployments)
