"""Whom the worker lets in."""

import hashlib
import logging
from pathlib import Path

from outboard.errors import (
    InvalidArgumentError,
    OutboardError,
    PermissionDeniedError,
    UnauthenticatedError,
)
from outboard.wire.tokens import read_token
from outboard_workers.core.front.calls import Caller, header
from outboard_workers.core.front.identity import ANONYMOUS, STRANGER, Identity, Role
from outboard_workers.core.settings import Settings

log = logging.getLogger(__name__)


def refusal(role: Role) -> OutboardError:
    """For a caller whose role is too low."""
    if role is Role.STRANGER:
        return UnauthenticatedError(
            "the token is missing or wrong; send it as 'authorization: Bearer TOKEN', or set "
            "OUTBOARD_TOKEN"
        )
    if role is Role.INFERENCE:
        return PermissionDeniedError("an inference token can only call published models")
    return PermissionDeniedError("this needs an admin token")


class Access:
    """Checks the settings when it is made, so that a mistake is reported before anything starts."""

    def __init__(self, settings: Settings) -> None:
        self._owner = _bearer(settings.token, settings.token_file)
        inference = _bearer(settings.inference_token, settings.inference_token_file)
        if self._owner and settings.no_token:
            log.warning("--no-token or OUTBOARD_NO_TOKEN is ignored, since a token is set")
        is_private = settings.listen.startswith("unix:") and not settings.http_listen
        if not (self._owner or settings.no_token or is_private):
            raise InvalidArgumentError(
                "whoever reaches this port can run code as you, so it needs a token: set "
                "OUTBOARD_TOKEN or --token-file, use 'outboard up', or pass --no-token"
            )
        if inference and self._owner in (b"", inference):
            raise InvalidArgumentError(
                "an inference token restricts nothing unless the worker has another, full token"
            )
        given = (
            (self._owner, "full-token", Role.ADMIN),
            (inference, "inference-token", Role.INFERENCE),
        )
        self._identities = {
            (digest := hashlib.sha256(bearer).digest()): Identity(name, role, digest=digest)
            for bearer, name, role in given
            if bearer
        }

    @property
    def is_open(self) -> bool:
        """Whether it asks for no token."""
        return not self._owner

    @property
    def secret(self) -> bytes:
        """What replicas share and their store lacks, to derive keys from. Empty with no token."""
        return self._owner

    def look_up(self, authorization: str) -> Identity:
        """Whom that header names, which may be STRANGER."""
        if self.is_open:
            return ANONYMOUS
        # perf_analyzer keeps the space after a colon, and a scheme's case does not matter.
        scheme, _, token = authorization.strip().partition(" ")
        digest = hashlib.sha256(f"{scheme.title()} {token}".encode()).digest()
        return self._identities.get(digest, STRANGER)

    def current(self, identity: Identity) -> Identity:
        """What the same secret stands for now. STRANGER, if it was revoked or renamed."""
        now = ANONYMOUS if self.is_open else self._identities.get(identity.digest, STRANGER)
        return now if now.name == identity.name else STRANGER

    def identify(self, caller: Caller, needed: Role = Role.INFERENCE) -> Identity:
        """Who makes this call. It raises if the token lacks that role, or has been revoked."""
        identity = self.look_up(header(caller.invocation_metadata(), "authorization"))
        if identity.role < needed:
            raise refusal(identity.role)
        return identity


def _bearer(token: str, file: Path | None) -> bytes:
    """The header's value for a token, or nothing."""
    token, stored = token.strip(), read_token(file) if file else ""
    if token and stored and token != stored:
        raise InvalidArgumentError(f"a token is set, and {file} holds another; keep one of them")
    token = token or stored
    if not (token.isascii() and token.isprintable()):
        raise InvalidArgumentError("a token must be one line of ASCII text")
    return f"Bearer {token}".encode() if token else b""
