package outboard;

import outboard.v1.CompareTensorsRequest;
import outboard.v1.CopyTensorRequest;
import outboard.v1.FillTensorRequest;
import outboard.v1.Tensor;
import outboard.v1.TensorServiceGrpc;
import outboard.v1.ViewTensorRequest;

/** A tensor that stays in the worker. Any method of its lease takes it in place of an array. */
public class ResidentTensor extends LeaseObject {
  private final Tensor description;

  ResidentTensor(Lease lease, Tensor description) {
    super(lease, description.getHandle());
    this.description = description;
  }

  /** The type of its elements. */
  public ScalarType type() {
    return ScalarType.of(description.getDtypeValue());
  }

  /** The size of each dimension. */
  public long[] shape() {
    return Conversions.dims(description.getShapeList());
  }

  /** Downloads the elements. */
  public NdArray read() {
    return new NdArray(lease.transfer().read(handle()));
  }

  /** The elements from a position up to a limit, in the same memory. With no shape it is flat. */
  public ResidentTensor view(long position, long limit, long... shape) {
    var request = ViewTensorRequest.newBuilder().setTensor(handle());
    request.setPosition(position).setLimit(limit);
    if (shape.length > 0) {
      request.setShape(Conversions.shape(shape));
    }
    var reply = lease.call(TensorServiceGrpc.getViewTensorMethod(), request.build());
    return new ResidentTensor(lease, reply.getTensor());
  }

  /** Sets every element to a value, which must fit this tensor's type. */
  public void fill(Object value) {
    var request =
        FillTensorRequest.newBuilder().setTensor(handle()).setValue(Operands.tensor(value));
    lease.call(TensorServiceGrpc.getFillTensorMethod(), request.build());
  }

  /** Sets every element to zero, or to the empty string. */
  public void zero() {
    var request = FillTensorRequest.newBuilder().setTensor(handle());
    lease.call(TensorServiceGrpc.getFillTensorMethod(), request.build());
  }

  /** Overwrites it with an array of as many elements. */
  public void copyFrom(Object array) {
    var request = CopyTensorRequest.newBuilder().setDestination(handle());
    request.setSource(Operands.tensor(array));
    lease.call(TensorServiceGrpc.getCopyTensorMethod(), request.build());
  }

  /** Compares it with an array, bit for bit. */
  public TensorComparison compare(Object array) {
    var request = CompareTensorsRequest.newBuilder().setLeft(Operands.tensor(this));
    request.setRight(Operands.tensor(array));
    return TensorComparison.of(
        lease.call(TensorServiceGrpc.getCompareTensorsMethod(), request.build()));
  }
}
