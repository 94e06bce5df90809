package outboard;

import outboard.v1.File;
import outboard.v1.Handle;
import outboard.v1.Tensor;

/** Owns a handle that a raw call returned. */
public final class Resource extends LeaseObject {
  Resource(Lease lease, Handle handle) {
    super(lease, handle);
  }

  /** Names a resident tensor in a request. */
  public Tensor tensor() {
    return Tensor.newBuilder().setHandle(handle()).build();
  }

  /** Names a stored file in a request. */
  public File file() {
    return File.newBuilder().setHandle(handle()).build();
  }

  /** A resident tensor by value. */
  public Tensor read() {
    return lease.transfer().read(handle());
  }

  @Override
  public Resource retain() {
    super.retain();
    return this;
  }
}
