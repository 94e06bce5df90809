package outboard;

import static outboard.Connection.POLICY;
import static outboard.Connection.PROTOCOL;
import static outboard.Conversions.duration;

import com.google.protobuf.DescriptorProtos.MethodOptions;
import com.google.protobuf.DescriptorProtos.MethodOptions.IdempotencyLevel;
import io.grpc.Context;
import io.grpc.Deadline;
import io.grpc.MethodDescriptor;
import io.grpc.protobuf.ProtoMethodDescriptorSupplier;
import io.grpc.stub.ClientCalls;
import java.time.Duration;
import java.util.ArrayList;
import java.util.Collection;
import java.util.Collections;
import java.util.HashSet;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicLong;
import java.util.concurrent.atomic.AtomicReference;
import java.util.function.Consumer;
import java.util.function.Function;
import java.util.function.Supplier;
import outboard.v1.CloseLeaseRequest;
import outboard.v1.HandleServiceGrpc;
import outboard.v1.HeartbeatRequest;
import outboard.v1.HeartbeatResponse;
import outboard.v1.LeaseServiceGrpc;
import outboard.v1.OpenLeaseResponse;
import outboard.v1.OptionsProto;
import outboard.v1.ReleaseRequest;

/** The protocol under a {@link Lease}: sequence numbers, heartbeats, releases and the end. */
final class Session {
  private static final Duration CLEANUP_TIME = Duration.ofMillis(POLICY.getCleanupTimeoutMs());

  final Connection connection;
  final Map<String, String> named;

  private final String id;
  private final AtomicLong sequence = new AtomicLong();
  private final AtomicReference<OutboardException> lost = new AtomicReference<>();
  private final CountDownLatch ended = new CountDownLatch(1);

  // Handles to release, in order. They stay until the worker has answered, so that no later call
  // overtakes a release: releasing a guard changes what calls do.
  private final List<Long> garbage = Collections.synchronizedList(new ArrayList<>());
  // The numbers of calls whose outcome is unknown, and whose handles nobody else could release.
  private final List<Long> abandoned = Collections.synchronizedList(new ArrayList<>());

  Session(Connection connection, String id) {
    this.connection = connection;
    this.id = id;
    this.named = Map.of(PROTOCOL.getLeaseHeader(), id);
  }

  /** Makes a call with headers that apply it once, however many attempts it takes. */
  <T> T numbered(Function<Map<String, String>, T> call) {
    long number = sequence.incrementAndGet();
    try {
      return call.apply(
          Map.of(PROTOCOL.getLeaseHeader(), id, PROTOCOL.getSequenceHeader(), "" + number));
    } catch (OutboardException e) {
      if (e.reason().outcomeUnknown) {
        abandoned.add(number);
      }
      throw e;
    }
  }

  <Q, R> R call(MethodDescriptor<Q, R> method, Q request, Deadline deadline) {
    MethodOptions options = options(method);
    if (!options.getExtension(OptionsProto.outOfBand)) { // Or it would wait behind the release.
      collect(deadline);
    }
    Function<Map<String, String>, R> send =
        headers -> connection.call(method, request, headers, deadline);
    boolean repeatable = options.getIdempotencyLevel() != IdempotencyLevel.IDEMPOTENCY_UNKNOWN;
    return whileAlive(() -> repeatable ? send.apply(named) : numbered(send));
  }

  /**
   * Like {@link Connection#read}, but the worker never waits for the consumer. The call holds its
   * lease until it ends, so a consumer that made another call would otherwise wait for good.
   */
  <Q, R> void readAhead(
      MethodDescriptor<Q, R> method, Q request, Deadline deadline, Consumer<? super R> consumer) {
    var call = connection.start(method, named, deadline);
    try {
      var responses = new ResponseQueue<R>();
      ClientCalls.asyncServerStreamingCall(call, request, responses);
      responses.forEach(consumer);
    } finally {
      call.cancel("the reader has finished", null);
    }
  }

  /** Makes a call after the releases that came before it. */
  <T> T inTurn(Deadline deadline, Supplier<T> call) {
    collect(deadline);
    return whileAlive(call);
  }

  /** Gives up handles now if the worker answers soon, and else before the next call. */
  void release(Collection<Long> ids) {
    if (!ids.isEmpty() && isOpen()) {
      garbage.addAll(ids);
      cleaningUp(this::collect);
    }
  }

  boolean isOpen() {
    return lost.get() == null;
  }

