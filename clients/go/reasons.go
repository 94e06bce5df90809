package outboard

// Reason says why a call failed. It is an error itself, for use with errors.Is:
//
//	if errors.Is(err, outboard.QuotaExceeded) { ... }
//
// docs/reference/errors.md says what each means. A newer worker may send one that is not listed here.
type Reason string

func (r Reason) Error() string { return string(r) }

// After these the lease lives on.
const (
	Internal           Reason = "INTERNAL"
	InvalidArgument    Reason = "INVALID_ARGUMENT"
	InvalidModel       Reason = "INVALID_MODEL"
	ExecutionFailed    Reason = "EXECUTION_FAILED"
	ConversionDiverged Reason = "CONVERSION_DIVERGED"
	NotFinite          Reason = "NOT_FINITE"
	InvalidCheckpoint  Reason = "INVALID_CHECKPOINT"
	Unsupported        Reason = "UNSUPPORTED"
	DeviceNotFound     Reason = "DEVICE_NOT_FOUND"
	HandleReleased     Reason = "HANDLE_RELEASED"
	HandleUnknown      Reason = "HANDLE_UNKNOWN"
	ModelNotFound      Reason = "MODEL_NOT_FOUND"
	ModelNotReady      Reason = "MODEL_NOT_READY"
	QueueFull          Reason = "QUEUE_FULL"
	AlreadyExists      Reason = "ALREADY_EXISTS"
	LeaseRequired      Reason = "LEASE_REQUIRED"
	QuotaExceeded      Reason = "QUOTA_EXCEEDED"
	OutOfSpace         Reason = "OUT_OF_SPACE"
	LimitExceeded      Reason = "LIMIT_EXCEEDED"
	TooManyLeases      Reason = "TOO_MANY_LEASES"
	WorkerBusy         Reason = "WORKER_BUSY"
	ChecksumMismatch   Reason = "CHECKSUM_MISMATCH"
	SequenceExpired    Reason = "SEQUENCE_EXPIRED"
	Unauthenticated    Reason = "UNAUTHENTICATED"
	PermissionDenied   Reason = "PERMISSION_DENIED"
	Draining           Reason = "DRAINING"
	WorkerUnavailable  Reason = "WORKER_UNAVAILABLE"
	DeadlineExceeded   Reason = "DEADLINE_EXCEEDED"
	Cancelled          Reason = "CANCELLED"
)

// After these it is gone, so they also match ErrLeaseLost.
const (
	LeaseClosed         Reason = "LEASE_CLOSED"
	LeaseExpired        Reason = "LEASE_EXPIRED"
	LeaseUnknown        Reason = "LEASE_UNKNOWN"
	WrongReplica        Reason = "WRONG_REPLICA"
	RuntimeCrashed      Reason = "RUNTIME_CRASHED"
	RuntimeUnresponsive Reason = "RUNTIME_UNRESPONSIVE"
	MemoryLimitExceeded Reason = "MEMORY_LIMIT_EXCEEDED"
)

func (r Reason) endsLease() bool {
	switch r {
	case LeaseClosed, LeaseExpired, LeaseUnknown, WrongReplica,
		RuntimeCrashed, RuntimeUnresponsive, MemoryLimitExceeded:
		return true
	}
	return false
}
