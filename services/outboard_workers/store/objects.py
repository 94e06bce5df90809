"""Objects in a folder or a bucket. Each is written once, and every call ends in bounded time."""

import copy
import errno
import os
import re
import secrets
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import TypeVar
from urllib.parse import unquote, urlsplit

import obstore
from obstore.exceptions import AlreadyExistsError, BaseError
from obstore.store import LocalStore, ObjectStore, from_url

from outboard.errors import (
    InvalidArgumentError,
    OutboardError,
    OutOfSpaceError,
    StoreUnavailableError,
    UnsupportedError,
)
from outboard_workers.core.common.histogram import Histogram

T = TypeVar("T")

TIMEOUT_SECONDS = 20  # Limit: Seconds for one request to the store (STORE_UNAVAILABLE)
#: Where a folder's objects are written, before they get their names.
STAGING = "staging"
_SCHEMES = ("s3", "gs", "az")
_MARKER = "outboard-store"
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# A request to a hung mount never returns, and keeps its thread.
_REQUESTS_AT_ONCE = 64
#: Each kind of request, as a message names it.
_VERBS = {"read": "read", "write": "write to", "delete": "delete from"}


@dataclass
class Usage:
    times: Histogram = field(default_factory=Histogram)
    failures: int = 0


class Objects:
    """Keys are paths with slashes. Any thread may call any method."""

    def __init__(self, backend: ObjectStore, location: str, temporary: bool = False) -> None:
        self.location = location
        #: No other worker uses it, and it ends with this one.
        self.temporary = temporary
        self._backend = backend
        self._slots = threading.Semaphore(_REQUESTS_AT_ONCE)
        self._checked = temporary
        self._usage = {operation: Usage() for operation in _VERBS}
        self._counting = threading.Lock()

    def usage(self) -> dict[str, Usage]:
        """Of each kind of request so far."""
        with self._counting:
            return copy.deepcopy(self._usage)

    def check(self) -> None:
        """All that is built on the store relies on its refusing to create an object twice."""
        if not self._checked:
            if self.create(_MARKER, b"") and self.create(_MARKER, b""):
                raise UnsupportedError(
                    f"the store {self.location} overwrites an object that it was asked only to "
                    "create, so replicas would lose each other's changes; it needs to honour "
                    "'If-None-Match: *'"
                )
            self._checked = True

    def create(self, key: str, content: bytes, durable: bool = True) -> bool:
        """False if the key is taken, perhaps by its own retry.

        One that need not be ``durable`` does not wait for a disk that is busy with others.
        """
        return self._request("write", lambda: self._create(key, content, durable))

    def read(self, key: str) -> bytes | None:
        def get() -> bytes | None:
            with suppress(FileNotFoundError):
                return obstore.get(self._backend, key).bytes().to_bytes()
            return None

        return self._request("read", get)

    def list(self, folder: str, after: str = "") -> dict[str, float]:
        """When each object was written, by its name in the folder."""
        offset = f"{folder}/{after}" if after else None
        found = self._request(
            "read", lambda: obstore.list(self._backend, folder, offset=offset).collect()
        )
        return {
            each["path"].removeprefix(f"{folder}/"): each["last_modified"].timestamp()
            for each in found
        }

    def delete(self, keys: Sequence[str]) -> None:
        def delete_one(at: int) -> None:
            with suppress(FileNotFoundError):
                obstore.delete(self._backend, keys[at])

        in_parallel(lambda at: self._request("delete", lambda: delete_one(at)), len(keys))

    def _create(self, key: str, content: bytes, durable: bool) -> bool:
        try:
            obstore.put(self._backend, key, content, mode="create")
        except AlreadyExistsError:
            return False
        return True

    def _request(self, operation: str, send: Callable[[], T]) -> T:
        started, failed = time.perf_counter(), True
        try:
            result = self._in_time(f"cannot {_VERBS[operation]} the store {self.location}", send)
            failed = False
            return result
        finally:
            with self._counting:
                self._usage[operation].times.observe(time.perf_counter() - started)
                self._usage[operation].failures += failed

    def _in_time(self, problem: str, send: Callable[[], T]) -> T:
        if not self._slots.acquire(timeout=TIMEOUT_SECONDS):
            raise StoreUnavailableError(f"{problem}: its earlier requests have not ended")
        try:
            answer = _in_background(send)
        except BaseException:
            self._slots.release()
            raise
        answer.add_done_callback(lambda _: self._slots.release())
        if not wait([answer], TIMEOUT_SECONDS).done:
            raise StoreUnavailableError(f"{problem}: it did not answer in {TIMEOUT_SECONDS} s")
        try:
            return answer.result()
        except (BaseError, OSError, ValueError) as error:
            raise _explain(problem, error) from None