  void close() {
    if (lose(OutboardException.closed())) {
      var request = CloseLeaseRequest.getDefaultInstance();
      cleaningUp(by -> connection.call(LeaseServiceGrpc.getCloseLeaseMethod(), request, named, by));
    }
    connection.close();
  }

  void keepAlive(OpenLeaseResponse grant, Consumer<Duration> onDrain) {
    Duration interval = duration(grant.getHeartbeatInterval());
    Duration timeout = duration(grant.getTtl()).dividedBy(3);
    boolean told = onDrain == null;
    while (!endsWithin(interval)) {
      try {
        var reply = heartbeat(timeout);
        if (reply.hasDraining() && !told) {
          told = true;
          var thread =
              new Thread(() -> onDrain.accept(duration(reply.getDraining())), "outboard-drain");
          thread.setDaemon(false); // A checkpoint is worth waiting for.
          thread.start();
        }
        collect(Endpoint.after(interval)); // A release waits for the lease's running call.
      } catch (OutboardException e) {
        // The next beat may get through. If the lease is lost, the next call says why.
      }
    }
  }

  private HeartbeatResponse heartbeat(Duration timeout) {
    var method = LeaseServiceGrpc.getHeartbeatMethod();
    var request = HeartbeatRequest.getDefaultInstance();
    try {
      return whileAlive(() -> connection.call(method, request, named, Endpoint.after(timeout)));
    } catch (OutboardException e) {
      if (e.reason() != Reason.DEADLINE_EXCEEDED) {
        throw e;
      }
    }
    // gRPC may take longer to replace a silent connection than the lease has to live.
    Connection spare = connection.spare();
    try {
      return spare.call(method, request, named, Endpoint.after(timeout));
    } finally {
      spare.close();
    }
  }

  private boolean endsWithin(Duration time) {
    try {
      return ended.await(time.toNanos(), TimeUnit.NANOSECONDS);
    } catch (InterruptedException e) {
      return true;
    }
  }

  private <T> T whileAlive(Supplier<T> call) {
    if (!isOpen()) {
      throw new LeaseLostException(lost.get());
    }
    try {
      return call.get();
    } catch (LeaseLostException e) {
      lose(e);
      throw e;
    }
  }

  /** Whether the lease was open until now. */
  private boolean lose(OutboardException cause) {
    ended.countDown();
    return lost.compareAndSet(null, cause);
  }

  private void collect(Deadline deadline) {
    List<Long> calls = new ArrayList<>(abandoned);
    if (!calls.isEmpty()) {
      var request = ReleaseRequest.newBuilder().addAllAbandonedCalls(calls).build();
      var method = HandleServiceGrpc.getReleaseMethod();
      whileAlive(() -> connection.call(method, request, named, deadline));
      abandoned.removeAll(new HashSet<>(calls));
    }
    List<Long> ids = new ArrayList<>(garbage);
    if (!ids.isEmpty()) {
      sendRelease(ids, deadline);
    }
  }

  private void sendRelease(List<Long> ids, Deadline deadline) {
    var request = ReleaseRequest.newBuilder();
    ids.forEach(handle -> request.addHandlesBuilder().setId(handle));
    var method = HandleServiceGrpc.getReleaseMethod();
    try {
      whileAlive(() -> connection.call(method, request.build(), named, deadline));
    } catch (OutboardException e) {
      if (e.reason() != Reason.HANDLE_UNKNOWN) {
        throw e;
      }
      if (ids.size() > 1) { // Another lease's handle must not keep this one's from being released.
        sendRelease(ids.subList(0, ids.size() / 2), deadline);
        sendRelease(ids.subList(ids.size() / 2, ids.size()), deadline);
      }
    }
    garbage.removeAll(new HashSet<>(ids));
  }

  /** Runs a call apart from the caller's interrupt and context, which may be what just failed. */
  private static void cleaningUp(Consumer<Deadline> call) {
    boolean interrupted = Thread.interrupted();
    try {
      Context.current().fork().run(() -> call.accept(Endpoint.after(CLEANUP_TIME)));
    } catch (OutboardException e) {
      // A release is tried again, and a lease that was not closed expires.
    } finally {
      if (interrupted) {
        Thread.currentThread().interrupt();
      }
    }
  }

  private static MethodOptions options(MethodDescriptor<?, ?> method) {
    return method.getSchemaDescriptor() instanceof ProtoMethodDescriptorSupplier schema
        ? schema.getMethodDescriptor().getOptions()
        : MethodOptions.getDefaultInstance();
  }
}
