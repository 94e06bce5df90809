"""Whom the worker lets in."""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

from outboard.errors import (
    InvalidArgumentError,
    OutboardError,
    PermissionDeniedError,
    UnauthenticatedError,
    WorkerBusyError,
)
from outboard.wire.text import decode_text
from outboard_workers.core.front.calls import Caller, header
from outboard_workers.core.front.identity import (
    ANONYMOUS,
    STRANGER,
    Identity,
    Role,
    digest_of,
    hashed,
)
from outboard_workers.core.front.reloading import WatchedFiles
from outboard_workers.core.front.tokens_file import parse_tokens
from outboard_workers.core.settings import Settings

log = logging.getLogger(__name__)

#: The settings that give tokens, as their flags spell them.
_FULL, _INFERENCE, _NAMED = "token", "inference-token", "tokens"
_NAMES = {Role.ADMIN: "full-token", Role.INFERENCE: "inference-token"}
_RESTRICTS_NOTHING = "an inference token restricts nothing unless the worker has another, full one"


def refusal(role: Role) -> OutboardError:
    """For a caller whose role is too low."""
    if role is Role.STRANGER:
        return UnauthenticatedError(
            "the token is missing, wrong or revoked; send it as 'authorization: Bearer TOKEN', or "
            "set OUTBOARD_TOKEN"
        )
    if role is Role.INFERENCE:
        return PermissionDeniedError("an inference token can only call published models")
    return PermissionDeniedError("this needs an admin token")


class Access:
    """Checks the settings when it is made, so that a mistake is reported before anything starts."""

    def __init__(self, settings: Settings) -> None:
        #: Whether it asks for no token. No change to a file can open a worker.
        self.is_open = not (settings.token.strip() or settings.token_file or settings.tokens)
        self.files: list[WatchedFiles] = []
        self._by_setting: Mapping[str, Sequence[Identity]] = {}
        #: By their digests, so the time of a look-up tells nothing of any secret.
        self._identities: Mapping[bytes, Identity] = {}
        self._in_flight: Counter[str] = Counter()
        self._lock = threading.Lock()
        self._add_single(_FULL, Role.ADMIN, settings.token, settings.token_file)
        self._add_single(
            _INFERENCE, Role.INFERENCE, settings.inference_token, settings.inference_token_file
        )
        if settings.tokens:
            self._watch(_NAMED, _NAMED, settings.tokens, parse_tokens)
        is_private = settings.listen.startswith("unix:") and not settings.http_listen
        if not self.is_open:
            if not self._identities:
                raise InvalidArgumentError(f"{settings.tokens} lists no token, so none could call")
            if settings.no_token:
                log.warning("--no-token or OUTBOARD_NO_TOKEN is ignored, since a token is set")
        elif not (settings.no_token or is_private):
            raise InvalidArgumentError(
                "whoever reaches this port can run code as you, so it needs a token: set "
                "OUTBOARD_TOKEN, --token-file or --tokens, use 'outboard up', or pass --no-token"
            )
        elif self._identities:
            raise InvalidArgumentError(_RESTRICTS_NOTHING)

    @property
    def identities(self) -> list[Identity]:
        return [ANONYMOUS] if self.is_open else list(self._identities.values())

    def names(self) -> set[str]:
        return {each.name for each in self.identities}

    def look_up(self, authorization: str) -> Identity:
        """Whom that header names, which may be STRANGER."""
        if self.is_open:
            return ANONYMOUS
        # perf_analyzer keeps the space after a colon, and a scheme's case does not matter.
        scheme, _, token = authorization.strip().partition(" ")
        if scheme.lower() != "bearer":
            return STRANGER
        return self._identities.get(hashed(token), STRANGER)

    def identify(self, caller: Caller, needed: Role = Role.INFERENCE) -> Identity:
        """Who makes this call. It raises if the token lacks that role, or has been revoked."""
        if self.is_open:
            return ANONYMOUS
        identity = self.look_up(header(caller.invocation_metadata(), "authorization"))
        if identity.role < needed:
            raise refusal(identity.role)
        return identity

    def current(self, identity: Identity) -> Identity:
        """What the same secret stands for now. STRANGER, if it was revoked or renamed."""
        now = ANONYMOUS if self.is_open else self._identities.get(identity.digest, STRANGER)
        return now if now.name == identity.name else STRANGER

    @contextmanager
    def counting(self, identity: Identity) -> Iterator[None]:
        """Holds one of the token's ``max_requests``, over gRPC and HTTP together."""
        name, most = identity.name, identity.max_requests
        with self._lock:
            if most is not None and self._in_flight[name] >= most:
                raise WorkerBusyError(
                    f"the token {name!r} is at its max_requests of {most} in flight; try again soon"
                )
            self._in_flight[name] += 1
        try:
            yield
        finally:
            with self._lock:
                self._in_flight[name] -= 1

    def _add_single(self, setting: str, role: Role, token: str, file: Path | None) -> None:
        """A token from its own flag is one with a fixed name, no prefix and no limits."""
        given = token.strip()

        def named(secret: str) -> list[Identity]:
            return [Identity(_NAMES[role], role, digest=digest_of(secret))]

        def parse(content: bytes) -> list[Identity]:
            if not (stored := decode_text(content).strip()):
                raise ValueError("it is empty")
            if given not in ("", stored):
                raise ValueError(f"--{setting} is set, and the file holds another; keep just one")
            return named(stored)

        if file:
            self._watch(f"{setting}-file", setting, file, parse)
        elif given:
            try:
                self._replace(setting, named(given))
            except ValueError as error:
                raise InvalidArgumentError(str(error)) from None

    def _watch(
        self, flag: str, setting: str, file: Path, parse: Callable[[bytes], list[Identity]]
    ) -> None:
        self.files.append(
            WatchedFiles(flag, [file], lambda read: self._replace(setting, parse(read[0])))
        )

    def _replace(self, setting: str, identities: Sequence[Identity]) -> None:
        by_setting = {**self._by_setting, setting: identities}
        before, self._identities = self._identities, _by_digest(by_setting)
        self._by_setting = by_setting
        for identity in before.values():
            if identity.digest not in self._identities:
                log.info("the token %r is revoked, or has a new secret", identity.name)
        _warn_of_overlaps(identities)


