"""The store, as a source of what should be served. docs/reference/store.md has its format."""

import hashlib
import logging
import threading
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypedDict

from google.protobuf.json_format import MessageToDict, ParseDict

from outboard.errors import OutOfSpaceError, StoreUnavailableError
from outboard.v1.publish_pb2 import ModelSettings, Provenance
from outboard_workers.core.common.inputs import listing
from outboard_workers.core.front.calls import explain
from outboard_workers.serving.front.settings import Config
from outboard_workers.serving.front.sources import Offer, StoredFiles, Version
from outboard_workers.store.blobs import Blob
from outboard_workers.store.catalog import Catalog
from outboard_workers.store.objects import Objects

log = logging.getLogger(__name__)

_SWEEP_SECONDS = 600.0
#: Calls to unknown names ask for a poll, and must not flood the store.
_LEAST_PAUSE_SECONDS = 0.02
_CATCH_UP_SECONDS = 2.0


class StoredVersion(TypedDict):
    #: Each file's blob, by its path in the version's folder.
    files: dict[str, str]
    config: dict[str, Any]
    provenance: dict[str, Any]


class Entry(TypedDict):
    """What the store has under a model's name. It stays after a removal, for ``highest``."""

    highest: int
    #: The live version, then the one that was live before it, and so on. Some may be the folder's.
    order: list[int]
    versions: dict[str, StoredVersion]


class Stored:
    def __init__(self, objects: Objects, worker: str) -> None:
        self.catalog = Catalog(objects, f"{worker}/models", _blobs_of)
        #: Why the last poll failed.
        self.problem = ""
        self._entries: Mapping[str, Entry] = {}
        self._offers: dict[str, Offer] = {}
        self._on_change: Callable[[list[str]], None] = lambda _: None
        self._following = threading.Lock()
        self._polled = threading.Condition()
        self._polls_begun = self._polls_ended = 0
        self._wanted = threading.Event()
        self._closed = threading.Event()

    def start(self, poll_seconds: float, on_change: Callable[[list[str]], None]) -> None:
        """Fails if the store cannot be read. ``on_change`` gets the names whose offers changed."""
        self._on_change = on_change
        self.catalog.records.read()
        try:
            self.catalog.objects.check()
        except (OutOfSpaceError, StoreUnavailableError) as error:
            log.warning("stored models are served, but publishing will fail: %s", error.message)
        self.follow()
        threading.Thread(target=self._sweep, name="store-sweep", daemon=True).start()
        if not self.catalog.objects.temporary:
            threading.Thread(
                target=self._poll, args=(poll_seconds,), name="store-poll", daemon=True
            ).start()

    def close(self) -> None:
        self._closed.set()
        self._wanted.set()

    def offer(self, name: str) -> Offer:
        return self._offers.get(name) or Offer()

    def follow(self) -> None:
        """Pass on what has changed in the record that was last read."""
        with self._following:
            before, now = self._entries, self.catalog.entries
            if now is before:
                return
            changed = [name for name, entry in now.items() if entry != before.get(name)]
            self._offers.update({name: self._offer_of(now[name]) for name in changed})
            self._entries = now
            self._on_change(changed)

    def catch_up(self) -> None:
        """Wait briefly for what other replicas have stored until now. Callers share a poll."""
        if not (self.catalog.objects.temporary or self.problem):
            with self._polled:
                enough = self._polls_begun + 1
                self._wanted.set()
                self._polled.wait_for(lambda: self._polls_ended >= enough, _CATCH_UP_SECONDS)

    def _poll(self, poll_seconds: float) -> None:
        while not self._closed.wait(_LEAST_PAUSE_SECONDS):
            self._wanted.wait(poll_seconds)
            with self._polled:
                self._wanted.clear()
                self._polls_begun += 1
            try:
                self.catalog.records.poll()
                self.follow()
                problem = ""
            except Exception as error:
                problem = explain(error).message
            if problem and not self.problem:
                log.error("loaded models go on serving, but %s", problem)
            elif self.problem and not problem:
                log.info("the store can be read again")
            with self._polled:
                self.problem, self._polls_ended = problem, self._polls_begun
                self._polled.notify_all()

    def _sweep(self) -> None:
        while not self._closed.is_set():
            try:
                self.catalog.sweep()
            except Exception as error:
                log.warning("the store was not swept: %s", explain(error).message)
            self._closed.wait(_SWEEP_SECONDS)

    def _offer_of(self, entry: Entry) -> Offer:
        versions: dict[int, Version | str] = {}
        for number, each in entry["versions"].items():
            provenance = ParseDict(each["provenance"], Provenance(), ignore_unknown_fields=True)
            files = StoredFiles(provenance.digest, provenance, partial(self._fetch, each["files"]))
            versions[int(number)] = Version(files, _read_config(each["config"]))
        return Offer(versions, entry["highest"], order=tuple(entry["order"]))

    def _fetch(self, files: Mapping[str, str], folder: Path) -> None:
        for relative, blob in files.items():
            (path := folder / relative).parent.mkdir(parents=True, exist_ok=True)
            self.catalog.blobs.get(Blob.parse(blob), path)


def digest_of(files: Mapping[str, Blob]) -> str:
    """What ``sha256sum FILES | sha256sum`` prints, with the paths in order."""
    lines = (f"{files[path].sha256}  {path}\n" for path in sorted(files))
    return hashlib.sha256("".join(lines).encode()).hexdigest()


def stored_version(files: dict[str, str], config: Config, provenance: Provenance) -> StoredVersion:
    return {
        "files": files,
        "config": {
            "settings": MessageToDict(config.settings, preserving_proto_field_name=True),
            "max_rows": config.max_rows,
            "input_positions": dict(config.input_positions),
            "output_positions": dict(config.output_positions),
            "ignored": config.ignored,
        },
        "provenance": MessageToDict(provenance, preserving_proto_field_name=True),
    }


def _read_config(fields: dict[str, Any]) -> Config:
    settings, ignored = fields["settings"], fields["ignored"]
    if unknown := settings.keys() - ModelSettings.DESCRIPTOR.fields_by_name.keys():
        ignored = f"it was published by a later release, with the settings {listing(unknown)}"
    return Config(
        # A setting that is newer than the version gets its default.
        Config().updated(ParseDict(settings, ModelSettings(), ignore_unknown_fields=True)).settings,
        max_rows=fields["max_rows"],
        input_positions=fields["input_positions"],
        output_positions=fields["output_positions"],
        ignored=ignored,
    )


def _blobs_of(entry: Entry) -> Iterator[str]:
    for version in entry["versions"].values():
        yield from version["files"].values()
