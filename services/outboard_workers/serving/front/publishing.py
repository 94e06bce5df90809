"""The changes to the store that clients ask for: publish, roll back and remove.

A version is loaded before the change that makes it live is written, so a bad one reaches no caller
and no other replica. The reconciler then takes over the loaded copy.
"""

import secrets
import socket
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from outboard import __version__
from outboard.errors import (
    InvalidArgumentError,
    InvalidModelError,
    LimitExceededError,
    ModelNotFoundError,
    OutboardError,
)
from outboard.v1.publish_pb2 import ModelSettings, Provenance, PublishRequest, PublishResponse
from outboard_workers.core.front import audit
from outboard_workers.core.front.calls import CallerLeftError, Waiters
from outboard_workers.core.front.identity import Identity
from outboard_workers.serving.front import sources
from outboard_workers.serving.front.deployment import Deployment
from outboard_workers.serving.front.discovery import Files
from outboard_workers.serving.front.model import Model
from outboard_workers.serving.front.repository import MAX_MODELS, Repository
from outboard_workers.serving.front.settings import Config
from outboard_workers.serving.front.sources import StoredFiles, Version
from outboard_workers.serving.front.stored import Entry, digest_of, stored_version
from outboard_workers.serving.front.unpacking import Staged
from outboard_workers.store.blobs import Blob

_MAX_NOTE_LENGTH = 512  # Limit: Characters in a version's author or source (INVALID_ARGUMENT)
_NOTHING: Entry = {"highest": 0, "order": [], "versions": {}}


class Publishing:
    def __init__(self, repository: Repository, keep_versions: int) -> None:
        self._repository = repository
        self._stored = repository.stored
        self._catalog = repository.stored.catalog
        self._keep_versions = keep_versions

    def publish(
        self,
        request: PublishRequest,
        stage: Callable[[Path], Staged],
        caller: Identity,
        waiters: Waiters,
    ) -> PublishResponse:
        caller.check_name(request.name, "model")
        if max(len(request.author), len(request.source)) > _MAX_NOTE_LENGTH:
            raise InvalidArgumentError(
                f"the author and the source may have at most {_MAX_NOTE_LENGTH} characters each"
            )
        name, change = request.name, _change("publish", request.request_id)
        with self._repository.using(name) as model:
            if number := self._earlier_result(name, change):
                with suppress(OutboardError):  # It may have been replaced since.
                    loaded = self._repository.wake(name, str(number), caller, waiters)
                    return _describe(number, loaded)
                return PublishResponse(version=number)
            Config().updated(request.settings)  # So that a mistake is found before any work.
            with self._repository.staging() as folder:
                config, warnings, gpu = stage(folder)
                with model.publishing:
                    if not (config or request.HasField("settings")):
                        config = _live_config(model)
                    config = replace(config or Config(), pinned=None).updated(request.settings)
                    if gpu and not config.settings.device:
                        config = config.updated(ModelSettings(device=gpu))
                    response = self._store(model, request, change, folder, config, caller, waiters)
            response.warnings.extend(warnings)
            return response

    def version_from(self, name: str, source: str) -> int | None:
        """A stored version that was published with this source."""
        self._catalog.records.read()
        versions = self._catalog.entries.get(name, _NOTHING)["versions"].items()
        return next((int(n) for n, v in versions if v["provenance"].get("source") == source), None)

    def roll_back(self, name: str, number: int, request_id: str, caller: Identity) -> int:
        caller.check_name(name, "model")
        change = _change("roll back", request_id)
        if earlier := self._earlier_result(name, change):
            return int(earlier)
        self._repository.model(name, caller)
        with self._repository.using(name) as model, model.publishing:
            if earlier := self._earlier_result(name, change):  # A retry waited for its original.
                return int(earlier)
            known = _shared_versions(model)
            if not number:
                live = next(iter(sources.ranked(known, model.stored)), 0)
                if not (below := [each for each in known if each < live]):
                    raise ModelNotFoundError(f"{name!r} has no version before the live one")
                number = max(below)
            if number not in known:
                raise _no_version(name, number, known)
            if isinstance(version := known[number], str):
                raise InvalidModelError(f"version {number} of {name!r} cannot load: {version}")

            def edit(entry: Entry | None, _: object) -> tuple[Entry, int]:
                entry = entry or _NOTHING
                if version.stored and str(number) not in entry["versions"]:
                    raise ModelNotFoundError(f"version {number} of {name!r} has just been removed")
                return _with_live(entry, number, model), number

            with self._repository.preparing(model, number, version):
                number = int(self._catalog.change(name, change, edit))
                audit.record(caller, "rollback", model=name, version=number)
                self._repository.settle(model, number)
        return number

    def remove(self, name: str, number: int | None, request_id: str, caller: Identity) -> list[int]:
        caller.check_name(name, "model")
        change = _change("remove", request_id)
        if earlier := self._earlier_result(name, change):
            return list(earlier)
        known = self._repository.model(name, caller)

        def edit(entry: Entry | None, _: object) -> tuple[Entry, list[int]]:
            entry = entry or _NOTHING
            stored = sorted(map(int, entry["versions"]))
            if not (removed := [each for each in stored if number in (None, each)]):
                if number is None or number in sources.wanted(known.requests, known.folder):
                    what = f"version {number} of " * (number is not None) + repr(name)
                    raise InvalidArgumentError(
                        f"{what} is not in the store; delete its files from the models folder, or "
                        "unload it"
                    )
                raise _no_version(name, number, stored)
            return _without(entry, removed), removed

        with self._repository.using(name) as model:
            removed: list[int] = self._catalog.change(name, change, edit)
            audit.record(caller, "remove", model=name, version=",".join(map(str, removed)))
            self._repository.settle(model)
        return removed

    def _earlier_result(self, name: str, change: str) -> Any:
        """It also reads the store, so that one that is down fails a change before any work."""
        result = self._catalog.result_of(name, change)
        self._stored.follow()
        return result

    def _store(
        self,
        model: Model,
        request: PublishRequest,
        change: str,
        folder: Path,
        config: Config,
        caller: Identity,
        waiters: Waiters,
    ) -> PublishResponse:
        # The choice is stored with the files, so that every replica gives the same answers.
        self._repository.choose_engine(model.name, folder, config)
        files = Files.in_scratch(folder)
        blobs = {path: Blob.of(folder / path) for path, *_ in files.fingerprint}
        provenance = Provenance(
            author=request.author,
            source=request.source,
            host=socket.gethostname(),
            outboard_version=__version__,
            digest=digest_of(blobs),
            size_bytes=sum(blob.size for blob in blobs.values()),
        )

        def check() -> None:
            if not waiters.present():
                raise CallerLeftError("the caller left before the version was stored")

        def edit(entry: Entry | None, names: Mapping[Path, str]) -> tuple[Entry, int]:
            entry = entry or _NOTHING
            in_use = sum(bool(each["versions"]) for each in self._catalog.entries.values())
            if in_use >= MAX_MODELS and not entry["versions"]:
                raise LimitExceededError(f"the store already has {MAX_MODELS} models; remove some")
            number = 1 + max(entry["highest"], _highest_outside_store(model))
            provenance.publish_time.GetCurrentTime()
            added = stored_version({p: names[folder / p] for p in blobs}, config, provenance)
            entry = {**entry, "versions": {**entry["versions"], str(number): added}}
            entry = _with_live(entry, number, model)
            stored = [each for each in entry["order"] if str(each) in entry["versions"]]
            keep = max(self._keep_versions, config.settings.versions)
            return _without(entry, stored[keep:]), number

        # If another replica takes this number first, the version is loaded again under its own.
        likely = 1 + max(model.stored.highest, _highest_outside_store(model))
        version = Version(StoredFiles(provenance.digest, provenance, files.copy_to), config)
        with self._repository.preparing(model, likely, version) as loaded:
            provenance.hub_source = loaded.hub_source
            provenance.source = provenance.source or loaded.hub_source
            uploads = {folder / path: blob for path, blob in blobs.items()}
            number: int = self._catalog.change(model.name, change, edit, uploads, check)
            audit.record(
                caller, "publish", model=model.name, version=number, source=provenance.source
            )
            self._repository.settle(model, number)
            return _describe(number, loaded)


