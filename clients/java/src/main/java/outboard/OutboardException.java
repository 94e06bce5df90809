package outboard;

import static outboard.Connection.PROTOCOL;

import io.grpc.Metadata;
import io.grpc.Status;
import java.io.IOException;
import java.util.Arrays;
import java.util.HashMap;
import java.util.Map;
import java.util.Objects;

/** The failure of a call. Branch on its {@link #reason}; the message is for people. */
public class OutboardException extends RuntimeException {
  private static final long serialVersionUID = 1L;
  private static final String METADATA_PREFIX = PROTOCOL.getMetadataTrailerPrefix();

  private final String reasonName;
  private final Status.Code code;
  private final HashMap<String, String> metadata;
  private final String requestId;

  OutboardException(String reason, Status status, Map<String, String> metadata, String requestId) {
    super(reason + ": " + status.getDescription(), status.getCause());
    this.reasonName = reason;
    this.code = status.getCode();
    this.metadata = new HashMap<>(metadata);
    this.requestId = requestId;
  }

  OutboardException(OutboardException original) {
    super(original.getMessage(), original.getCause());
    this.reasonName = original.reasonName;
    this.code = original.code;
    this.metadata = original.metadata;
    this.requestId = original.requestId;
  }

  /** Why the call failed. */
  public Reason reason() {
    return Arrays.stream(Reason.values())
        .filter(reason -> reason.name().equals(reasonName))
        .findAny()
        .orElse(Reason.UNRECOGNIZED);
  }

  /** The reason as the worker spelled it, even if this library does not know it. */
  public String reasonName() {
    return reasonName;
  }

  /** The canonical gRPC code. */
  public Status.Code code() {
    return code;
  }

  /** Details, such as the "step" of a batch that failed. */
  public Map<String, String> metadata() {
    return Map.copyOf(metadata);
  }

  /** Finds the call in the worker's log. Empty if no worker answered. */
  public String requestId() {
    return requestId;
  }

  /** Whether the same call may succeed in a moment. */
  boolean isTransient() {
    return switch (reason()) {
      case WORKER_UNAVAILABLE, WORKER_BUSY -> true;
      default -> metadata.containsKey(PROTOCOL.getTransientKey());
    };
  }

  static OutboardException of(Reason reason, Status status, String message) {
    return of(reason.name(), status.withDescription(message), Map.of(), "");
  }

  static OutboardException invalid(String message) {
    return of(Reason.INVALID_ARGUMENT, Status.INVALID_ARGUMENT, message);
  }

  static OutboardException closed() {
    return of(Reason.LEASE_CLOSED, Status.NOT_FOUND, "the client is closed; connect again");
  }

  static OutboardException from(Throwable failure, String address) {
    Status status = Status.fromThrowable(failure);
    Metadata trailers =
        Objects.requireNonNullElseGet(Status.trailersFromThrowable(failure), Metadata::new);
    String reason = trailers.get(Connection.key(PROTOCOL.getReasonTrailer()));
    if (reason == null) {
      // Older gRPCs call a write to a connection that has just broken UNKNOWN.
      boolean broken = status.getCause() instanceof IOException;
      return fromTransport(broken ? unavailable(status) : status, address);
    }
    Map<String, String> metadata = new HashMap<>();
    for (String key : trailers.keys()) {
      if (key.startsWith(METADATA_PREFIX)) {
        metadata.put(key.substring(METADATA_PREFIX.length()), trailers.get(Connection.key(key)));
      }
    }
    String requestId = trailers.get(Connection.key(PROTOCOL.getRequestIdHeader()));
    return of(reason, status, metadata, Objects.requireNonNullElse(requestId, ""));
  }

  private static Status unavailable(Status status) {
    return Status.UNAVAILABLE.withDescription(status.getDescription()).withCause(status.getCause());
  }

  private static OutboardException fromTransport(Status status, String address) {
    Reason reason = Reason.fromTransport(status.getCode());
    String detail = status.getDescription();
    if (reason == Reason.WORKER_UNAVAILABLE) {
      detail = "check that it runs, and whether it expects TLS (" + detail + ")";
    }
    return of(reason, status, "the worker at " + address + ": " + detail);
  }

  private static OutboardException of(
      String reason, Status status, Map<String, String> metadata, String requestId) {
    var failure = new OutboardException(reason, status, metadata, requestId);
    return failure.reason().endsLease ? new LeaseLostException(failure) : failure;
  }
}
