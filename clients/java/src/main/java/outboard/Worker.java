package outboard;

import io.grpc.Deadline;
import io.grpc.MethodDescriptor;
import java.io.IOException;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.HashSet;
import java.util.List;
import java.util.Map;
import java.util.OptionalLong;
import java.util.Set;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.atomic.AtomicReference;
import java.util.function.Consumer;
import outboard.inference.v1.GRPCInferenceServiceGrpc;
import outboard.v1.*;

/**
 * The address of a worker, or of its replicas. Calls made through it have no lease, and are spread
 * over the replicas, except that those with a sequence_id keep to one.
 */
public final class Worker implements AutoCloseable {
  final Endpoint endpoint;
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
    Lease lease = Lease.open(this, options);
    synchronized (this) {
      if (!closed) {
        leases.add(lease);
        return lease;
      }
    }
    lease.close();
    throw OutboardException.closed();
  }

  /** {@link #openLease(LeaseOptions)}, in the background. */
  public CompletableFuture<Lease> openLeaseAsync(LeaseOptions options) {
    return Background.start(() -> openLease(options));
  }

  /** The PyTorch worker's data sets and jobs. */
  public PyTorchJobs pytorch() {
    return new PyTorchJobs(this);
  }

  /** A published model, at whichever version is live for each call. Makes no call. */
  public PublishedModel published(String name) {
    return new PublishedModel(this, name, OptionalLong.empty());
  }

  /** One version of it. */
  public PublishedModel published(String name, long version) {
    return new PublishedModel(this, name, OptionalLong.of(Conversions.unsigned(version)));
  }

  /** Publishes a model's file or folder, with the weights and the .toml file that have its name. */
  public PublishedModel publish(String name, Path path) throws IOException {
    return publish(name, path, new PublishOptions());
  }

  /** The same, with settings. With none, those of the live version carry over. */
  public PublishedModel publish(String name, Path path, PublishOptions options) throws IOException {
    var request = options.message.clone().setName(name);
    try (var lease = openLease();
        var files = lease.spill()) {
      ModelFiles.addTo(request, path, files);
      return PublishedModel.publish(lease, request.build());
    }
  }

  /** Publishes "hf:NAME" or "hf:NAME@REVISION" from the Hugging Face Hub. Other text is a path. */
  public PublishedModel publish(String name, String source) throws IOException {
    return publish(name, source, new PublishOptions());
  }

  /** The same, with settings. */
  public PublishedModel publish(String name, String source, PublishOptions options)
      throws IOException {
    if (!ModelFiles.isHubName(source)) {
      return publish(name, Path.of(source), options);
    }
    var request = options.message.clone().setName(name);
    try (var lease = openLease()) {
      if (request.getSource().isEmpty()) {
        request.setSource(source);
      }
      request.getPretrainedBuilder().setHub(fetchModel(lease.session.connection, source));
      return PublishedModel.publish(lease, request.build());
    }
  }

  /** Every published model, with its versions, as one replica sees them. */
  public ModelList listModels() {
    return listModels("");
  }

  /** The same, for the model of one name. */
  public ModelList listModels(String name) {
    var request = ListModelsRequest.newBuilder().setName(name).build();
    return ModelList.of(call(PublishServiceGrpc.getListModelsMethod(), request));
  }

  /** Calls any unary method that needs no lease. */
  public <Q, R> R call(MethodDescriptor<Q, R> method, Q request) {
    Connection connection = next(Inference.hasSequenceId(request));
    return connection.call(method, request, Map.of(), endpoint.deadline());
  }

  /** Like {@link PublishedModel#run}, for tensor messages. */
  public List<Tensor> infer(String model, Tensor... inputs) {
    return infer(model, "", List.of(inputs));
  }

  /** The same, for one version, or with an empty version the live one. */
  public List<Tensor> infer(String model, String version, List<Tensor> inputs) {
    var request = Inference.request(model, version, inputs).build();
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

  /** Has a replica download a model, with progress, and returns its name with its commit. */
  String fetchModel(Connection connection, String name) {
    var request = FetchModelRequest.newBuilder().setName(name).build();
    var source = new AtomicReference<String>();
    Consumer<FetchModelResponse> take =
        reply -> {
          source.set(reply.getSource());
          if (reply.getTotalBytes() > 0) {
            endpoint.progress.update(reply.getDoneBytes(), reply.getTotalBytes());
          }
        };
    Deadline deadline = endpoint.deadline();
    return connection.retrying(
        deadline,
        () -> {
          connection.read(HubServiceGrpc.getFetchModelMethod(), request, Map.of(), deadline, take);
          return source.get();
        });
  }

  synchronized Connection next(boolean pin) {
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

  synchronized void forget(Lease lease) {
    leases.remove(lease);
  }
}
