package outboard;

import java.util.Arrays;
import java.util.EnumSet;

/** Why a call failed. docs/reference/errors.md says what each means. */
public enum Reason {
  INTERNAL,
  INVALID_ARGUMENT,
  INVALID_MODEL,
  EXECUTION_FAILED,
  NOT_FINITE,
  CONVERSION_DIVERGED,
  INVALID_CHECKPOINT,
  UNSUPPORTED,
  DEVICE_NOT_FOUND,
  HANDLE_RELEASED,
  HANDLE_UNKNOWN,
  MODEL_NOT_FOUND,
  MODEL_NOT_READY,
  QUEUE_FULL,
  ALREADY_EXISTS,
  LEASE_REQUIRED,
  QUOTA_EXCEEDED,
  OUT_OF_SPACE,
  LIMIT_EXCEEDED,
  TOO_MANY_LEASES,
  WORKER_BUSY,
  CHECKSUM_MISMATCH,
  SEQUENCE_EXPIRED,
  UNAUTHENTICATED,
  PERMISSION_DENIED,
  DRAINING,
  WORKER_UNAVAILABLE,
  DEADLINE_EXCEEDED,
  CANCELLED,

  // These end the lease.
  LEASE_CLOSED,
  LEASE_EXPIRED,
  LEASE_UNKNOWN,
  WRONG_REPLICA,
  RUNTIME_CRASHED,
  RUNTIME_UNRESPONSIVE,
  MEMORY_LIMIT_EXCEEDED,

  /** From a newer worker. {@link OutboardException#reasonName} has its name. */
  UNRECOGNIZED;

  boolean endsLease() {
    return EnumSet.range(LEASE_CLOSED, MEMORY_LIMIT_EXCEEDED).contains(this);
  }

  static Reason named(String name) {
    return Arrays.stream(values())
        .filter(reason -> reason.name().equals(name))
        .findAny()
        .orElse(UNRECOGNIZED);
  }
}
