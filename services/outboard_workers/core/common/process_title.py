"""Names a process in ``ps``."""

import os

from setproctitle import setproctitle


def set_title(kind: str, worker: str, detail: str = "") -> None:
    """The kind comes first, since ``top`` shows only 15 characters."""
    os.environ["SPT_NOENV"] = "1"  # Or it would overwrite /proc/PID/environ to make room.
    setproctitle(f"outboard-{kind} {worker} {detail}".strip())
