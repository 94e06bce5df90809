"""Where the worker listens: sockets and TLS."""

import errno
import socket
from pathlib import Path

import grpc

from outboard import wire
from outboard.errors import InvalidArgumentError, WorkerUnavailableError
from outboard_workers.core.settings import Settings


class Listener:
    """Checks the settings when it is made, so that a mistake is reported before anything starts."""

    def __init__(self, worker: str, settings: Settings) -> None:
        self._address = settings.listen or f"127.0.0.1:{wire.WORKERS[worker]}"
        if not self._address.startswith("unix:"):
            split_address(self._address, "--listen", "HOST:PORT or unix:PATH")
        self._credentials = _credentials(settings)

    def bind(self, server: grpc.Server) -> str:
        return bind(server, self._address, "--listen", self._credentials)


def split_address(address: str, flag: str, form: str = "HOST:PORT") -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and int(port) < 1 << 16):
        raise InvalidArgumentError(f"{flag} takes {form}, not {address!r}")
    return host, int(port)


def bind(
    server: grpc.Server, address: str, flag: str, tls: grpc.ServerCredentials | None = None
) -> str:
    """Returns the address, with the port that the system chose in place of 0."""
    is_socket = address.startswith("unix:")
    if not is_socket:
        _check_free(*split_address(address, flag))
    try:
        port = server.add_secure_port(address, tls) if tls else server.add_insecure_port(address)
    except RuntimeError:
        cause = "check its folder" if is_socket else "check the address"
        if tls:
            cause = "check that the TLS key is the certificate's"
        raise WorkerUnavailableError(f"cannot listen on {address}; {cause}") from None
    return address if is_socket else f"{address.rpartition(':')[0]}:{port}"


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


def _credentials(settings: Settings) -> grpc.ServerCredentials | None:
    cert, key, client_ca = settings.tls_cert, settings.tls_key, settings.tls_client_ca
    if not (cert or key or client_ca):
        return None
    if not (cert and key):
        raise InvalidArgumentError("TLS needs both --tls-cert and --tls-key")
    return grpc.ssl_server_credentials(
        [(_pem(key), _pem(cert))],
        root_certificates=_pem(client_ca) if client_ca else None,
        require_client_auth=bool(client_ca),
    )


def _pem(path: Path) -> bytes:
    content = path.read_bytes()
    if b"-----BEGIN " not in content:
        raise InvalidArgumentError(f"{path} is not a PEM file")
    return content
