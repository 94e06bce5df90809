package outboard;

import com.google.protobuf.ByteString;
import com.google.protobuf.Message;
import io.grpc.Channel;
import io.grpc.Deadline;
import io.grpc.MethodDescriptor;
import java.io.IOException;
import java.nio.file.Path;
import java.time.Duration;
import java.util.Map;
import java.util.UUID;
import java.util.function.Consumer;
import outboard.v1.File;
import outboard.v1.Handle;
import outboard.v1.LeaseServiceGrpc;
import outboard.v1.OpenLeaseResponse;
import outboard.v1.Tensor;

/**
 * One runtime process, and all that was made in it. It never reopens: once it is lost, every call
 * throws the cause.
 */
public final class Lease implements AutoCloseable {
  final Session session;
  private final Endpoint endpoint;
  private final Consumer<Lease> onClose;

  private Lease(Endpoint endpoint, Session session, Consumer<Lease> onClose) {
    this.endpoint = endpoint;
    this.session = session;
    this.onClose = onClose;
  }

  /** A lease from the first replica that has room. Each new connection may reach another. */
  static Lease open(Endpoint endpoint, LeaseOptions options, Consumer<Lease> onClose) {
    Deadline deadline = endpoint.deadline();
    var key = ByteString.copyFromUtf8(UUID.randomUUID().toString());
    var request = options.request.clone().setIdempotencyKey(key).build();
    for (int tried = 1; ; tried++) {
      var first = new Connection(endpoint, endpoint.address, Connection.ONE_REPLICA);
      try {
        var grant = first.call(LeaseServiceGrpc.getOpenLeaseMethod(), request, Map.of(), deadline);
        var session = new Session(replica(endpoint, first, grant), grant.getLeaseId());
        var onDrain = options.onDrain;
        var heart = new Thread(() -> session.keepAlive(grant, onDrain), "outboard-heartbeat");
        heart.setDaemon(true);
        heart.start();
        return new Lease(endpoint, session, onClose);
      } catch (OutboardException e) {
        first.close();
        boolean full = e.reason() == Reason.DRAINING || e.reason() == Reason.TOO_MANY_LEASES;
        if (!full || tried == Connection.POLICY.getOpenLeaseAttempts()) {
          throw e;
        }
      }
    }
  }

  private static Connection replica(Endpoint endpoint, Connection first, OpenLeaseResponse grant) {
    String address = grant.getAddress();
    if (address.isEmpty() || address.equals(endpoint.address) || endpoint.isTunnelTo(address)) {
      return first;
    }
    first.close();
    return new Connection(endpoint, address, Connection.ONE_REPLICA);
  }

  /**
   * Calls a unary method. The call is retried if its connection fails, and is applied once. Tensors
   * and files too large for one message are uploaded for the length of the call.
   */
  public <Q extends Message, R> R call(MethodDescriptor<Q, R> method, Q request) {
    return callBy(method, request, endpoint.deadline());
  }

  /** The same, with a timeout in place of {@link Options#timeout}. */
  public <Q extends Message, R> R call(MethodDescriptor<Q, R> method, Q request, Duration timeout) {
    return callBy(method, request, Endpoint.after(timeout));
  }

  /**
   * Calls a method whose responses stream, such as Fit. It is not retried. The consumer runs on
   * this thread, and cancels the call by throwing. Responses are read ahead, and a call that it makes
   * on this lease waits until the last has come.
   */
  public <Q extends Message, R> void stream(
      MethodDescriptor<Q, R> method, Q request, Consumer<? super R> consumer) {
    Deadline deadline = endpoint.deadline();
    try (var spill = new Spill(session, deadline)) {
      Q slim = spill.apply(request);
      session.inTurn(
          deadline,
          () ->
              session.connection.once(
                  () -> {
                    session.readAhead(method, slim, deadline, consumer);
                    return null;
                  }));
    }
  }

  /** For generated stubs. It adds the token and the lease, and leaves retries and errors to you. */
  public Channel channel() {
    return session.connection.with(session.named);
  }

  /** Takes charge of a handle from a response. It joins this thread's {@link Scope}, if any. */
  public Resource own(Handle handle) {
    return Resource.adopt(this, handle);
  }

  /** Makes a resident tensor from one by value. */
  public Resource upload(Tensor tensor) {
    return own(transfer().upload(tensor));
  }

  /** Stores a file in the lease, without holding it in memory. */
  public Resource uploadFile(Path path) throws IOException {
    return own(transfer().upload(path));
  }

  /** A response's tensor by value. One that came by handle is downloaded and released. */
  public Tensor fetch(Tensor tensor) {
    if (!tensor.hasHandle()) {
      return tensor;
    }
    try (Resource resident = own(tensor.getHandle())) {
      return Tensors.named(tensor.getName(), resident.read());
    }
  }

  /** Writes a response's file, whole or not at all, and releases it if it came by handle. */
  public void save(File file, Path path) throws IOException {
    Resource stored = own(file.getHandle());
    try {
      transfer().save(file, path);
    } finally {
      stored.close();
    }
  }

  /** False once the lease is closed, or known to be lost. */
  public boolean isOpen() {
    return session.isOpen();
  }

  /** Ends the process, and with it every handle and running call. */
  @Override
  public void close() {
    session.close();
    onClose.accept(this);
  }

  Transfer transfer() {
    return new Transfer(session, endpoint.deadline());
  }

  private <Q extends Message, R> R callBy(
      MethodDescriptor<Q, R> method, Q request, Deadline deadline) {
    try (var spill = new Spill(session, deadline)) {
      return session.call(method, spill.apply(request), deadline);
    }
  }
}
