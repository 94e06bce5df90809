"""One published name: what its sources state, and the versions that serve it."""

import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

from outboard import wire
from outboard.errors import ModelNotFoundError, ModelNotReadyError, OutboardError
from outboard.inference.v1.inference_pb2 import ModelIndex
from outboard_workers.serving.front.deployment import Deployment
from outboard_workers.serving.front.sources import Offer, Requests, Version
from outboard_workers.serving.front.statistics import Totals

READY, LOADING, UNAVAILABLE = "READY", "LOADING", "UNAVAILABLE"
_SHADOWED = "a client published this version, so the folder's files for it are not used"
_STANDBY = "it loads on its next call"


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

    def __init__(self, name: str, stored: Offer) -> None:
        self.name = name
        self.turn = threading.Lock()
        #: Held from the loading of a version until it is live. Taken before ``turn``.
        self.publishing = threading.Lock()
        self.folder: Offer | None = None
        self.stored = stored
        self.requests = Requests()
        #: An offer has changed since the reconciler read it.
        self.stale = bool(stored.versions)
        #: The live version first. One on standby, which loads when it is called, has None.
        self.served: Mapping[str, Deployment | None] = {}
        #: Loaded by a publish or a rollback, for the reconciler to take once the store has it.
        self.prepared: Deployment | None = None
        #: What each served version did before it was last evicted.
        self.evicted: Mapping[str, Totals] = {}
        self.loading: str | None = None
        #: By version, or under "" for the whole model.
        self.failures: Mapping[str, Failure] = {}
        #: Replaced or unloaded, and finishing their requests.
        self.retiring: Sequence[Deployment] = ()
        #: What the versions that have gone did.
        self._past = Totals()
        self._counting = threading.Lock()

    @property
    def due(self) -> bool:
        """Whether the reconciler has work to do."""
        served, now = self.served, time.monotonic()
        return self.stale or any(
            # A version on standby is tried again only when it is called.
            failure.retry_at <= now and (key not in served or served[key])
            for key, failure in self.failures.items()
        )

    @property
    def serving(self) -> dict[str, Deployment]:
        """The served versions that are in memory."""
        return {key: each for key, each in self.served.items() if each}

    @property
    def standby(self) -> list[str]:
        return [key for key, each in self.served.items() if not each]

    @property
    def is_unloaded(self) -> bool:
        """It serves nothing because someone asked for that."""
        return bool(self.requests.all_unloaded or self.requests.unloaded) and not self.served

    @property
    def expected_from_folder(self) -> bool:
        hidden = self.requests.all_unloaded or self.is_unloaded
        return bool(self.folder and self.folder.expected and not hidden)

    @property
    def live(self) -> Deployment | None:
        """The version that gets the calls that name none, if it is in memory."""
        return next(iter(self.served.values()), None)

    @property
    def ready(self) -> bool:
        return self.is_ready("")

    def is_ready(self, version: str) -> bool:
        """A version on standby is, unless it failed to load."""
        served = self.served
        key = version or next(iter(served), "")
        if deployment := served.get(key):
            return deployment.ready
        return key in served and key not in self.failures

    def find(self, version: str) -> Deployment:
        """With no version, the live one, even while it restarts: an older one has other answers."""
        served = self.served
        key = version or next(iter(served), "")
        if found := served.get(key):
            return found
        states = [e for e in self.index() if e.state != READY and (not served or e.version == key)]
        if served and key not in served and not states:
            advice = "; a rollback would serve it" * (key in map(str, self.stored.versions))
            raise ModelNotFoundError(
                f"{self.name!r} has no version {version!r}; it serves {', '.join(served)}{advice}"
            )
        if states and states[-1].reason:
            raise ModelNotReadyError(f"{self.name!r} is not ready: {states[-1].reason}")
        raise ModelNotReadyError(f"{self.name!r} is loading", wire.TRANSIENT)

    def lifetime_totals(self) -> Totals:
        """Over every version that the name has had."""
        with self._counting:
            return _total(self._past, [*self.serving.values(), *self.retiring])

    def totals(self, version: str) -> Totals:
        with self._counting:
            before, deployment = self.evicted.get(version, Totals()), self.served.get(version)
        return before.plus(deployment.statistics.totals()) if deployment else before

    def index(self) -> Iterator[ModelIndex]:
        requests, failures, serving = self.requests, self.failures, self.serving
        in_folder = self.folder.versions if self.folder else {}
        hidden = requests.unloaded & {*in_folder, *self.stored.versions}
        states = dict.fromkeys(self.standby, (READY, _STANDBY))
        states |= {} if (loading := self.loading) is None else {loading: (LOADING, "")}
        states |= {str(number): (UNAVAILABLE, "unloaded") for number in hidden}
        states |= {version: (UNAVAILABLE, f.error.message) for version, f in failures.items()}
        for version, each in serving.items():
            shadows = int(version) in in_folder and int(version) in self.stored.versions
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

    def take_prepared(self, number: int, version: Version) -> Deployment | None:
        found = self.prepared
        if not (found and found.spec.version == number and found.origin == version):
            return None
        self.prepared = None
        return found

    def evict(self, key: str, deployment: Deployment) -> bool:
        """Put a version on standby, unless the model is being changed."""
        if not self.turn.acquire(blocking=False):
            return False
        try:
            # One that answers in place of a version that failed would not be loaded again.
            stands_in = deployment is self.live and self.failures.keys() - {"", *self.served}
            if evicting := self.served.get(key) is deployment and not stands_in:
                totals = self.totals(key)
                self.swap({**self.served, key: None})
                self.evicted = {**self.evicted, key: totals}
            return evicting
        finally:
            self.turn.release()

    def swap(self, served: Mapping[str, Deployment | None]) -> None:
        """The versions that leave finish their requests, however slow, while nobody waits."""
        if (live := next(iter(served.values()), None)) and live is not self.live:
            live.live_since = time.monotonic()
        with self._counting:
            leaving = [each for each in self.serving.values() if each not in served.values()]
            self.served, self.retiring = served, [*self.retiring, *leaving]
            self.evicted = {key: each for key, each in self.evicted.items() if key in served}
        for each in leaving:
            threading.Thread(target=self._retire, args=(each,), name="retire", daemon=True).start()

    def _retire(self, deployment: Deployment) -> None:
        deployment.retire()
        with self._counting:
            self._past = _total(self._past, [deployment])
            self.retiring = [each for each in self.retiring if each is not deployment]


def _total(start: Totals, deployments: Sequence[Deployment]) -> Totals:
    return reduce(Totals.plus, (each.statistics.totals() for each in deployments), start)
