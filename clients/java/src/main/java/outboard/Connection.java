package outboard;

import com.google.protobuf.Message;
import io.grpc.CallOptions;
import io.grpc.Channel;
import io.grpc.ClientCall;
import io.grpc.ClientInterceptors;
import io.grpc.Context;
import io.grpc.Deadline;
import io.grpc.Grpc;
import io.grpc.ManagedChannel;
import io.grpc.Metadata;
import io.grpc.MethodDescriptor;
import io.grpc.Status;
import io.grpc.StatusRuntimeException;
import io.grpc.stub.ClientCalls;
import io.grpc.stub.MetadataUtils;
import io.grpc.stub.StreamObserver;
import java.util.List;
import java.util.Map;
import java.util.UUID;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ThreadLocalRandom;
import java.util.concurrent.TimeUnit;
import java.util.function.Consumer;
import java.util.function.Function;
import java.util.function.Supplier;
import outboard.v1.ClientPolicy;
import outboard.v1.FileNames;
import outboard.v1.Protocol;

/** A channel to one worker: credentials, retries, and gRPC statuses turned into exceptions. */
final class Connection {
  // For a name with several addresses: a lease keeps to one, and calls with no state go to all.
  static final Map<String, ?> ONE_REPLICA =
      Map.of("pick_first", Map.of("shuffleAddressList", true));
  static final Map<String, ?> EVERY_REPLICA = Map.of("round_robin", Map.of());

  static final Protocol PROTOCOL = Protocol.getDefaultInstance();
  static final ClientPolicy POLICY = ClientPolicy.getDefaultInstance();
  static final FileNames FILE_NAMES = FileNames.getDefaultInstance();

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
              .enableRetry() // With no policy, only what never reached the worker is sent again.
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
    return with(headers).newCall(method, by(deadline));
  }

  private static CallOptions by(Deadline deadline) {
    var options = CallOptions.DEFAULT.withMaxOutboundMessageSize(PROTOCOL.getMaxMessageBytes());
    return options.withDeadline(deadline);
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
        () -> {
          try {
            return ClientCalls.blockingUnaryCall(start(method, headers, deadline), sent);
          } catch (StatusRuntimeException e) {
            throw translated(asOutage(e, Context.current()));
          }
        });
  }

  /** A worker that is stopping cancels the calls that reach it, which another may answer. */
  private static Throwable asOutage(Throwable failure, Context context) {
    Status status = Status.fromThrowable(failure);
    boolean byCaller = context.isCancelled() || status.getCause() instanceof InterruptedException;
    return status.getCode() != Status.Code.CANCELLED || byCaller
        ? failure
        : Status.UNAVAILABLE
            .withDescription(status.getDescription())
            .asRuntimeException(Status.trailersFromThrowable(failure));
  }

  /** Like {@link #call}, but no thread waits. Cancelling the future cancels the call. */
  <Q, R, T> CompletableFuture<T> callAsync(
      MethodDescriptor<Q, R> method, Q request, Deadline deadline, Function<R, T> convert) {
    var context = Context.current().withCancellation();
    CompletableFuture<T> future = Background.futureFor(context);
    var backoff = new Backoff(deadline, !Inference.hasSequenceId(request));
    Channel named = with(Map.of()); // On the caller's thread, which knows its request's id.
    class Attempt implements Runnable, StreamObserver<R> {
      private R reply;

      @Override
      public void run() {
        context.run(
            () -> ClientCalls.asyncUnaryCall(named.newCall(method, by(deadline)), request, this));
      }

      @Override
      public void onNext(R response) {
        reply = response;
      }

      @Override
      public void onCompleted() {
        future.completeAsync(() -> convert.apply(reply), Runnable::run);
      }

      @Override
      public void onError(Throwable failure) {
        try {
          long pause = backoff.after(translated(asOutage(failure, context)));
          CompletableFuture.delayedExecutor(pause, TimeUnit.MILLISECONDS, Background.THREADS)
              .execute(this);
        } catch (OutboardException e) {
          future.completeExceptionally(e);
        }
      }
    }
    new Attempt().run();
    return future;
  }

  /** Gives each response of a server's stream to a consumer. It is not retried. */
  <Q, R> void read(
      MethodDescriptor<Q, R> method,
      Q request,
      Map<String, String> headers,
      Deadline deadline,
      Consumer<? super R> consumer) {
    var call = start(method, headers, deadline);
    try {
      ClientCalls.blockingServerStreamingCall(call, request).forEachRemaining(consumer);
    } catch (StatusRuntimeException e) {
      throw translated(e);
    } finally {
      call.cancel("the reader has finished", null);
    }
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
      throw translated(e);
    }
  }

  private OutboardException translated(Throwable cause) {
    return channel.isShutdown()
        ? OutboardException.closed()
        : OutboardException.from(cause, address);
  }

  <T> T retrying(Deadline deadline, Supplier<T> attempt) {
    return retrying(deadline, true, attempt);
  }

  private <T> T retrying(Deadline deadline, boolean repeatable, Supplier<T> attempt) {
    for (var backoff = new Backoff(deadline, repeatable); ; ) {
      try {
        return once(attempt);
      } catch (OutboardException e) {
        sleep(backoff.after(e));
      }
    }
  }

  /** The pauses between the attempts of one call. */
  final class Backoff {
    private final Deadline deadline;
    private final boolean repeatable;
    private Deadline giveUp;
    private long longest;

    Backoff(Deadline deadline, boolean repeatable) {
      this.deadline = deadline;
      this.repeatable = repeatable;
    }

    /** Starts again, for a stream that has made progress. */
    void reset() {
      giveUp = null;
    }

    /** The milliseconds to wait. It throws the failure if there is to be no other attempt. */
    long after(OutboardException failure) {
      if (!failure.isTransient()) {
        throw failure;
      }
      long pause = next(failure);
      if (!repeatable && failure.reason() == Reason.WORKER_UNAVAILABLE) {
        throw failure;
      }
      return pause;
    }

    /** The same, whatever the failure's reason. */
    long next(OutboardException failure) {
      if (giveUp == null) {
        giveUp = Endpoint.after(endpoint.retryFor);
        giveUp = deadline == null ? giveUp : giveUp.minimum(deadline);
        longest = POLICY.getMinRetryPauseMs();
      }
      long pause = ThreadLocalRandom.current().nextLong(longest / 2, longest);
      longest = Math.min(2 * longest, POLICY.getMaxRetryPauseMs());
      if (giveUp.timeRemaining(TimeUnit.MILLISECONDS) < pause) {
        throw failure;
      }
      channel.resetConnectBackoff(); // Its own grows to minutes.
      return pause;
    }
  }

  void close() {
    channel.shutdownNow();
  }

  static OutboardException interrupted() {
    Thread.currentThread().interrupt();
    return OutboardException.of(Reason.CANCELLED, Status.CANCELLED, "the thread was interrupted");
  }

  static void sleep(long milliseconds) {
    try {
      Thread.sleep(milliseconds);
    } catch (InterruptedException e) {
      throw interrupted();
    }
  }
}
