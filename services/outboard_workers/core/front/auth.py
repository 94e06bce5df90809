"""Whom the worker lets in."""

import enum
import hmac
import logging
from pathlib import Path

from outboard.errors import (
    InvalidArgumentError,
    PermissionDeniedError,
    UnauthenticatedError,
)
from outboard.wire.tokens import read_token
from outboard_workers.core.settings import Settings

log = logging.getLogger(__name__)

UNAUTHENTICATED = UnauthenticatedError(
    "the token is missing or wrong; send it as 'authorization: Bearer TOKEN', or set OUTBOARD_TOKEN"
)
DENIED = PermissionDeniedError("the inference token can only call published models")


class Role(enum.IntEnum):
    """Each may do all that the one before may."""

    STRANGER = enum.auto()
    INFERENCE = enum.auto()
    OWNER = enum.auto()


class Access:
    """Checks the settings when it is made, so that a mistake is reported before anything starts."""

    def __init__(self, settings: Settings) -> None:
        self._owner = _bearer(settings.token, settings.token_file)
        self._inference = _bearer(settings.inference_token, settings.inference_token_file)
        if self._owner and settings.no_token:
            log.warning("--no-token or OUTBOARD_NO_TOKEN is ignored, since a token is set")
        is_private = settings.listen.startswith("unix:") and not settings.http_listen
        if not (self._owner or settings.no_token or is_private):
            raise InvalidArgumentError(
                "whoever reaches this port can run code as you, so it needs a token: set "
                "OUTBOARD_TOKEN or --token-file, use 'outboard up', or pass --no-token"
            )
        if self._inference and self._owner in (b"", self._inference):
            raise InvalidArgumentError(
                "an inference token restricts nothing unless the worker has another, full token"
            )

    @property
    def is_open(self) -> bool:
        """Whether it asks for no token."""
        return not self._owner

    def check(self, authorization: str, needed: Role) -> None:
        if (role := self.role(authorization)) < needed:
            raise (UNAUTHENTICATED if role is Role.STRANGER else DENIED).copy()

    @property
    def secret(self) -> bytes:
        """What replicas share and their store lacks, to derive keys from. Empty with no token."""
        return self._owner

    def role(self, authorization: str) -> Role:
        # perf_analyzer keeps the space after a colon, and a scheme's case does not matter.
        scheme, _, token = authorization.strip().partition(" ")
        given = f"{scheme.title()} {token}".encode()
        if not self._owner or hmac.compare_digest(given, self._owner):
            return Role.OWNER
        if self._inference and hmac.compare_digest(given, self._inference):
            return Role.INFERENCE
        return Role.STRANGER


def _bearer(token: str, file: Path | None) -> bytes:
    """The header's value for a token, or nothing."""
    token, stored = token.strip(), read_token(file) if file else ""
    if token and stored and token != stored:
        raise InvalidArgumentError(f"a token is set, and {file} holds another; keep one of them")
    token = token or stored
    if not (token.isascii() and token.isprintable()):
        raise InvalidArgumentError("a token must be one line of ASCII text")
    return f"Bearer {token}".encode() if token else b""
