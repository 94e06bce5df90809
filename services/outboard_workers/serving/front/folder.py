"""Watches the models folder."""

import logging
import threading
from collections.abc import Callable, Iterator

from outboard_workers.serving.front.discovery import Source

log = logging.getLogger(__name__)


def changes(
    scan: Callable[[], dict[str, Source]],
    seen: dict[str, Source],
    seconds: float,
    stop: threading.Event,
) -> Iterator[tuple[str, Source | None]]:
    """Each model whose files differ from ``seen``, once they are unchanged for two polls."""
    before = dict(seen)
    while not stop.wait(seconds):
        try:
            now = scan()
        except OSError as error:
            log.warning("cannot read %s: %s", error.filename, error.strerror)
            continue
        for name in now.keys() | seen.keys():
            if seen.get(name) != now.get(name) == before.get(name):
                yield name, now.get(name)
        before = now
