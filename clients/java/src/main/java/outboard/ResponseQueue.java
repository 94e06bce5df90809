package outboard;

import io.grpc.Status;
import io.grpc.stub.StreamObserver;
import java.util.Optional;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.LinkedBlockingQueue;
import java.util.function.Consumer;

/** Takes a stream's responses as they come, for another thread to consume. */
final class ResponseQueue<R> implements StreamObserver<R> {
  // Empty marks the end.
  private final BlockingQueue<Optional<R>> arrived = new LinkedBlockingQueue<>();
  private volatile Throwable failure;

  /** Returns at the end of the stream, or throws its failure as gRPC's. */
  void forEach(Consumer<? super R> consumer) {
    try {
      for (Optional<R> next; (next = arrived.take()).isPresent(); ) {
        consumer.accept(next.get());
      }
    } catch (InterruptedException e) {
      throw Connection.interrupted();
    }
    if (failure != null) {
      throw Status.fromThrowable(failure).asRuntimeException(Status.trailersFromThrowable(failure));
    }
  }

  @Override
  public void onNext(R response) {
    arrived.add(Optional.of(response));
  }

  @Override
  public void onError(Throwable cause) {
    failure = cause;
    onCompleted();
  }

  @Override
  public void onCompleted() {
    arrived.add(Optional.empty());
  }
}
