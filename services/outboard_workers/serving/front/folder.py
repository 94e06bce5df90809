"""The models folder, as a source of what should be served."""

from dataclasses import replace
from pathlib import Path

from outboard.errors import InvalidArgumentError, OutboardError
from outboard_workers.core.spec import WorkerSpec
from outboard_workers.hub import Hub
from outboard_workers.serving.front import discovery, settings, triton
from outboard_workers.serving.front.discovery import NO_MODEL, TRITON_CONFIG, Files, Listing
from outboard_workers.serving.front.sources import HubFiles, Offer, Version


class Folder:
    """One thread at a time may use it."""

    def __init__(self, path: Path | None, spec: WorkerSpec, hub: Hub) -> None:
        self._hub = hub
        self.path = path
        self._spec = spec
        self._last_poll: dict[str, Listing] = {}
        #: What has been acted on.
        self.listings: dict[str, Listing] = {}

    def poll(self, at_once: bool = False) -> list[str]:
        """The names whose files have changed, and then been the same for two polls."""
        now, changed = self._scan(), []
        for name in sorted(now.keys() | self.listings.keys()):
            settled = at_once or now.get(name) == self._last_poll.get(name)
            if settled and now.get(name) != self.listings.get(name):
                self._accept(name, now.get(name))
                changed.append(name)
        self._last_poll = now
        return changed

    def read_now(self, name: str) -> None:
        self._accept(name, self._scan().get(name))

    def offer(self, name: str, triton_config: str, last: Offer | None) -> Offer | None:
        if not (self.path and (listing := self.listings.get(name))):
            return None
        offer = offer_of(listing, self.path, self._spec.name, triton_config, self._hub)
        if offer.problem and last:
            return replace(last, problem=offer.problem)
        return offer if offer.expected or offer.problem or (last and offer.versions) else None

    def _scan(self) -> dict[str, Listing]:
        return discovery.scan(self.path, self._spec) if self.path else {}

    def _accept(self, name: str, listing: Listing | None) -> None:
        self.listings.pop(name, None)
        if listing:
            self.listings[name] = listing


def offer_of(
    listing: Listing, folder: Path, worker: str, triton_config: str, hub: Hub | None = None
) -> Offer:
    """A load's config wins over NAME.toml, and that over config.pbtxt, setting by setting."""
    has_files = any(each != NO_MODEL for each in listing.versions.values())
    expected = bool(listing.problem) or has_files or listing.names_model
    offer = Offer({}, max(listing.versions, default=0), listing.problem, expected)
    paths = {Path(path).suffix: folder / path for path, *_ in listing.settings}
    try:
        config = settings.Config()
        if (path := paths.get(Path(TRITON_CONFIG).suffix)) and not triton_config:
            config = triton.read(path, worker)
        config = config.updated(settings.read(paths.get(".toml")))
        if triton_config:
            config = triton.override(config, triton_config, worker)
        hub_name = settings.read_hub_name(paths.get(".toml"))
        if hub_name and hub and listing.names_model and not has_files:
            return replace(offer, versions={1: Version(HubFiles(hub_name, hub), config)}, highest=1)
        if hub_name:
            raise InvalidArgumentError(
                f"its settings name the model {hub_name}, which they may do only in a models "
                "folder, and with no files of that name beside them"
            )
    except triton.BackendError as error:
        return replace(offer, problem=error.message, expected=False)
    except OutboardError as error:
        if expected:
            return replace(offer, problem=error.message)
    found: dict[int, Files | str] = listing.versions
    if config.pinned is not None:
        found = {
            n: found.get(n, "version_policy names it, and it has no folder") for n in config.pinned
        }
    versions = {n: Version(f, config) if isinstance(f, Files) else f for n, f in found.items()}
    return replace(offer, versions=versions)
