package outboard;

import com.google.protobuf.Message;
import io.grpc.CallOptions;
import io.grpc.Channel;
import io.grpc.ClientCall;
import io.grpc.ClientInterceptors;
import io.grpc.Deadline;
import io.grpc.Grpc;
import io.grpc.ManagedChannel;
import io.grpc.Metadata;
import io.grpc.MethodDescriptor;
import io.grpc.Status;
import io.grpc.StatusRuntimeException;
import io.grpc.stub.ClientCalls;
import io.grpc.stub.MetadataUtils;
import java.util.List;
import java.util.Map;
import java.util.UUID;
import java.util.concurrent.ThreadLocalRandom;
import java.util.concurrent.TimeUnit;
import java.util.function.Supplier;
import outboard.v1.ClientPolicy;
import outboard.v1.Protocol;

/** A channel to one worker: credentials, retries, and gRPC statuses turned into exceptions. */
final class Connection {
  // For a name with several addresses: a lease keeps to one, and calls with no state go to all.
  static final Map<String, ?> ONE_REPLICA =
      Map.of("pick_first", Map.of("shuffleAddressList", true));
  static final Map<String, ?> EVERY_REPLICA = Map.of("round_robin", Map.of());

  static final Protocol PROTOCOL = Protocol.getDefaultInstance();
  static final ClientPolicy POLICY = ClientPolicy.getDefaultInstance();

  private final Endpoint endpoint;
  private final String address;
  private final ManagedChannel channel;

  Connection(Endpoint endpoint, String address, Map<String, ?> balancing) {
    this.endpoint = endpoint;
    this.address = address;
    try {
      channel =
          Grpc.newChannelBuilder(DnsResolver.target(address), endpoint.credentials)
              .overrideAuthority(endpoint.authority())
              .disableServiceConfigLookUp()
              .defaultServiceConfig(Map.of("loadBalancingConfig", List.of(balancing)))
              .disableRetry()
              .maxInboundMessageSize(PROTOCOL.getMaxMessageBytes())
              .keepAliveTime(POLICY.getKeepaliveTimeMs(), TimeUnit.MILLISECONDS)
              .keepAliveTimeout(POLICY.getKeepaliveTimeoutMs(), TimeUnit.MILLISECONDS)
              .intercept(endpoint.interceptors)
              .build();
    } catch (RuntimeException e) { // gRPC has no one type for a bad address, key or certificate.
      throw OutboardException.invalid("cannot dial " + address + ": " + e.getMessage());
    }
  }

  /** Another to the same replica. */
  Connection spare() {
    return new Connection(endpoint, address, ONE_REPLICA);
  }

  static Metadata.Key<String> key(String name) {
    return Metadata.Key.of(name, Metadata.ASCII_STRING_MARSHALLER);
  }

  /** The channel with the token and these headers. */
  Channel with(Map<String, String> headers) {
    var metadata = new Metadata();
    headers.forEach((name, value) -> metadata.put(key(name), value));
    if (!endpoint.token.isEmpty()) {
      metadata.put(key("authorization"), "Bearer " + endpoint.token);
    }
    String requestId = endpoint.requestIds.get();
    if (requestId != null) {
      metadata.put(key(PROTOCOL.getRequestIdHeader()), requestId);
    }
    return ClientInterceptors.intercept(
        channel, MetadataUtils.newAttachHeadersInterceptor(metadata));
  }

  <Q, R> ClientCall<Q, R> start(
      MethodDescriptor<Q, R> method, Map<String, String> headers, Deadline deadline) {
    var options = CallOptions.DEFAULT.withMaxOutboundMessageSize(PROTOCOL.getMaxMessageBytes());
    return with(headers).newCall(method, options.withDeadline(deadline));
  }

  /**
   * The call is retried, so it must be repeatable, or carry a sequence number or a request_id. The
   * exception is a step of a model with state, which is not sent again if it may have arrived.
   */
  <Q, R> R call(
      MethodDescriptor<Q, R> method, Q request, Map<String, String> headers, Deadline deadline) {
    if (method.getType() != MethodDescriptor.MethodType.UNARY) {
      throw OutboardException.invalid(method.getFullMethodName() + " is a stream");
    }
    Q sent = withRequestId(request);
    return retrying(
        deadline,
        !Inference.hasSequenceId(request),
        () -> ClientCalls.blockingUnaryCall(start(method, headers, deadline), sent));
  }

  /** Fills an empty request_id, so that the store applies a change once. */
  @SuppressWarnings("unchecked") // A message's builder builds the same type.
  private static <Q> Q withRequestId(Q request) {
    if (request instanceof Message message) {
      var field = message.getDescriptorForType().findFieldByName("request_id");
      if (field != null && message.getField(field).equals("")) {
        return (Q) message.toBuilder().setField(field, UUID.randomUUID().toString()).build();
      }
    }
    return request;
  }

  <T> T once(Supplier<T> attempt) {
    try {
      return attempt.get();
    } catch (StatusRuntimeException e) {
      throw channel.isShutdown() ? OutboardException.closed() : OutboardException.from(e, address);
    }
  }

  <T> T retrying(Deadline deadline, Supplier<T> attempt) {
    return retrying(deadline, true, attempt);
  }

  private <T> T retrying(Deadline deadline, boolean repeatable, Supplier<T> attempt) {
    Deadline giveUp = null;
    long pause = POLICY.getMinRetryPauseMs();
    for (; ; pause = Math.min(2 * pause, POLICY.getMaxRetryPauseMs())) {
      try {
        return once(attempt);
      } catch (OutboardException e) {
        if (giveUp == null) {
          giveUp = Endpoint.after(endpoint.retryFor);
          giveUp = deadline == null ? giveUp : giveUp.minimum(deadline);
        }
        long wait = ThreadLocalRandom.current().nextLong(pause / 2, pause);
        if (!e.isTransient() || giveUp.timeRemaining(TimeUnit.MILLISECONDS) < wait) {
          throw e;
        }
        channel.resetConnectBackoff(); // Its own grows to minutes.
        if (!repeatable && e.reason() == Reason.WORKER_UNAVAILABLE) {
          throw e;
        }
        sleep(wait);
      }
    }
  }

  void close() {
    channel.shutdownNow();
  }

  static OutboardException interrupted() {
    Thread.currentThread().interrupt();
    return OutboardException.of(Reason.CANCELLED, Status.CANCELLED, "the thread was interrupted");
  }

  private static void sleep(long milliseconds) {
    try {
      Thread.sleep(milliseconds);
    } catch (InterruptedException e) {
      throw interrupted();
    }
  }
}