class _Folder(Objects):
    """obstore's LocalStore syncs nothing, so a power cut could leave a name with no content."""

    def __init__(self, path: Path, temporary: bool) -> None:
        self._root = path = path.expanduser().absolute()
        self._synced = not temporary
        self._make_folder(path)
        super().__init__(LocalStore(path), str(path), temporary)

    def list(self, folder: str, after: str = "") -> dict[str, float]:
        if not ((found := super().list(folder, after)) or self.temporary):
            self._request("read", self._root.stat)  # A store that has gone is not an empty one.
        return found

    def _create(self, key: str, content: bytes, durable: bool) -> bool:
        path, staged = self._root / key, self._root / STAGING / secrets.token_hex(16)
        if not self.temporary:
            self._root.stat()  # If it has gone, another in its place would not be the store.
        self._make_folder(staged.parent)
        self._make_folder(path.parent)
        try:
            with staged.open("xb") as file:
                file.write(content)
                file.flush()
                if self._synced and durable:
                    os.fsync(file.fileno())
            try:
                path.hardlink_to(staged)  # Unlike a rename, this never replaces.
            except FileExistsError:
                return False
        finally:
            with suppress(OSError):
                staged.unlink()
        try:
            if durable:
                self._sync_folder(path.parent)
        except OSError as error:  # The object exists, so this must not read as "no room for it".
            raise OSError(errno.EIO, error.strerror) from None
        return True

    def _make_folder(self, folder: Path) -> None:
        if not folder.is_dir():
            self._make_folder(folder.parent)
            folder.mkdir(exist_ok=True)
            self._sync_folder(folder.parent)

    def _sync_folder(self, folder: Path) -> None:
        if self._synced:
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def open_store(location: str) -> Objects:
    """A folder, which is made if it is absent, or a bucket's URL."""
    try:
        url = urlsplit(location)
        if not re.match(r"\w+:/", location):  # A URL that was made a Path has lost one slash.
            return _Folder(Path(location), temporary=False)
        if url.scheme == "file" and not url.netloc:
            return _Folder(Path(unquote(url.path)), temporary=False)
        if url.scheme not in _SCHEMES or not url.netloc or url.password or url.query:
            # The text is left out, as it may hold a credential.
            raise InvalidArgumentError(
                "--store takes a folder, s3://BUCKET/PREFIX, gs://BUCKET/PREFIX or "
                "az://CONTAINER/PREFIX; an endpoint and credentials go in the cloud's variables"
            )
        return Objects(_bucket(location), location)
    except (BaseError, OSError, ValueError) as error:
        raise _explain(f"cannot open the store {location}", error) from None


def temporary_store(scratch: Path) -> Objects:
    return _Folder(scratch / ".store", temporary=True)


def in_parallel(work: Callable[[int], None], count: int, at_once: int = 4) -> None:
    """Call ``work`` with each number below ``count``. No call is still running when this fails."""
    for first in range(0, count, at_once):
        running = [_in_background(work, at) for at in range(first, min(first + at_once, count))]
        wait(running)
        for each in running:
            each.result()


def _bucket(url: str) -> ObjectStore:
    asks_for_http = any(
        re.fullmatch(r"(AWS|GOOGLE|AZURE)_\w*ENDPOINT\w*", name) and value.startswith("http://")
        for name, value in os.environ.items()
    )
    timeout = timedelta(seconds=TIMEOUT_SECONDS)
    backend: ObjectStore = from_url(
        url,
        client_options={"timeout": timeout, **({"allow_http": True} if asks_for_http else {})},
        retry_config={"max_retries": 4, "retry_timeout": timeout / 3},
    )
    return backend


def _in_background(function: Callable[..., T], *arguments: object) -> Future[T]:
    """On a daemon thread. An executor's, once stuck, would keep the worker from exiting."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="store", daemon=True).start()
    return future


def _explain(problem: str, error: Exception) -> OutboardError:
    cause = getattr(error, "strerror", None) or str(error).partition("\n\nDebug source")[0]
    cause = " ".join(cause.split())[:500]
    if getattr(error, "errno", None) in _FULL or re.search("Insufficient Storage|QuotaEx", cause):
        return OutOfSpaceError(f"{problem}, which is full: {cause}")
    return StoreUnavailableError(f"{problem}: {cause}")
