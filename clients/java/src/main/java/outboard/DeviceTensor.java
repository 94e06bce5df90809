package outboard;

import outboard.tensorflow.v1.DescribeTensorRequest;
import outboard.tensorflow.v1.DescribeTensorResponse;
import outboard.tensorflow.v1.DeviceContextServiceGrpc;
import outboard.v1.Tensor;

/** A tensor on a TensorFlow device. One that a stream has yet to make can be used at once. */
public final class DeviceTensor extends ResidentTensor {
  private final String device;

  DeviceTensor(Lease lease, Tensor description, String device) {
    super(lease, description);
    this.device = device;
  }

  /** The full name of its device, or "" for host memory. */
  public String device() {
    return device;
  }

  /** Waits for the work that makes it, and throws that work's failure. */
  @Override
  public long[] shape() {
    return Conversions.dims(whenMade().getSpec().getShapeList());
  }

  /** Waits in the same way, and downloads the elements. */
  @Override
  public NdArray read() {
    whenMade();
    return super.read();
  }

  private DescribeTensorResponse whenMade() {
    var request = DescribeTensorRequest.newBuilder().setTensor(handle()).build();
    return Polling.until(
        () -> lease.call(DeviceContextServiceGrpc.getDescribeTensorMethod(), request),
        DescribeTensorResponse::getDone,
        null);
  }
}
