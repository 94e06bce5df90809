package outboard;

/** Hears how far a transfer has come. One that is retried starts again from zero. */
@FunctionalInterface
public interface TransferProgress {
  /** Ignores what it hears. */
  TransferProgress NONE = (doneBytes, totalBytes) -> {};

  /** Runs on the thread that makes the transfer, and cancels it by throwing. */
  void update(long doneBytes, long totalBytes);
}
