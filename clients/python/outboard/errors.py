"""Every way an Outboard call can fail.

Workers raise these classes and the client raises them again, so this is the one table of reasons
and their gRPC codes. Programs branch on the class or on ``reason``; the message is for people.
"""

from collections.abc import Mapping
from typing import ClassVar

from grpc import StatusCode


class OutboardError(Exception):
    """Any failure. Raised as itself, it is a fault in Outboard."""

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


class InvalidArgumentError(OutboardError):
    """The request is wrong in a way that the message names."""

    reason, code = "INVALID_ARGUMENT", StatusCode.INVALID_ARGUMENT


class InvalidModelError(OutboardError):
    """The file is not a model that this worker can load."""

    reason, code = "INVALID_MODEL", StatusCode.INVALID_ARGUMENT


class ExecutionError(OutboardError):
    """The framework refused to run the model on these inputs."""

    reason, code = "EXECUTION_FAILED", StatusCode.INVALID_ARGUMENT


class NotFiniteError(OutboardError):
    """A loss, gradient or BatchNorm statistic was NaN or infinite, so nothing was applied."""

    reason, code = "NOT_FINITE", StatusCode.INVALID_ARGUMENT


class InvalidCheckpointError(OutboardError):
    """The checkpoint or weights are damaged, or belong to another model. Nothing was changed."""

    reason, code = "INVALID_CHECKPOINT", StatusCode.INVALID_ARGUMENT


class ConversionDivergedError(OutboardError):
    """The converted model's outputs are too far from its source's, so it was not kept."""

    reason, code = "CONVERSION_DIVERGED", StatusCode.FAILED_PRECONDITION


class UnsupportedError(OutboardError):
    """The worker does not offer this method, type or op."""

    reason, code = "UNSUPPORTED", StatusCode.UNIMPLEMENTED


class DeviceNotFoundError(OutboardError):
    """The worker has no such device."""

    reason, code = "DEVICE_NOT_FOUND", StatusCode.NOT_FOUND


class HandleReleasedError(OutboardError):
    """The handle was released, or its object deallocated."""

    reason, code = "HANDLE_RELEASED", StatusCode.NOT_FOUND


class HandleUnknownError(OutboardError):
    """This lease never issued the handle."""

    reason, code = "HANDLE_UNKNOWN", StatusCode.NOT_FOUND


class ModelNotFoundError(OutboardError):
    """No model of this name and version is published."""

    reason, code = "MODEL_NOT_FOUND", StatusCode.NOT_FOUND


class ModelNotReadyError(OutboardError):
    """The published model is loading, restarting or unloaded, or could not load."""

    reason, code = "MODEL_NOT_READY", StatusCode.UNAVAILABLE
    #: The metadata of one that should end by itself.
    PASSING: ClassVar[dict[str, str]] = {"passing": "true"}

    @property
    def passing(self) -> bool:
        return "passing" in self.metadata


class QueueFullError(OutboardError):
    """The published model has as many requests waiting as it may. This one did not run."""

    reason, code = "QUEUE_FULL", StatusCode.RESOURCE_EXHAUSTED


class AlreadyExistsError(OutboardError):
    """The name is taken."""

    reason, code = "ALREADY_EXISTS", StatusCode.ALREADY_EXISTS


class LeaseRequiredError(OutboardError):
    """The call keeps or uses state, and named no lease."""

    reason, code = "LEASE_REQUIRED", StatusCode.FAILED_PRECONDITION


class LeaseLostError(OutboardError):
    """The lease and all its handles are gone. The subclass says why."""


class LeaseClosedError(LeaseLostError):
    """The client closed the lease, or the worker shut down."""

    reason, code = "LEASE_CLOSED", StatusCode.NOT_FOUND


class LeaseExpiredError(LeaseLostError):
    """No call or heartbeat came within the lease's time to live."""

    reason, code = "LEASE_EXPIRED", StatusCode.NOT_FOUND


class LeaseUnknownError(LeaseLostError):
    """The worker has no record of the lease."""

    reason, code = "LEASE_UNKNOWN", StatusCode.NOT_FOUND


class WrongReplicaError(LeaseLostError):
    """Another replica opened the lease, or this one has restarted since."""

    reason, code = "WRONG_REPLICA", StatusCode.FAILED_PRECONDITION


class RuntimeCrashedError(LeaseLostError):
    """The runtime process died."""

    reason, code = "RUNTIME_CRASHED", StatusCode.ABORTED


class RuntimeUnresponsiveError(LeaseLostError):
    """A call went on too long after its caller had left, so its process was killed."""

    reason, code = "RUNTIME_UNRESPONSIVE", StatusCode.ABORTED


class MemoryLimitExceededError(LeaseLostError):
    """The runtime process outgrew its physical memory quota and was killed."""

    reason, code = "MEMORY_LIMIT_EXCEEDED", StatusCode.RESOURCE_EXHAUSTED


class QuotaExceededError(OutboardError):
    """The call would pass the lease's quota of bytes or handles."""

    reason, code = "QUOTA_EXCEEDED", StatusCode.RESOURCE_EXHAUSTED


class OutOfSpaceError(OutboardError):
    """Memory or disk has run out: on the worker's host, or for a client's output."""

    reason, code = "OUT_OF_SPACE", StatusCode.RESOURCE_EXHAUSTED


class LimitExceededError(OutboardError):
    """The request or its reply is past a fixed limit."""

    reason, code = "LIMIT_EXCEEDED", StatusCode.RESOURCE_EXHAUSTED


class TooManyLeasesError(OutboardError):
    """The worker holds as many leases as it may."""

    reason, code = "TOO_MANY_LEASES", StatusCode.RESOURCE_EXHAUSTED


class WorkerBusyError(OutboardError):
    """Too many calls are waiting. This one did not run, and may be sent again."""

    reason, code = "WORKER_BUSY", StatusCode.RESOURCE_EXHAUSTED


class ChecksumMismatchError(OutboardError):
    """The bytes of a transfer changed on the way."""

    reason, code = "CHECKSUM_MISMATCH", StatusCode.DATA_LOSS


class SequenceExpiredError(OutboardError):
    """The reply for this sequence number is no longer kept. The call was not run again."""

    reason, code = "SEQUENCE_EXPIRED", StatusCode.FAILED_PRECONDITION


class UnauthenticatedError(OutboardError):
    """The token is missing or wrong."""

    reason, code = "UNAUTHENTICATED", StatusCode.UNAUTHENTICATED


class PermissionDeniedError(OutboardError):
    """The token does not allow this, or the operator has not turned it on."""

    reason, code = "PERMISSION_DENIED", StatusCode.PERMISSION_DENIED


class WorkerDrainingError(OutboardError):
    """The replica is shutting down, and opens no more leases."""

    reason, code = "DRAINING", StatusCode.UNAVAILABLE


class WorkerUnavailableError(OutboardError):
    """The worker cannot be reached or started."""

    reason, code = "WORKER_UNAVAILABLE", StatusCode.UNAVAILABLE


class WorkerNotInstalledError(OutboardError):
    """The worker's extra is not installed on this machine."""

    reason, code = "WORKER_NOT_INSTALLED", StatusCode.FAILED_PRECONDITION


class DeadlineExceededError(OutboardError):
    """The deadline passed. The call may or may not have been applied."""

    reason, code = "DEADLINE_EXCEEDED", StatusCode.DEADLINE_EXCEEDED


class CancelledError(OutboardError):
    """The caller gave up. The call may or may not have been applied."""

    reason, code = "CANCELLED", StatusCode.CANCELLED
