package outboard;

import java.util.List;
import outboard.v1.Handle;

/** Holds dispatch modes off the stack. Closing it puts them back. */
public final class StashGuard extends LeaseObject {
  private final List<DispatchMode> modes;

  StashGuard(Lease lease, Handle handle, List<DispatchMode> modes) {
    super(lease, handle);
    this.modes = modes;
  }

  /** The one that was current. */
  public DispatchMode mode() {
    return modes.get(modes.size() - 1);
  }

  /** All that it holds, from the bottom up. */
  public List<DispatchMode> modes() {
    return modes;
  }
}
