package outboard;

import io.grpc.Status;
import java.time.Duration;
import java.util.function.Predicate;
import java.util.function.Supplier;

/** Waits in short calls, which leaves the lease free for other threads' work. */
final class Polling {
  private static final long LONGEST_PAUSE_MS = 50;

  private Polling() {}

  /** Each pause is a tenth of the wait so far. A null timeout is none. */
  static <R> R until(Supplier<R> call, Predicate<R> done, Duration timeout) {
    long start = System.nanoTime();
    for (; ; ) {
      R reply = call.get();
      if (done.test(reply)) {
        return reply;
      }
      Duration waited = Duration.ofNanos(System.nanoTime() - start);
      if (timeout != null && waited.compareTo(timeout) >= 0) {
        throw OutboardException.of(
            Reason.DEADLINE_EXCEEDED,
            Status.DEADLINE_EXCEEDED,
            "the work was not done after " + timeout.toMillis() + " ms, and goes on");
      }
      Connection.sleep(Math.min(waited.toMillis() / 10, LONGEST_PAUSE_MS));
    }
  }
}
