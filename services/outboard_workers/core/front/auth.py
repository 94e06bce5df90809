"""Whom the worker lets in."""

import enum
import hmac
from pathlib import Path

from outboard.errors import InvalidArgumentError
from outboard.wire.tokens import read_token
from outboard_workers.core.settings import Settings


class Role(enum.IntEnum):
    """Each may do all that the one before may."""

    STRANGER = enum.auto()
    INFERENCE = enum.auto()
    OWNER = enum.auto()


class Access:
    """Checks the settings when it is made, so that a mistake is reported before anything starts."""

    def __init__(self, settings: Settings) -> None:
        self._owner = b"" if settings.no_token else _bearer(settings.token, settings.token_file)
        self._inference = _bearer(settings.inference_token, settings.inference_token_file)
        if not (self._owner or settings.no_token or settings.listen.startswith("unix:")):
            raise InvalidArgumentError(
                "whoever reaches this port can run code as you, so it needs a token: set "
                "OUTBOARD_TOKEN or --token-file, use 'outboard up', or pass --no-token"
            )
        if self._inference and self._owner in (b"", self._inference):
            raise InvalidArgumentError(
                "an inference token restricts nothing unless the worker has another, full token"
            )

    def role(self, authorization: str) -> Role:
        given = authorization.strip().encode()  # perf_analyzer keeps the space after a colon.
        if not self._owner or hmac.compare_digest(given, self._owner):
            return Role.OWNER
        if self._inference and hmac.compare_digest(given, self._inference):
            return Role.INFERENCE
        return Role.STRANGER


def _bearer(token: str, file: Path | None) -> bytes:
    """The header's value for a token, or nothing."""
    token = read_token(file) if file else token.strip()
    if not (token.isascii() and token.isprintable()):
        raise InvalidArgumentError("a token must be one line of ASCII text")
    return f"Bearer {token}".encode() if token else b""
