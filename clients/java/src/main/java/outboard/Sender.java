package outboard;

import io.grpc.ClientCall;
import io.grpc.Metadata;
import io.grpc.Status;
import io.grpc.StatusRuntimeException;
import java.util.function.BooleanSupplier;

/** A blocking client stream, which waits for the network where gRPC would buffer without limit. */
final class Sender<Q, R> implements AutoCloseable {
  private final ClientCall<Q, R> call;
  private final Object changed = new Object();
  private volatile R reply;
  private volatile StatusRuntimeException outcome;

  Sender(ClientCall<Q, R> call) {
    this.call = call;
    call.start(new Listener(), new Metadata());
    call.request(2); // The second makes gRPC read on to the status.
  }

  /** False if the server has answered early, with a refusal or an earlier reply. */
  boolean send(Q message) {
    await(() -> outcome != null || call.isReady());
    if (outcome == null) {
      call.sendMessage(message);
    }
    return outcome == null;
  }

  R finish() {
    call.halfClose();
    await(() -> outcome != null);
    if (!outcome.getStatus().isOk()) {
      throw outcome;
    }
    return reply;
  }

  @Override
  public void close() {
    call.cancel("the sender has finished", null);
  }

  private void await(BooleanSupplier condition) {
    synchronized (changed) {
      try {
        while (!condition.getAsBoolean()) {
          changed.wait();
        }
      } catch (InterruptedException e) {
        throw Connection.interrupted();
      }
    }
  }

  private final class Listener extends ClientCall.Listener<R> {
    @Override
    public void onMessage(R message) {
      reply = message;
    }

    @Override
    public void onClose(Status status, Metadata trailers) {
      outcome = status.asRuntimeException(trailers);
      onReady();
    }

    @Override
    public void onReady() {
      synchronized (changed) {
        changed.notifyAll();
      }
    }
  }
}
