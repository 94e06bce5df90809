"""The keys with which a job's members sign their rendezvous. The store never holds one.

Each comes from one of the worker's tokens. A member signs with all that it has, and two can work
together if they share any. So tokens can be replaced while a job runs, on one replica at a time.
"""

import hashlib
import hmac
import secrets
from collections.abc import Iterable
from functools import lru_cache

from outboard_workers.core.front.auth import Access
from outboard_workers.core.front.identity import Role

#: Each key takes a while to compute.
_MOST_TOKENS = 4
_ROUNDS = 100_000
_DIGEST_BYTES = 32


class Keyring:
    """A member's keys. It only gains any, so it never loses the one that it shares with another."""

    def __init__(self, keys: Iterable[bytes]) -> None:
        self._keys = frozenset(keys)

    def add(self, other: "Keyring") -> None:
        self._keys |= other._keys

    @property
    def checks(self) -> list[bytes]:
        """They tell which keys it has, without giving those away."""
        return sorted(_derive(key, "check") for key in self._keys)

    def sign(self, *parts: object) -> bytes:
        return b"".join(sorted(_derive(key, *parts) for key in self._keys))

    def verify(self, signature: bytes, *parts: object) -> bool:
        ours = [_derive(key, *parts) for key in self._keys]
        starts = range(0, len(signature), _DIGEST_BYTES)
        theirs = (signature[at : at + _DIGEST_BYTES] for at in starts)
        return any(hmac.compare_digest(given, each) for given in theirs for each in ours)


class Keys:
    def __init__(self, access: Access) -> None:
        self._access = access
        #: For a worker that has only inference tokens, which then trains alone.
        self._own = secrets.token_bytes()

    def of(self, job_id: str) -> Keyring:
        """From the first tokens, admins before users. An inference token must not sign code."""
        trusted = [each for each in self._access.identities if each.role >= Role.USER]
        trusted.sort(key=lambda each: (-each.role, each.name))
        digests = [each.digest for each in trusted[:_MOST_TOKENS]] or [self._own]
        return Keyring(_derive(_stretched(digest), job_id) for digest in digests)


@lru_cache(2 * _MOST_TOKENS)
def _stretched(digest: bytes) -> bytes:
    """Slow to compute, since whoever reads the store could test guesses of a token."""
    return hashlib.pbkdf2_hmac("sha256", digest, b"outboard jobs", _ROUNDS)


def _derive(key: bytes, *parts: object) -> bytes:
    return hmac.digest(key, repr(parts).encode(), hashlib.sha256)
