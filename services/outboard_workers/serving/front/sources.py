"""What should be served under one name: what each source states, and which statement wins.

The rule of precedence, strongest first:

1. An unload. It withdraws what clients sent, and hides the folder's versions until a load.
2. A version that a client published.
3. The files that came with a load, which stand in for the folder's until the next load.
4. The folder, under the config that came with the last load.

Sources compete only for the same version number, so none can withdraw another's versions. Of all
the versions, the newest that load are served. A source that cannot tell what it holds withdraws
nothing. A new source is one more Offer in ``wanted``.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from outboard_workers.serving.front.discovery import Files
from outboard_workers.serving.front.settings import Config


@dataclass(frozen=True)
class Version:
    """A version is loaded again only when this changes."""

    files: Files
    config: Config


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

    def only(self, numbers: set[int]) -> "Offer":
        return replace(self, versions={n: v for n, v in self.versions.items() if n in numbers})


@dataclass(frozen=True)
class Requests:
    """What clients have asked for under a name."""

    published: Offer = field(default_factory=Offer)
    sent: Offer | None = None
    #: A ModelConfig in JSON.
    config: str = ""
    unloaded: frozenset[int] = frozenset()
    #: The whole name was unloaded, so the folder's later versions are hidden too.
    all_unloaded: bool = False

    def keeping(self, numbers: set[int]) -> "Requests":
        """Without the other versions that clients sent, whose files are gone."""
        sent = self.sent and self.sent.only(numbers)
        return replace(self, published=self.published.only(numbers), sent=sent)


def wanted(requests: Requests, folder: Offer | None) -> dict[int, Version | str]:
    stored = None if requests.all_unloaded else requests.sent or folder
    versions: dict[int, Version | str] = {}
    for offer in filter(None, (stored, requests.published)):  # The stronger comes later.
        versions.update(offer.versions)
    return {number: each for number, each in versions.items() if number not in requests.unloaded}
