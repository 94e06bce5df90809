"""Finds workers: by ``OUTBOARD_*`` variables, or by the records that ``outboard up`` keeps."""

import json
import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, NamedTuple

from outboard._client.transport.connection import Endpoint, Tls
from outboard.wire.tokens import read_token


def state_folder() -> Path:
    if chosen := os.getenv("OUTBOARD_STATE_DIR"):
        return Path(chosen)
    return Path(os.getenv("XDG_STATE_HOME") or "~/.local/state", "outboard").expanduser()


def default_store() -> Path:
    """The store of ``outboard up``, which only this user can enter."""
    for folder in (state_folder(), store := state_folder() / "store"):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return store


def default_token() -> str:
    """The token of ``outboard up``. It is kept, so that clients that have it go on working."""
    if not (path := state_folder() / "token").exists():
        with _new_file() as draft, suppress(FileExistsError):
            draft.write(secrets.token_urlsafe(32))
            draft.flush()
            os.fsync(draft.fileno())
            path.hardlink_to(draft.name)  # Of two commands that start together, the first wins.
    return read_token(path)


class Announcement:
    """Lets this user's clients find a worker, for as long as its record is locked.

    A record that is not locked is of a worker that should be running and is not. Its token is never
    sent to whatever listens on that port next.
    """

    def __init__(self, worker: str, endpoint: Endpoint, has_teams: bool = False) -> None:
        """``has_teams``: the worker has a tokens file, so a client may have a token of its own."""
        self._fields = {"address": endpoint.address, "token": endpoint.token, "teams": has_teams}
        self._path = state_folder() / f"{worker}-{endpoint.address.rpartition(':')[2]}.json"
        self._held = ExitStack()

    def publish(self) -> None:
        import fcntl  # Not at the top: the client also runs where this does not exist.

        with self._held.pop_all():  # An earlier record stays locked until this one replaces it.
            record = self._held.enter_context(_new_file(delete=False))
            fcntl.flock(record, fcntl.LOCK_EX)
            json.dump(self._fields, record)
            record.flush()
            Path(record.name).replace(self._path)

    def withdraw(self) -> None:
        self._held.close()

    def close(self) -> None:
        self._path.unlink(missing_ok=True)
        self.withdraw()


def crashed(worker: str) -> str | None:
    """The address of a worker of ``outboard up`` that ended without being stopped."""
    return next((each.endpoint.address for each in _records(worker) if not each.locked), None)


def forget_crashes() -> None:
    for record in _records("*"):
        if not record.locked:
            record.path.unlink(missing_ok=True)


def locate(
    worker: str, address: str | None = None, token: str | None = None, tls: Tls | None = None
) -> Endpoint | None:
    """Fill in what the caller left out. None if no worker of this name is known."""
    address = address or os.getenv(f"OUTBOARD_{worker.upper()}")
    tls = tls or Tls.from_environment()
    for record in (each for each in _records(worker) if each.locked):
        running = record.endpoint
        if not address or address.replace("localhost:", "127.0.0.1:") == running.address:
            if record.has_teams:  # Or a team's variable would be passed over for an admin's token.
                token = token or configured_token()
            return Endpoint(address or running.address, token or running.token, tls)
    return Endpoint(address, token or configured_token(), tls) if address else None


def configured_token() -> str | None:
    if path := os.getenv("OUTBOARD_TOKEN_FILE"):
        return read_token(Path(path))
    return os.getenv("OUTBOARD_TOKEN")


class _Record(NamedTuple):
    path: Path
    endpoint: Endpoint
    locked: bool
    has_teams: bool


def _records(worker: str) -> Iterator[_Record]:
    """Lowest port first."""
    paths = state_folder().glob(f"{worker}-*.json")
    for path in sorted(paths, key=lambda path: (len(path.name), path.name)):
        import fcntl

        with suppress(FileNotFoundError), path.open() as record:
            try:
                fcntl.flock(record, fcntl.LOCK_SH | fcntl.LOCK_NB)
                locked = False
            except BlockingIOError:
                locked = True
            with suppress(ValueError):  # A power cut may have left it empty.
                fields = json.load(record)
                endpoint = Endpoint(fields["address"], fields["token"])
                yield _Record(path, endpoint, locked, fields.get("teams", False))


def _new_file(delete: bool = True) -> IO[str]:
    """One that only this user can read."""
    state_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    return tempfile.NamedTemporaryFile("w", dir=state_folder(), delete=delete)
