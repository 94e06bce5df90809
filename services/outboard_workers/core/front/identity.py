"""Who makes a call, as its token says."""

import enum
import hashlib
from dataclasses import dataclass, field

from outboard.errors import PermissionDeniedError
from outboard.v1 import options_pb2
from outboard.wire.methods import Method


class Role(enum.IntEnum):
    """Each may do all that the one before may."""

    STRANGER = 0
    INFERENCE = options_pb2.ROLE_INFERENCE
    USER = options_pb2.ROLE_USER
    ADMIN = options_pb2.ROLE_ADMIN

    @classmethod
    def needed_for(cls, method: Method) -> "Role":
        """A method whose proto declares no role is open to no team."""
        return cls(method.role or cls.ADMIN)

    def __str__(self) -> str:
        return self.name.lower()


@dataclass(frozen=True, slots=True)
class Identity:
    """A token as it stood at one moment. ``Access.identify`` gives that of the call in hand."""

    #: Unique among the worker's tokens, and no secret.
    name: str
    role: Role
    #: Of the names of the models, data sets and jobs that it may see and touch.
    prefix: str = ""
    #: None: only the worker's own limit.
    max_leases: int | None = None
    max_jobs: int | None = None
    max_requests: int | None = None
    #: Of the secret, which may change while the name stays.
    digest: bytes = field(default=b"", repr=False)

    def sees(self, name: str) -> bool:
        return name.startswith(self.prefix)

    def check_name(self, name: str, kind: str) -> None:
        """Decided from the name alone, so the answer is the same whether or not it is in use."""
        if not name.startswith(self.prefix):
            raise PermissionDeniedError(
                f"the token {self.name!r} only reaches {kind}s whose names start with "
                f"{self.prefix!r}"
            )

    def oversees(self, owner: "Identity") -> bool:
        """Whether it may list and end that owner's leases."""
        return self.name == owner.name or (self.role is Role.ADMIN and self.sees(owner.prefix))


STRANGER = Identity("", Role.STRANGER)
#: Every caller of a worker that has no token.
ANONYMOUS = Identity("anonymous", Role.ADMIN)


def hashed(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()


def digest_of(token: str) -> bytes:
    """That of a token that the operator gives, which must fit in a header."""
    if not (token.isascii() and token.isprintable()):
        raise ValueError("a token must be one line of ASCII text")
    return hashed(token)