def _by_digest(by_setting: Mapping[str, Sequence[Identity]]) -> dict[bytes, Identity]:
    table: dict[bytes, Identity] = {}
    names: set[str] = set()
    for setting in (_NAMED, _FULL, _INFERENCE):
        for identity in by_setting.get(setting, ()):
            if not (twin := table.get(identity.digest)):
                if identity.name in names:
                    raise ValueError(f"two tokens have the name {identity.name!r}")
                table[identity.digest] = identity
                names.add(identity.name)
            elif twin.name == _NAMES[Role.ADMIN] and setting == _INFERENCE:
                raise ValueError(_RESTRICTS_NOTHING)
            elif setting == _NAMED:
                raise ValueError(f"{twin.name!r} and {identity.name!r} have the same token")
            elif twin.role is not identity.role or twin.prefix:
                # Or to delete its entry would be to promote it.
                raise ValueError(
                    f"the token of {twin.name!r} is also that of --{setting} or its variable, "
                    "which gives it other rights; keep just one"
                )
            else:
                log.warning("%r is also --%s, so revoking it takes both", twin.name, setting)
    return table


def _warn_of_overlaps(identities: Sequence[Identity]) -> None:
    """To have "search-" cover "search-eu-" is a choice, but hardly "ads" and "adsense"."""
    prefixes = sorted({each.prefix for each in identities})
    for shorter, longer in pairwise(prefixes):
        if shorter[-1:].isalnum() and longer.startswith(shorter):
            log.warning("the prefix %r also covers %r; end it with '-'", shorter, longer)
