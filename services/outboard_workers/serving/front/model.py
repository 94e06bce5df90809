"""One published name: what its sources state, and the versions that serve it."""

import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from outboard import wire
from outboard.errors import ModelNotFoundError, ModelNotReadyError, OutboardError
from outboard.inference.v1.inference_pb2 import ModelIndex
from outboard_workers.serving.front.deployment import Deployment
from outboard_workers.serving.front.sources import Offer, Requests, Version

READY, LOADING, UNAVAILABLE = "READY", "LOADING", "UNAVAILABLE"
_SHADOWED = "a client published this version, so the folder's files for it are not used"


@dataclass(frozen=True)
class Failure:
    error: OutboardError
    #: What failed, and is tried again at ``retry_at``.
    version: Version | None = None
    pause: float = 0.0
    retry_at: float = float("inf")


class Model:
    """Changes take turns. Requests never wait for one: they see the old versions or the new.

    Other threads read its attributes, so each is replaced whole, and never changed.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.turn = threading.Lock()
        self.folder: Offer | None = None
        self.requests = Requests()
        #: The folder's offer has changed since the reconciler read it.
        self.stale = False
        #: Newest first.
        self.serving: Mapping[str, Deployment] = {}
        self.loading: str | None = None
        #: By version, or under "" for the whole model.
        self.failures: Mapping[str, Failure] = {}
        #: Replaced or unloaded, and finishing their requests.
        self.retiring: Sequence[Deployment] = ()
        #: The successes and failures of the versions that have gone.
        self._past = (0, 0)
        self._counting = threading.Lock()

    @property
    def due(self) -> bool:
        """Whether the reconciler has work to do."""
        return self.stale or any(f.retry_at <= time.monotonic() for f in self.failures.values())

    @property
    def expected_from_folder(self) -> bool:
        unloaded = self.requests.all_unloaded or (self.requests.unloaded and not self.serving)
        return bool(self.folder and self.folder.expected and not unloaded)

    @property
    def newest(self) -> Deployment | None:
        return next(iter(self.serving.values()), None)

    @property
    def ready(self) -> bool:
        return bool((newest := self.newest) and newest.ready)

    def find(self, version: str) -> Deployment:
        """With no version, the newest, even while it restarts: an older one has other answers."""
        serving = self.serving
        if found := serving.get(version) if version else self.newest:
            return found
        states = [each for each in self.index() if not serving or each.version == version]
        if serving and not states:
            raise ModelNotFoundError(
                f"{self.name!r} has no version {version!r}; it serves {', '.join(serving)}"
            )
        if states and states[-1].reason:
            raise ModelNotReadyError(f"{self.name!r} is not ready: {states[-1].reason}")
        raise ModelNotReadyError(f"{self.name!r} is loading", wire.TRANSIENT)

    def requests_finished(self) -> tuple[int, int]:
        """Successes and failures, over every version that the name has had."""
        with self._counting:
            return _total(self._past, [*self.serving.values(), *self.retiring])

    def index(self) -> Iterator[ModelIndex]:
        requests, failures, serving = self.requests, self.failures, self.serving
        in_folder = self.folder.versions if self.folder else {}
        states = {} if self.loading is None else {self.loading: (LOADING, "")}
        states |= {str(n): (UNAVAILABLE, "unloaded") for n in requests.unloaded if n in in_folder}
        states |= {version: (UNAVAILABLE, f.error.message) for version, f in failures.items()}
        for version, each in serving.items():
            shadows = int(version) in in_folder and int(version) in requests.published.versions
            failure = failures.get(version)
            notes = (failure.error.message if failure else "", _SHADOWED * shadows, *each.warnings)
            restarting = (UNAVAILABLE, f"it is restarting: {each.trouble or 'it crashed'}")
            states[version] = (READY, "; ".join(filter(None, notes))) if each.ready else restarting
        if not states:
            unloaded = requests.all_unloaded or requests.unloaded
            states[""] = (UNAVAILABLE, "unloaded") if unloaded else (LOADING, "")
        for version in sorted(states, key=lambda text: int(text or -1)):
            state, reason = states[version]
            yield ModelIndex(name=self.name, version=version, state=state, reason=reason)

    def swap(self, serving: Mapping[str, Deployment]) -> None:
        """The versions that leave finish their requests, however slow, while nobody waits."""
        with self._counting:
            leaving = [each for each in self.serving.values() if each not in serving.values()]
            self.serving, self.retiring = serving, [*self.retiring, *leaving]
        for each in leaving:
            threading.Thread(target=self._retire, args=(each,), name="retire", daemon=True).start()

    def _retire(self, deployment: Deployment) -> None:
        deployment.retire()
        with self._counting:
            self._past = _total(self._past, [deployment])
            self.retiring = [each for each in self.retiring if each is not deployment]


def _total(start: tuple[int, int], deployments: Sequence[Deployment]) -> tuple[int, int]:
    successes = sum(each.statistics.successes for each in deployments)
    return start[0] + successes, start[1] + sum(each.statistics.failures for each in deployments)
