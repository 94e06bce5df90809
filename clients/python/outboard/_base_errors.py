"""The bases of the classes in ``outboard.errors``, which are generated from errors.proto."""

from collections.abc import Mapping
from typing import ClassVar

from grpc import StatusCode


class OutboardError(Exception):
    """Any failure. Branch on the class or on ``reason``; the message is for people."""

    reason: str = "INTERNAL"
    code: StatusCode = StatusCode.INTERNAL
    _by_reason: ClassVar[dict[str, type["OutboardError"]]] = {}

    def __init__(self, message: str, metadata: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.metadata = dict(metadata or {})

    def __init_subclass__(cls) -> None:
        if "reason" in vars(cls):
            cls._by_reason[cls.reason] = cls

    @classmethod
    def from_reason(
        cls, reason: str, message: str, metadata: Mapping[str, str] | None = None
    ) -> "OutboardError":
        """Rebuild an error. A reason from a newer worker is kept on the base class."""
        error = cls._by_reason.get(reason, OutboardError)(message, metadata)
        error.reason = reason
        return error

    def copy(self) -> "OutboardError":
        """The same error with no traceback, for raising more than once."""
        return self.from_reason(self.reason, self.message, self.metadata)


class LeaseLostError(OutboardError):
    """The lease and all its handles are gone. The subclass says why."""
