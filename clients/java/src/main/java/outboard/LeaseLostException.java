package outboard;

/** The lease and all its handles are gone. Open a new lease, and load your state again. */
public final class LeaseLostException extends OutboardException {
  private static final long serialVersionUID = 1L;

  LeaseLostException(OutboardException original) {
    super(original);
  }
}
