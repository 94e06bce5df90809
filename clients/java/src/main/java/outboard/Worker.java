package outboard;

import io.grpc.MethodDescriptor;
import java.util.ArrayList;
import java.util.HashSet;
import java.util.List;
import java.util.Map;
import java.util.Set;
import outboard.inference.v1.GRPCInferenceServiceGrpc;
import outboard.v1.Tensor;

/**
 * The address of a worker, or of its replicas. Calls made through it have no lease, and are spread
 * over the replicas, except that those with a sequence_id keep to one.
 */
public final class Worker implements AutoCloseable {
  private final Endpoint endpoint;
  private final List<Connection> connections = new ArrayList<>();
  private final Set<Lease> leases = new HashSet<>();
  private Connection pinned;
  private int turn = -1;
  private boolean closed;

  private Worker(Endpoint endpoint) {
    this.endpoint = endpoint;
  }

  /** Takes the token and TLS from the environment. */
  public static Worker connect(String address) {
    return connect(address, new Options());
  }

  /** Checks its arguments, and makes no call. The address is HOST:PORT. */
  public static Worker connect(String address, Options options) {
    return new Worker(new Endpoint(address, options, System.getenv()));
  }

  /** Opens a lease with the worker's settings. */
  public Lease openLease() {
    return openLease(new LeaseOptions());
  }

  /** Starts a runtime process, and keeps it alive until the lease or this is closed. */
  public Lease openLease(LeaseOptions options) {
    Lease lease = Lease.open(endpoint, options, this::forget);
    synchronized (this) {
      if (!closed) {
        leases.add(lease);
        return lease;
      }
    }
    lease.close();
    throw OutboardException.closed();
  }

  /** Calls a unary method that needs no lease. */
  public <Q, R> R call(MethodDescriptor<Q, R> method, Q request) {
    Connection connection = next(Inference.hasSequenceId(request));
    return connection.call(method, request, Map.of(), endpoint.deadline());
  }

  /** Runs the newest version of a published model, and returns its outputs in order. */
  public List<Tensor> infer(String model, Tensor... inputs) {
    return infer(model, "", List.of(inputs));
  }

  /** Runs one version of a published model, or with an empty version the newest. */
  public List<Tensor> infer(String model, String version, List<Tensor> inputs) {
    var request = Inference.request(model, version, inputs);
    return Inference.outputs(call(GRPCInferenceServiceGrpc.getModelInferMethod(), request));
  }

  /** Closes the leases that are still open, and the connections. */
  @Override
  public void close() {
    List<Lease> open;
    synchronized (this) {
      closed = true;
      open = List.copyOf(leases);
      connections.forEach(Connection::close);
      if (pinned != null) {
        pinned.close();
      }
    }
    open.forEach(Lease::close);
  }

  private synchronized Connection next(boolean pin) {
    if (closed) {
      throw OutboardException.closed();
    }
    if (pin) {
      if (pinned == null) {
        pinned = new Connection(endpoint, endpoint.address, Connection.ONE_REPLICA);
      }
      return pinned;
    }
    int next = (turn + 1) % Connection.POLICY.getPoolSize();
    if (next == connections.size()) {
      connections.add(new Connection(endpoint, endpoint.address, Connection.EVERY_REPLICA));
    }
    turn = next;
    return connections.get(turn);
  }

  private synchronized void forget(Lease lease) {
    leases.remove(lease);
  }
}
