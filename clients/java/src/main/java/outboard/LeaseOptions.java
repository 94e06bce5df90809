package outboard;

import java.time.Duration;
import java.util.function.Consumer;
import outboard.v1.OpenLeaseRequest;

/** What to ask of a lease. What is not set is left to the worker. */
public final class LeaseOptions {
  final OpenLeaseRequest.Builder request = OpenLeaseRequest.newBuilder();
  Consumer<Duration> onDrain;

  /** Starts with nothing set. */
  public LeaseOptions() {}

  /** How long the lease outlives a client that has died. */
  public LeaseOptions ttl(Duration ttl) {
    request.setTtl(Conversions.duration(ttl));
    return this;
  }

  /** The most that its handles may hold, as a size such as "4G". */
  public LeaseOptions maxBytes(String size) {
    request.setMaxBytes(size);
    return this;
  }

  /** The resident set past which its process is killed, as a size. */
  public LeaseOptions maxPhysicalBytes(String size) {
    request.setMaxPhysicalBytes(size);
    return this;
  }

  /** The most live handles. */
  public LeaseOptions maxHandles(long count) {
    request.setMaxHandles(count);
    return this;
  }

  /**
   * Called once, on a thread of its own, when the worker begins to shut down. The lease works for
   * the time that it is given.
   */
  public LeaseOptions onDrain(Consumer<Duration> onDrain) {
    this.onDrain = onDrain;
    return this;
  }
}
