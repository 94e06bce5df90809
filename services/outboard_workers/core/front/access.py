"""Where the worker listens, and whom it lets in."""

import errno
import hmac
import socket
from pathlib import Path

import grpc

from outboard import wire
from outboard.errors import InvalidArgumentError, WorkerUnavailableError
from outboard_workers.core.settings import Settings


class Access:
    """Checks the settings when it is made, so that a mistake is reported before anything starts."""

    def __init__(self, worker: str, settings: Settings) -> None:
        self._listen = settings.listen or f"127.0.0.1:{wire.WORKERS[worker]}"
        self._is_socket = self._listen.startswith("unix:")
        host, _, port = self._listen.rpartition(":")
        if not (self._is_socket or (host and port.isdecimal() and int(port) < 1 << 16)):
            raise InvalidArgumentError(
                f"--listen takes HOST:PORT or unix:PATH, not {self._listen!r}"
            )
        token = _token(settings)
        if not (token or settings.no_token or self._is_socket):
            raise InvalidArgumentError(
                "whoever reaches this port can run code as you, so it needs a token: set "
                "OUTBOARD_TOKEN or --token-file, use 'outboard up', or pass --no-token"
            )
        self._expected = f"Bearer {token}".encode() if token else None
        self._credentials = _credentials(settings)

    def admits(self, authorization: str) -> bool:
        return not self._expected or hmac.compare_digest(authorization.encode(), self._expected)

    def bind(self, server: grpc.Server) -> str:
        """Returns the address, with the port that the system chose in place of 0."""
        if not self._is_socket:
            _check_free(self._listen)
        try:
            if self._credentials:
                port = server.add_secure_port(self._listen, self._credentials)
            else:
                port = server.add_insecure_port(self._listen)
        except RuntimeError:
            cause = "check its folder" if self._is_socket else "check the address"
            if self._credentials:
                cause = "check that the TLS key is the certificate's"
            raise WorkerUnavailableError(f"cannot listen on {self._listen}; {cause}") from None
        return self._listen if self._is_socket else f"{self._listen.rpartition(':')[0]}:{port}"


def _check_free(address: str) -> None:
    """gRPC tells only its log why it could not bind."""
    host, _, port = address.rpartition(":")
    try:
        family, kind, _, _, place = socket.getaddrinfo(
            host.strip("[]"), port, type=socket.SOCK_STREAM
        )[0]
        with socket.socket(family, kind) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(place)
    except OSError as error:
        if error.errno != errno.EAFNOSUPPORT:  # gRPC serves [::] over IPv4 where there is no IPv6.
            raise WorkerUnavailableError(f"cannot listen on {address}: {error.strerror}") from None


def _token(settings: Settings) -> str:
    if settings.no_token:
        return ""
    token = settings.token.strip()
    if settings.token_file:
        token = settings.token_file.read_text("utf-8-sig", "replace").strip()
        if not token:
            raise InvalidArgumentError(f"the token file {settings.token_file} is empty")
    if not (token.isascii() and token.isprintable()):
        raise InvalidArgumentError("a token must be one line of ASCII text")
    return token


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
