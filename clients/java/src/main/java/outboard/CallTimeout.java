package outboard;

import io.grpc.Context;
import io.grpc.Deadline;
import java.time.Duration;

/**
 * Until it is closed, limits the time of all of this thread's calls together, and of the futures
 * that they start. It takes the place of {@link Options#timeout}. A nested one cannot extend it.
 */
public final class CallTimeout implements AutoCloseable {
  static final Context.Key<Deadline> DEADLINE = Context.key("outboard-deadline");

  private final Context inner;
  private final Context outer;

  private CallTimeout(Deadline deadline) {
    inner = Context.current().withValue(DEADLINE, deadline);
    outer = inner.attach();
  }

  /** Calls that are still running after this time throw DEADLINE_EXCEEDED. */
  public static CallTimeout after(Duration time) {
    Deadline deadline = Endpoint.after(time);
    return new CallTimeout(DEADLINE.get() == null ? deadline : deadline.minimum(DEADLINE.get()));
  }

  @Override
  public void close() {
    inner.detach(outer);
  }
}
