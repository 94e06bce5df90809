"""Reads the operator's files again when they change: tokens and TLS certificates."""

import logging
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

from outboard.errors import InvalidArgumentError

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.4


class WatchedFiles:
    """Files that take effect together. They do so first as this is made, or it raises.

    It compares contents, and opens each file by its path, so it makes no difference whether one
    was edited, replaced, or swapped behind a symbolic link as a Kubernetes Secret is.
    """

    def __init__(
        self, setting: str, paths: Sequence[Path], apply: Callable[[Sequence[bytes]], None]
    ) -> None:
        """``apply`` gets the contents. It raises ValueError, having changed nothing, to refuse."""
        self.setting = setting
        #: Why the files as they are now are not in effect.
        self.problem = ""
        self._paths = paths
        self._apply = apply
        self._names = " and ".join(map(str, dict.fromkeys(paths)))
        try:
            self._applied = self._read()
            apply(self._applied)
        except (OSError, ValueError) as error:
            raise InvalidArgumentError(self._explain(error)) from None
        self._seen: Sequence[bytes] | None = self._applied
        # A pipe, as from a shell's <(...), can be read only once.
        self._can_change = all(path.is_file() for path in paths)

    def poll(self) -> None:
        if not self._can_change:
            return
        before, self._seen = self._seen, None
        try:
            self._seen = contents = self._read()
            # Half of a file may be valid, and would revoke the tokens in the other half.
            if contents != before or (contents == self._applied and not self.problem):
                return
            self._apply(contents)
        except (OSError, ValueError) as error:
            is_settled = self._seen == before
            if is_settled and (problem := self._explain(error)) != self.problem:
                self.problem = problem
                log.error("%s; keeping the last good version", problem)
        else:
            self._applied, self.problem = contents, ""
            log.info("reloaded %s", self._names)

    def _read(self) -> list[bytes]:
        return [path.read_bytes() for path in self._paths]

    def _explain(self, error: Exception) -> str:
        if isinstance(error, OSError) and error.filename:
            return f"cannot read {error.filename}: {error.strerror}"
        return f"cannot use {self._names}: {error}"


def watch(watched: Sequence[WatchedFiles], stop: threading.Event) -> None:
    """For a thread of its own, since reading from a network's disk may hang."""
    while watched and not stop.wait(_POLL_SECONDS):
        for each in watched:
            try:
                each.poll()
            except Exception:  # If this thread ended, no token could be revoked again.
                log.exception("--%s was not reloaded", each.setting)
