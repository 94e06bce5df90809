"""What should be served under one name: what each source states, and which statement wins.

The rule of precedence, strongest first:

1. An unload. On this replica, it hides the versions that there are, and the folder's later ones,
   until a load. It withdraws the files that came with a load.
2. The store, which has the versions that clients published.
3. The files that came with a load, which stand in for the folder's until the next load.
4. The folder, under the config that came with the last load.

Sources compete only for the same version number, so none can withdraw another's versions. Of all
the versions, the first in ``ranked`` that load are served, and the very first is live. A source
that cannot tell what it holds withdraws nothing. A new source is one more Offer in ``wanted``.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from outboard.v1.publish_pb2 import Provenance
from outboard_workers.hub import Hub
from outboard_workers.serving.front.discovery import Files
from outboard_workers.serving.front.settings import Config


@dataclass(frozen=True)
class StoredFiles:
    """A published version's. They are the same whether they come from the lease or the store."""

    digest: str
    provenance: Provenance = field(compare=False)
    copy_to: Callable[[Path], None] = field(compare=False)


@dataclass(frozen=True)
class HubFiles:
    """Those that a settings file names. The name is resolved as the version loads."""

    name: str
    hub: Hub = field(compare=False)

    def copy_to(self, folder: Path) -> None:
        self.hub.fetch(self.name).copy_to(folder)


@dataclass(frozen=True)
class Version:
    """A version is loaded again only when this changes."""

    files: Files | StoredFiles | HubFiles
    config: Config

    @property
    def stored(self) -> bool:
        """Such a version need not be in memory until it is called."""
        return isinstance(self.files, StoredFiles)


@dataclass(frozen=True)
class Offer:
    """What one source holds under a name."""

    #: In place of a version, why its files cannot be used now. Whatever serves as it stays.
    versions: Mapping[int, Version | str] = field(default_factory=dict)
    #: The highest number that the source has or had, offered or not.
    highest: int = 0
    #: Why the source cannot be read. The versions are then those of its last good reading.
    problem: str = ""
    #: False if the model is not for this worker to serve.
    expected: bool = True
    #: The store's: the live version as of its last change, then the one before, and so on.
    order: tuple[int, ...] = ()

    def only(self, numbers: set[int]) -> "Offer":
        return replace(self, versions={n: v for n, v in self.versions.items() if n in numbers})


@dataclass(frozen=True)
class Requests:
    """What clients have asked of this replica under a name."""

    sent: Offer | None = None
    #: A ModelConfig in JSON.
    config: str = ""
    unloaded: frozenset[int] = frozenset()
    #: The whole name was unloaded, so the folder's later versions are hidden too.
    all_unloaded: bool = False

    def keeping(self, numbers: set[int]) -> "Requests":
        """Without the other versions that clients sent, whose files are gone."""
        return replace(self, sent=self.sent and self.sent.only(numbers))


def wanted(
    requests: Requests, folder: Offer | None, stored: Offer | None = None
) -> dict[int, Version | str]:
    files = None if requests.all_unloaded else requests.sent or folder
    versions: dict[int, Version | str] = {}
    for offer in filter(None, (files, stored)):  # The stronger comes later.
        versions.update(offer.versions)
    return {number: each for number, each in versions.items() if number not in requests.unloaded}


def ranked(numbers: Iterable[int], stored: Offer) -> list[int]:
    """Highest first, except as a rollback left them. A version that came later goes before all."""
    places = {number: at for at, number in enumerate(stored.order)}
    return sorted(numbers, key=lambda n: (n <= stored.highest, places.get(n, len(places)), -n))
