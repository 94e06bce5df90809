package outboard;

import java.util.List;
import java.util.concurrent.atomic.AtomicInteger;
import outboard.v1.DeallocateRequest;
import outboard.v1.Handle;
import outboard.v1.HandleServiceGrpc;

/**
 * An object in a lease's process, such as a model. It starts with one reference, which {@link
 * #close} or its {@link Scope} gives up. Garbage collection does not: it lasts until its lease
 * ends.
 */
public abstract class LeaseObject implements AutoCloseable {
  final Lease lease;
  final long id;
  volatile Scope scope;
  private final AtomicInteger references = new AtomicInteger();

  LeaseObject(Lease lease, Handle handle) {
    this.lease = lease;
    this.id = handle.getId();
    if (id != 0) { // An absent handle has nothing to release.
      references.set(1);
      Scope.adoptInnermost(this);
    }
  }

  /** Names the object in a raw call's request. */
  public Handle handle() {
    return Handle.newBuilder().setId(id).build();
  }

  /** The number of references. At zero the handle is released. */
  public int referenceCount() {
    return references.get();
  }

  /** Adds a reference, which takes one more {@link #close}. Makes no call. */
  public LeaseObject retain() {
    references.updateAndGet(count -> count == 0 ? 0 : count + 1);
    return this;
  }

  /** Frees the object now, whatever still refers to it, with all that depends on it. */
  public void deallocate() {
    var request = DeallocateRequest.newBuilder().setHandle(handle()).build();
    try {
      lease.call(HandleServiceGrpc.getDeallocateMethod(), request);
    } catch (LeaseLostException e) {
      // It went with its lease.
    }
    references.set(0);
    leaveScope();
  }

  /** Gives up a reference, and with the last one the handle. After that it does nothing. */
  @Override
  public void close() {
    if (dropReference()) {
      lease.session.release(List.of(id));
    }
  }

  @Override
  public String toString() {
    return getClass().getSimpleName() + " " + id + (referenceCount() == 0 ? ", released" : "");
  }

  /** Whether that was the last reference. */
  boolean dropReference() {
    boolean last = references.getAndUpdate(count -> Math.max(count - 1, 0)) == 1;
    if (last) {
      leaveScope();
    }
    return last;
  }

  private void leaveScope() {
    Scope owner = scope;
    if (owner != null) {
      owner.remove(this);
    }
  }
}
