"""Makes the versions that serve a name those that its sources want. Nothing else changes them."""

import logging
import shutil
import tempfile
import time
from pathlib import Path

from outboard.errors import (
    InvalidArgumentError,
    InvalidModelError,
    LeaseLostError,
    ModelNotFoundError,
    OutboardError,
    OutOfSpaceError,
    StoreUnavailableError,
    UnsupportedError,
)
from outboard.v1.lease_pb2 import Quota
from outboard_workers.core.front.calls import EXHAUSTED, explain
from outboard_workers.core.front.process import Host
from outboard_workers.serving.front import sources
from outboard_workers.serving.front.deployment import Deployment
from outboard_workers.serving.front.discovery import NO_MODEL
from outboard_workers.serving.front.engines import choose_engine
from outboard_workers.serving.front.instance import VersionSpec
from outboard_workers.serving.front.model import Failure, Model
from outboard_workers.serving.front.sources import Version

log = logging.getLogger(__name__)

#: The first and the longest pause before a failed load is tried again, in seconds.
_PAUSES = (0.5, 60.0)
# A framework may blame the file for a passing cause, so even these get another try.
_PAUSES_IF_INVALID = (30.0, 3600.0)
_PAUSES_FOR_THE_STORE = (0.5, 2.0)
_INVALID = (InvalidArgumentError, InvalidModelError, ModelNotFoundError, UnsupportedError)


class Reconciler:
    def __init__(self, host: Host, quota: Quota) -> None:
        self._host = host
        self._quota = quota

    def reconcile(self, model: Model, retry: bool = False, load: str | None = None) -> None:
        """The caller has the model's turn. With ``retry``, failed versions do not wait for theirs.

        A stored version is put on standby, unless ``load`` names it ("" is the live one), or it
        replaces a live version that is in memory.
        """
        model.stale = False
        requests, folder, stored = model.requests, model.folder, model.stored
        wanted = sources.wanted(requests, folder, stored)
        # A removal is no accident, so what it took does not stay even if all else fails.
        serving = {
            key: each
            for key, each in model.serving.items()
            if not each.origin.stored or int(key) in stored.versions
        }
        live, standby = model.live, model.standby
        chosen: dict[str, Deployment | None] = {}
        failures: dict[str, Failure] = {}
        if folder and folder.problem and not (requests.all_unloaded or requests.sent):
            failures[""] = Failure(InvalidArgumentError(folder.problem))
        past_unloaded, most = False, 0
        for number in sources.ranked({*wanted, *map(int, serving), *requests.unloaded}, stored):
            if chosen and len(chosen) == most:
                break
            key, version = str(number), wanted.get(number)
            current = serving.get(key)
            if number in requests.unloaded or (past_unloaded and not (current or key in standby)):
                past_unloaded = True  # An unload never brings an older version back.
                continue
            if version is None:  # Withdrawn, but it stays while what should replace it fails.
                current = current if failures.keys() - {""} and not chosen else None
            elif isinstance(version, str):
                if current or not chosen or version != NO_MODEL:
                    failures[key] = Failure(InvalidModelError(version))
            elif not (current and current.origin == version):
                first = not chosen
                needed = not version.stored or load == key or (first and (live or load == ""))
                outcome = model.take_prepared(number, version) or (
                    self._attempt(model, number, version, retry)
                    if needed
                    else model.failures.get(key)
                )
                if isinstance(outcome, Deployment):
                    current = outcome
                elif outcome and (needed or not retry):
                    failures[key] = outcome
                # If it failed, only a version that was live a moment ago may answer in its place.
                if version.stored and not current and not (first and live in serving.values()):
                    chosen[key], most = None, most or version.config.settings.versions
            if current:
                chosen[key], most = current, most or current.spec.settings.versions
        if failures and not chosen:
            chosen = {k: each for k, each in serving.items() if int(k) not in requests.unloaded}
        _log_new(model, failures)
        model.failures = failures
        model.swap(chosen)
        model.loading = None
        model.requests = requests.keeping(set(map(int, chosen)))

    def prepare(self, name: str, number: int, version: Version) -> Deployment:
        """Load a version that no source wants yet. It serves only if a model takes it."""
        try:
            return self._deploy(name, number, version)
        except Exception as cause:
            raise _explain(cause) from None

    def _attempt(
        self, model: Model, number: int, version: Version, retry: bool
    ) -> Deployment | Failure:
        last = model.failures.get(str(number))
        last = last if last and last.version == version and not retry else None
        if last and time.monotonic() < last.retry_at:
            return last
        model.loading = str(number)
        try:
            return self._deploy(model.name, number, version)
        except Exception as cause:
            first, longest = _PAUSES_IF_INVALID if isinstance(cause, _INVALID) else _PAUSES
            if isinstance(cause, StoreUnavailableError):
                first, longest = _PAUSES_FOR_THE_STORE
            pause = min(max(2 * last.pause if last else 0, first), longest)
            return Failure(_explain(cause), version, pause, time.monotonic() + pause)

    def _deploy(self, name: str, number: int, version: Version) -> Deployment:
        folder = Path(tempfile.mkdtemp(dir=self._host.scratch))
        spec = VersionSpec(name, number, folder, version.config, self._host, self._quota)
        try:
            version.files.copy_to(folder)
            choose_engine(spec)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        deployment = Deployment(spec, version)
        log.info("version %d of %r is ready", number, name)
        for warning in deployment.warnings:
            log.warning("version %d of %r: %s", number, name, warning)
        return deployment


def _explain(cause: Exception) -> OutboardError:
    if isinstance(cause, LeaseLostError):  # The caller's lease is not what was lost.
        return InvalidModelError(f"while the model loaded, {cause.message}")
    if isinstance(cause, OSError) and cause.filename:
        kind = OutOfSpaceError if cause.errno in EXHAUSTED else InvalidModelError
        return kind(f"cannot copy {Path(cause.filename).name}: {cause.strerror}")
    return explain(cause).copy()


def _log_new(model: Model, failures: dict[str, Failure]) -> None:
    for version, failure in failures.items():
        last, message = model.failures.get(version), failure.error.message
        if not (last and last.error.message == message):
            log.error(
                "%r cannot load%s: %s", model.name, version and f" version {version}", message
            )
