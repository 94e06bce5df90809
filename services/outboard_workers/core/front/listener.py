"""Where the worker listens: sockets and TLS."""

import errno
import fcntl
import os
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from urllib.parse import unquote_to_bytes, urlsplit

import grpc

from outboard import wire
from outboard.errors import InvalidArgumentError, WorkerUnavailableError
from outboard_workers.core.front.tls import Tls
from outboard_workers.core.settings import Settings

_LOCK_TRIES = 100
_LOCK_PAUSE_SECONDS = 0.02


class Listener:
    """Checks the settings when it is made, so that a mistake is reported before anything starts."""

    def __init__(self, worker: str, settings: Settings) -> None:
        self._address = settings.listen or f"127.0.0.1:{wire.WORKERS[worker]}"
        self._path = socket_path(self._address)
        self._bound: os.stat_result | None = None
        if not self._path:
            split_address(self._address, "--listen", "HOST:PORT or unix:PATH")
        if settings.advertise and settings.port_offset:
            raise InvalidArgumentError(
                "--advertise is the address of one worker; start each with 'outboard serve'"
            )
        self.tls = Tls.of(settings)

    def bind(self, server: grpc.Server) -> str:
        if self._path and self._bound:
            self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
        credentials = self.tls.grpc_credentials() if self.tls else None
        address = bind(server, self._address, "--listen", credentials)
        self._bound = self._path.stat() if self._path else None
        return address

    def is_lost(self) -> bool:
        """Whether its socket was deleted or replaced, so that no new client can reach it."""
        with suppress(OSError):
            return bool(
                self._path and self._bound and not os.path.samestat(self._path.stat(), self._bound)
            )
        return True


def socket_path(address: str) -> Path | None:
    """None for TCP. To gRPC the address is a URI."""
    if not address.startswith("unix:"):
        return None
    uri = urlsplit(address)
    # A name that starts with NUL is in Linux's abstract namespace, which is open to every user.
    if uri.netloc or not uri.path or b"\0" in (path := unquote_to_bytes(os.fsencode(uri.path))):
        raise InvalidArgumentError(f"a socket's address is unix:PATH, not {address!r}")
    return Path(os.fsdecode(path))


def with_offset(address: str, flag: str, offset: int) -> str:
    """The address of one among several workers that were given the same."""
    if not offset:
        return address
    host, port = split_address(address, flag)
    return f"{host}:{port and port + offset}"


def split_address(address: str, flag: str, form: str = "HOST:PORT") -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and int(port) < 1 << 16):
        raise InvalidArgumentError(f"{flag} takes {form}, not {address!r}")
    return host, int(port)


def bind(
    server: grpc.Server, address: str, flag: str, tls: grpc.ServerCredentials | None = None
) -> str:
    """Returns the address, with the port that the system chose in place of 0."""
    path = socket_path(address)
    with _locked(path.parent) if path else nullcontext():  # Two workers may start at once.
        if path:
            _check_stale(path)
        else:
            _check_free(*split_address(address, flag))
        try:
            port = (
                server.add_secure_port(address, tls) if tls else server.add_insecure_port(address)
            )
        except RuntimeError:
            cause = "check its folder" if path else "check the address"
            if tls:
                cause = "check that the TLS key is an RSA or a P-256 one"
            raise WorkerUnavailableError(f"cannot listen on {address}; {cause}") from None
    return address if path else f"{address.rpartition(':')[0]}:{port}"


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """If that is possible, and soon: any other program may hold the lock."""
    with ExitStack() as cleanup:
        with suppress(OSError):
            cleanup.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            for _ in range(_LOCK_TRIES):
                with suppress(BlockingIOError):
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                time.sleep(_LOCK_PAUSE_SECONDS)
        yield


def _check_stale(path: Path) -> None:
    """gRPC deletes any socket that is in its way."""
    try:
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            with suppress(BlockingIOError):  # It is live, with a full backlog.
                probe.connect(os.fspath(path))
        cause = os.strerror(errno.EADDRINUSE)
    except (ConnectionRefusedError, FileNotFoundError):
        return
    except OSError as error:
        cause = error.strerror or str(error)
    raise WorkerUnavailableError(f"cannot listen on unix:{path}: {cause}")


def _check_free(host: str, port: int) -> None:
    """gRPC tells only its log why it could not bind."""
    try:
        family, kind, _, _, place = socket.getaddrinfo(
            host.strip("[]"), port, type=socket.SOCK_STREAM
        )[0]
        with socket.socket(family, kind) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(place)
    except OSError as error:
        if error.errno != errno.EAFNOSUPPORT:  # gRPC serves [::] over IPv4 where there is no IPv6.
            raise WorkerUnavailableError(
                f"cannot listen on {host}:{port}: {error.strerror}"
            ) from None
