package outboard;

import java.io.IOException;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.CompletableFuture;
import java.util.function.Consumer;
import outboard.tensorflow.v1.*;

/** The TensorFlow worker, as one lease sees it. A device is named as "CPU:0" or "GPU:1". */
public final class TensorFlow {
  private final Lease lease;

  TensorFlow(Lease lease) {
    this.lease = lease;
  }

  /** Loads a SavedModel's folder or archive, a frozen GraphDef, a Keras file or ONNX. */
  public TensorFlowModel load(Path path) throws IOException {
    return load(path, new TensorFlowLoadOptions());
  }

  /** The same, with options. */
  public TensorFlowModel load(Path path, TensorFlowLoadOptions options) throws IOException {
    try (var files = lease.spill()) {
      var request = options.message.clone().setFile(files.add(path)).build();
      var reply = lease.call(TensorFlowServiceGrpc.getLoadModelMethod(), request);
      Warnings.verified(reply.getVerification());
      return ModelFiles.loadedFrom(new TensorFlowModel(lease, reply), path);
    }
  }

  /** {@link #load(Path, TensorFlowLoadOptions)}, in the background. */
  public CompletableFuture<TensorFlowModel> loadAsync(Path path, TensorFlowLoadOptions options) {
    return lease.async(() -> load(path, options));
  }

  /** Sets up the lease's devices, before anything uses one, and returns them. */
  public List<DeviceInfo> configure(DeviceOptions options) {
    var method = DeviceContextServiceGrpc.getConfigureDevicesMethod();
    var reply = lease.call(method, options.message.build());
    return Conversions.list(reply.getDevicesList(), DeviceInfo::of);
  }

  /** The lease's devices, CPUs first. */
  public List<DeviceInfo> devices() {
    return lease.devices();
  }

  /** A device's default context, for copies and ops. Makes no call. */
  public DeviceContext context(String device) {
    return new DeviceContext(lease, device, null);
  }

  /** Makes a stream on a device, which may hold 1,024 pieces of unfinished work. */
  public DeviceStream stream(String device) {
    return stream(device, 0);
  }

  /** The same, with another capacity. */
  public DeviceStream stream(String device, int capacity) {
    var request = CreateStreamRequest.newBuilder().setDevice(device);
    request.setCapacity(Conversions.unsigned(capacity));
    return new DeviceStream(
        lease, lease.call(StreamServiceGrpc.getCreateStreamMethod(), request.build()));
  }

  /** Gives the lease's events to a listener as they complete, until none is pending. */
  public void watch(Consumer<EventState> listener) {
    var request = WatchEventsRequest.newBuilder();
    Polling.until(() -> watch(request, listener), last -> last.getPending() == 0, null);
  }

  private WatchEventsResponse watch(WatchEventsRequest.Builder request, Consumer<EventState> to) {
    List<WatchEventsResponse> replies = new ArrayList<>();
    lease.stream(StreamServiceGrpc.getWatchEventsMethod(), request.build(), replies::add);
    replies.forEach(reply -> reply.getEventsList().forEach(each -> to.accept(EventState.of(each))));
    WatchEventsResponse last = replies.get(replies.size() - 1);
    request.setAfter(last.getPosition());
    return last;
  }
}
