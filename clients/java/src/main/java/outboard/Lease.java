package outboard;

import com.google.protobuf.ByteString;
import com.google.protobuf.Message;
import io.grpc.Channel;
import io.grpc.Deadline;
import io.grpc.MethodDescriptor;
import java.io.IOException;
import java.nio.file.Path;
import java.time.Duration;
import java.util.Collections;
import java.util.Iterator;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.UUID;
import java.util.concurrent.Callable;
import java.util.concurrent.CompletableFuture;
import java.util.function.Consumer;
import java.util.function.Function;
import outboard.v1.*;

/**
 * One runtime process, and all that was made in it. It never reopens: once it is lost, every call
 * throws the cause.
 */
public final class Lease implements AutoCloseable {
  final Session session;
  final Worker worker;
  private final Background background = new Background();
  private final PyTorch pytorch = new PyTorch(this);

  private Lease(Worker worker, Session session) {
    this.worker = worker;
    this.session = session;
  }

  /** A lease from the first replica that has room. Each new connection may reach another. */
  static Lease open(Worker worker, LeaseOptions options) {
    Endpoint endpoint = worker.endpoint;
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
        return new Lease(worker, session);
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

  /** What a lease of the PyTorch worker can do. */
  public PyTorch pytorch() {
    return pytorch;
  }

  /** What a lease of the TensorFlow worker can do. */
  public TensorFlow tensorflow() {
    return new TensorFlow(this);
  }

  /** What a lease of the TFLite worker can do. */
  public TfLite tflite() {
    return new TfLite(this);
  }

  /** What a lease of the Caffe worker can do. */
  public Caffe caffe() {
    return new Caffe(this);
  }

  /** Copies an array into the worker, with its own type, so that it crosses the network once. */
  public ResidentTensor tensor(Object array) {
    var request = CreateTensorRequest.newBuilder().setCopyOf(Operands.tensor(array)).build();
    return create(request);
  }

  /** A resident tensor of zeros. */
  public ResidentTensor zeros(ScalarType type, long... shape) {
    var spec = Conversions.spec("", shape).toBuilder().setDtypeValue(type.number);
    return create(CreateTensorRequest.newBuilder().setZeros(spec).build());
  }

  /** Its runtime, that runtime's version, and the id of its process. */
  public RuntimeInfo info() {
    var request = GetInfoRequest.getDefaultInstance();
    return RuntimeInfo.of(call(WorkerServiceGrpc.getGetInfoMethod(), request));
  }

  /** What it can compute on, CPUs first. */
  public List<DeviceInfo> devices() {
    var request = ListDevicesRequest.getDefaultInstance();
    var reply = call(DeviceServiceGrpc.getListDevicesMethod(), request);
    return Conversions.list(reply.getDevicesList(), DeviceInfo::of);
  }

  /** Its live handles and bytes, and its limits. */
  public LeaseMemory memory() {
    var request = GetMemoryStatsRequest.getDefaultInstance();
    return LeaseMemory.of(call(HandleServiceGrpc.getGetMemoryStatsMethod(), request).getStats());
  }

  /** Returns its process's freed memory to the operating system. */
  public LeaseMemory trim() {
    var request = TrimRequest.getDefaultInstance();
    return LeaseMemory.of(call(HandleServiceGrpc.getTrimMethod(), request).getStats());
  }

  /**
   * Calls any unary method. The call is retried if its connection fails, and is applied once.
   * Tensors and files too large for one message are uploaded for the length of the call.
   */
  public <Q extends Message, R> R call(MethodDescriptor<Q, R> method, Q request) {
    return callBy(method, request, worker.endpoint.deadline());
  }

  /** The same, with a timeout in place of {@link Options#timeout}. */
  public <Q extends Message, R> R call(MethodDescriptor<Q, R> method, Q request, Duration timeout) {
    return callBy(method, request, Endpoint.after(timeout));
  }

  /**
   * Calls a method whose responses stream, such as Fit. It is not retried. The consumer runs on
   * this thread, and cancels the call by throwing. Responses are read ahead, and a call that it
   * makes on this lease waits until the last has come.
   */
  public <Q extends Message, R> void stream(
      MethodDescriptor<Q, R> method, Q request, Consumer<? super R> consumer) {
    Deadline deadline = worker.endpoint.deadline();
    try (var spill = new Spill(session, deadline, TransferProgress.NONE)) {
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
    return new Resource(this, handle);
  }

  /** Makes a resident tensor from one by value. */
  public Resource upload(Tensor tensor) {
    return own(transfer().upload(tensor));
  }

  /** Stores a file in the lease, without holding it in memory. */
  public Resource uploadFile(Path path) throws IOException {
    return own(transfer().upload(path, false));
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
    worker.forget(this);
  }

  Transfer transfer() {
    return new Transfer(session, worker.endpoint.deadline(), TransferProgress.NONE);
  }

  /** For the files of one call. */
  Spill spill() {
    return spill(worker.endpoint.progress);
  }

  Spill spill(TransferProgress progress) {
    return new Spill(session, worker.endpoint.deadline(), progress);
  }

  /** Runs it after the lease's earlier asynchronous work, since steps depend on their order. */
  <T> CompletableFuture<T> async(Callable<T> work) {
    return background.enqueue(work);
  }

  ByteString fetch(File file) {
    try (Resource stored = own(file.getHandle())) {
      return file.hasHandle() ? transfer().readFile(stored.handle()) : file.getContent();
    }
  }

  /** A response's arrays. Those that came by handle are released, even if a download fails. */
  List<NdArray> fetchEach(List<Tensor> tensors) {
    try {
      return Conversions.list(
          tensors, t -> new NdArray(t.hasHandle() ? transfer().read(t.getHandle()) : t));
    } finally {
      session.release(
          tensors.stream().filter(Tensor::hasHandle).map(t -> t.getHandle().getId()).toList());
    }
  }

  Map<String, NdArray> fetchAll(List<Tensor> tensors) {
    Iterator<NdArray> arrays = fetchEach(tensors).iterator();
    return byName(tensors, tensor -> arrays.next());
  }

  static <T> Map<String, T> byName(List<Tensor> tensors, Function<Tensor, T> convert) {
    Map<String, T> named = new LinkedHashMap<>();
    tensors.forEach(tensor -> named.put(tensor.getName(), convert.apply(tensor)));
    return Collections.unmodifiableMap(named);
  }

  private ResidentTensor create(CreateTensorRequest request) {
    var reply = call(TensorServiceGrpc.getCreateTensorMethod(), request);
    return new ResidentTensor(this, reply.getTensor());
  }

  private <Q extends Message, R> R callBy(
      MethodDescriptor<Q, R> method, Q request, Deadline deadline) {
    try (var spill = new Spill(session, deadline, TransferProgress.NONE)) {
      return session.call(method, spill.apply(request), deadline);
    }
  }
}
