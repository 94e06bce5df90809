"""The log's record of who changed what. No setting turns it off."""

import logging

from outboard_workers.core.front.identity import Identity

log = logging.getLogger(__name__)


def record(caller: Identity, action: str, **details: object) -> None:
    """Call it as soon as the change is made, since the rest of the call may still fail."""
    fields = {"action": action, "caller": caller.name, **details}
    log.info("audit", extra={"fields": {k: v for k, v in fields.items() if v != ""}})
