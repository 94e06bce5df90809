package outboard;

import java.util.ArrayList;
import java.util.Collections;
import java.util.HashMap;
import java.util.LinkedHashSet;
import java.util.List;
import java.util.Map;
import java.util.Set;

/**
 * Closes, when it is closed, every {@link LeaseObject} that its thread has made since it opened.
 * Scopes nest. One outlives its scope if it was retained, or passed to {@link #keep}.
 */
public final class Scope implements AutoCloseable {
  private static final ThreadLocal<Scope> INNERMOST = new ThreadLocal<>();

  private final Scope outer = innermost();
  // Another thread may close a member.
  private final Set<LeaseObject> members = Collections.synchronizedSet(new LinkedHashSet<>());
  private volatile boolean closed;

  private Scope() {}

  /** Opens a scope on this thread. */
  public static Scope open() {
    var scope = new Scope();
    INNERMOST.set(scope);
    return scope;
  }

  /** Hands a member to the enclosing scope, or to the caller if there is none. */
  public <T extends LeaseObject> T keep(T member) {
    if (remove(member)) {
      adopt(firstOpen(outer), member);
    }
    return member;
  }

  /** Gives up one reference to each member, newest first, in one call for each lease. */
  @Override
  public void close() {
    closed = true;
    INNERMOST.set(innermost());
    List<LeaseObject> leaving = new ArrayList<>(members);
    Collections.reverse(leaving);
    Map<Lease, List<Long>> unused = new HashMap<>();
    for (LeaseObject member : leaving) {
      if (remove(member) && member.dropReference()) {
        unused.computeIfAbsent(member.lease, lease -> new ArrayList<>()).add(member.id);
      }
    }
    unused.forEach((lease, ids) -> lease.session.release(ids));
  }

  static void adoptInnermost(LeaseObject member) {
    adopt(innermost(), member);
  }

  boolean remove(LeaseObject member) {
    return members.remove(member);
  }

  private static void adopt(Scope scope, LeaseObject member) {
    member.scope = scope;
    if (scope != null) {
      scope.members.add(member);
    }
  }

  private static Scope innermost() {
    return firstOpen(INNERMOST.get());
  }

  /** Skips scopes that were closed out of order, or by another thread. */
  private static Scope firstOpen(Scope scope) {
    return scope != null && scope.closed ? firstOpen(scope.outer) : scope;
  }
}