def _change(kind: str, request_id: str) -> str:
    return f"{kind} {request_id or secrets.token_hex(16)}"


def _describe(number: int, loaded: Deployment) -> PublishResponse:
    return PublishResponse(
        version=number,
        inputs=loaded.signature.inputs,
        outputs=loaded.signature.outputs,
        warnings=loaded.warnings,
        hub_source=loaded.hub_source,
    )


def _shared_versions(model: Model) -> dict[int, Version | str]:
    """Those that other replicas have too."""
    return {**(model.folder.versions if model.folder else {}), **model.stored.versions}


def _highest_outside_store(model: Model) -> int:
    offers = filter(None, (model.folder, model.requests.sent))
    numbers = (
        *(each.highest for each in offers),
        *map(int, model.served),
        *model.requests.unloaded,
    )
    return max(numbers, default=0)


def _live_config(model: Model) -> Config | None:
    """From the sources, since the reconciler may not have seen another replica's version yet."""
    serving = model.serving
    for number in sources.ranked({*model.stored.versions, *map(int, serving)}, model.stored):
        if isinstance(version := model.stored.versions.get(number), Version):
            return version.config
        if not serving[str(number)].origin.stored:
            return serving[str(number)].spec.config
    return None


def _with_live(entry: Entry, number: int, model: Model) -> Entry:
    known = {*map(int, entry["versions"]), *(model.folder.versions if model.folder else ())}
    before = sources.Offer(highest=entry["highest"], order=tuple(entry["order"]))
    return {
        **entry,
        "highest": max(entry["highest"], number, *known),
        "order": [number, *sources.ranked(known - {number}, before)],
    }


def _without(entry: Entry, numbers: list[int]) -> Entry:
    versions = {n: each for n, each in entry["versions"].items() if int(n) not in numbers}
    order = [each for each in entry["order"] if each not in numbers]
    return {**entry, "order": order, "versions": versions}


def _no_version(name: str, number: int, known: Iterable[int]) -> ModelNotFoundError:
    others = ", ".join(map(str, sorted(known))) or "none in the store"
    return ModelNotFoundError(f"{name!r} has no version {number}; it has {others}")
