package outboard;

import static outboard.tensorflow.v1.StreamServiceGrpc.*;

import java.util.List;
import java.util.Map;
import outboard.tensorflow.v1.*;

/**
 * A queue of work on one TensorFlow device. Enqueueing returns at once, and the work runs in order.
 * After a failure, the stream skips its work until it is {@link #reset}.
 */
public final class DeviceStream extends LeaseObject {
  private final String device;
  private final DeviceContext queue;

  DeviceStream(Lease lease, CreateStreamResponse created) {
    super(lease, created.getStream());
    this.device = created.getDevice();
    this.queue = new DeviceContext(lease, device, handle());
  }

  /** The full name of its device. */
  public String device() {
    return device;
  }

  /** Queues {@link DeviceContext#upload}. */
  public DeviceTensor upload(Object array) {
    return queue.upload(array);
  }

  /** Queues {@link DeviceContext#copy}. */
  public DeviceTensor copy(Object array, String to) {
    return queue.copy(array, to);
  }

  /** Queues a copy to the worker's host memory, from where reading it costs no transfer. */
  public DeviceTensor download(ResidentTensor tensor) {
    return queue.place(tensor, PlaceTensorRequest.newBuilder().setToHost(true));
  }

  /** Queues {@link DeviceContext#op}. */
  public DeviceTensor op(String name, Object input, Object... others) {
    return queue.op(name, input, others);
  }

  /** Queues {@link DeviceContext#callOp}. */
  public List<DeviceTensor> callOp(String name, List<?> inputs, Map<String, ?> attributes) {
    return queue.callOp(name, inputs, attributes);
  }

  /** Queues a call of a model that is on this device. */
  public Map<String, DeviceTensor> run(TensorFlowModel model, Object inputs) {
    var request = RunModelRequest.newBuilder().setStream(handle());
    var outputs = model.call(request.addAllInputs(Operands.inputs(inputs)));
    return Lease.byName(outputs, output -> new DeviceTensor(lease, output, device));
  }

  /** An event that completes when all the work now queued has. */
  public DeviceEvent record() {
    return record("");
  }

  /** The same, with a label that comes back in its state. */
  public DeviceEvent record(String label) {
    var request = RecordEventRequest.newBuilder().setStream(handle()).setLabel(label).build();
    return new DeviceEvent(lease, lease.call(getRecordEventMethod(), request).getEvent());
  }

  /** Holds back later work until an event of any stream completes. Returns at once. */
  public void waitFor(DeviceEvent event) {
    var request = EnqueueWaitRequest.newBuilder().setStream(handle()).setEvent(event.handle());
    lease.call(getEnqueueWaitMethod(), request.build());
  }

  /** Waits for all the work now queued, and throws its failure. */
  public void synchronize() {
    try (var event = record()) {
      event.await();
    }
  }

  /** How much work is unfinished, and any failure. */
  public StreamState query() {
    var request = QueryStreamRequest.newBuilder().setStream(handle()).build();
    return StreamState.of(lease.call(getQueryStreamMethod(), request));
  }

  /** After a failure, lets the work that is queued from now on run. */
  public void reset() {
    lease.call(getResetStreamMethod(), ResetStreamRequest.newBuilder().setStream(handle()).build());
  }
}
