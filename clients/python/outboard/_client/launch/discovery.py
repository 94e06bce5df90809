"""Finds workers: by ``OUTBOARD_*`` variables, or by the records that ``outboard up`` keeps."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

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


@contextmanager
def announced(worker: str, endpoint: Endpoint) -> Iterator[None]:
    """Let this user's clients find a worker for the length of the block.

    The record stays locked meanwhile. One that a killed process left is unlocked, so its token
    is never sent to whatever listens on that port next.
    """
    import fcntl  # Not at the top: the client also runs where this does not exist.

    state_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=state_folder(), delete=False) as record:
        fcntl.flock(record, fcntl.LOCK_EX)
        json.dump({"address": endpoint.address, "token": endpoint.token}, record)
        record.flush()
        port = endpoint.address.rpartition(":")[2]
        path = Path(record.name).replace(state_folder() / f"{worker}-{port}.json")
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


def locate(
    worker: str, address: str | None = None, token: str | None = None, tls: Tls | None = None
) -> Endpoint | None:
    """Fill in what the caller left out. None if no worker of this name is known."""
    address = address or os.getenv(f"OUTBOARD_{worker.upper()}")
    tls = tls or Tls.from_environment()
    for running in _announced(worker):
        if not address or address.replace("localhost:", "127.0.0.1:") == running.address:
            return Endpoint(address or running.address, token or running.token, tls)
    return Endpoint(address, token or configured_token(), tls) if address else None


def configured_token() -> str | None:
    if path := os.getenv("OUTBOARD_TOKEN_FILE"):
        return read_token(Path(path))
    return os.getenv("OUTBOARD_TOKEN")


def _announced(worker: str) -> Iterator[Endpoint]:
    """Running workers, lowest port first."""
    paths = state_folder().glob(f"{worker}-*.json")
    for path in sorted(paths, key=lambda path: (len(path.name), path.name)):
        import fcntl

        with suppress(FileNotFoundError), path.open() as record:
            try:
                fcntl.flock(record, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                fields = json.load(record)
                yield Endpoint(fields["address"], fields["token"])
