"""The worker's certificate, for gRPC and HTTP. Each new connection gets the latest good one."""

import base64
import re
import ssl
from collections.abc import Sequence
from typing import Any

import grpc

from outboard.errors import InvalidArgumentError
from outboard_workers.core.front.reloading import WatchedFiles
from outboard_workers.core.settings import Settings

_CERTIFICATE = re.compile(rb"-----BEGIN (?:\w+ )?CERTIFICATE-----([^-]*)")
#: How a certificate names an RSA, a P-256 and a P-384 key. Python's gRPC client takes no other.
_KEY_TYPES = tuple(
    map(bytes.fromhex, ("06092a864886f70d010101", "06082a8648ce3d030107", "06052b81040022"))
)


class _ForwardingContext(ssl.SSLContext):
    """An event loop keeps the context that it started with, and a context cannot forget a CA."""

    latest: ssl.SSLContext

    def wrap_bio(self, *arguments: Any, **options: Any) -> ssl.SSLObject:
        return self.latest.wrap_bio(*arguments, **options)


class Tls:
    def __init__(self, settings: Settings) -> None:
        if not (settings.tls_cert and settings.tls_key):
            raise InvalidArgumentError("TLS needs both --tls-cert and --tls-key")
        self._cert, self._key = settings.tls_cert, settings.tls_key
        self._client_ca = settings.tls_client_ca
        self._paths = [self._cert, self._key, *filter(None, [self._client_ca])]
        self.http_context = _ForwardingContext(ssl.PROTOCOL_TLS_SERVER)
        self.files = WatchedFiles("tls-cert", self._paths, self._apply)

    @classmethod
    def of(cls, settings: Settings) -> "Tls | None":
        wanted = settings.tls_cert or settings.tls_key or settings.tls_client_ca
        return cls(settings) if wanted else None

    def grpc_credentials(self) -> grpc.ServerCredentials:
        """For one server."""
        given = self._for_grpc

        def fetch() -> grpc.ServerCertificateConfiguration | None:
            nonlocal given
            before, given = given, self._for_grpc
            return None if given is before else given

        return grpc.dynamic_ssl_server_credentials(given, fetch, bool(self._client_ca))  # type: ignore[arg-type]

    def _apply(self, contents: Sequence[bytes]) -> None:
        for path, content in zip(self._paths, contents, strict=True):
            if b"-----BEGIN " not in content:
                raise ValueError(f"{path.name} is not a PEM file")
        # This is also the check for gRPC, which would tell only its own log, and only later.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(self._cert, self._key, password="")
            if self._client_ca:
                context.load_verify_locations(self._client_ca)
                context.verify_mode = ssl.CERT_REQUIRED
        except ssl.SSLError as error:
            raise ValueError(
                "check that each is whole, and that the TLS key is the certificate's and has no "
                f"password ({error.reason or 'not readable as PEM'})"
            ) from None
        if [path.read_bytes() for path in self._paths] != list(contents):
            raise ValueError("they changed as they were checked")  # The context took their paths.
        cert, key, *client_ca = contents
        own = base64.b64decode(_CERTIFICATE.findall(cert)[0])
        if not any(each in own for each in _KEY_TYPES):
            raise ValueError("gRPC's clients cannot use this key; make an RSA, P-256 or P-384 one")
        self._for_grpc = grpc.ssl_server_certificate_configuration([(key, cert)], *client_ca)
        self.http_context.latest = context
