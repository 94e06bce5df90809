package outboard;

import io.grpc.Context;
import java.util.concurrent.Callable;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.Executor;
import java.util.concurrent.Executors;

/** Runs blocking work for a future. Cancelling the future cancels the work's calls. */
final class Background {
  static final Executor THREADS =
      Executors.newCachedThreadPool(
          work -> {
            var thread = new Thread(work, "outboard-async");
            thread.setDaemon(true);
            return thread;
          });

  private CompletableFuture<Void> last = CompletableFuture.completedFuture(null);

  static <T> CompletableFuture<T> start(Callable<T> work) {
    return new Background().enqueue(work);
  }

  /** A future whose calls, made in the context, end with it. */
  static <T> CompletableFuture<T> futureFor(Context.CancellableContext context) {
    var future = new CompletableFuture<T>();
    future.whenComplete((result, failure) -> context.cancel(failure));
    return future;
  }

  /** Starts it once all that was enqueued before it has ended. */
  synchronized <T> CompletableFuture<T> enqueue(Callable<T> work) {
    var context = Context.current().withCancellation();
    CompletableFuture<T> future = futureFor(context);
    last = last.thenRunAsync(() -> run(context.wrap(work), future), THREADS);
    return future;
  }

  // The future completes on another thread, so that its callbacks may wait for later work.
  private static <T> void run(Callable<T> work, CompletableFuture<T> future) {
    try {
      T result = future.isDone() ? null : work.call();
      THREADS.execute(
          () -> {
            if (!future.complete(result) && result instanceof AutoCloseable unwanted) {
              start(() -> close(unwanted));
            }
          });
    } catch (Throwable failure) {
      THREADS.execute(() -> future.completeExceptionally(failure));
    }
  }

  private static Void close(AutoCloseable unwanted) throws Exception {
    unwanted.close();
    return null;
  }
}
