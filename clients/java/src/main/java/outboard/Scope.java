package outboard;

import java.util.ArrayList;
import java.util.Collections;
import java.util.HashMap;
import java.util.LinkedHashSet;
import java.util.List;
import java.util.Map;
import java.util.Set;

/**
 * Closes, when it is closed, every {@link Resource} that its thread has made since it opened.
 * Scopes nest. A resource outlives its scope if it was retained, or passed to {@link #keep}.
 */
public final class Scope implements AutoCloseable {
  private static final ThreadLocal<Scope> INNERMOST = new ThreadLocal<>();

  private final Scope outer = innermost();
  // Another thread may close a member.
  private final Set<Resource> members = Collections.synchronizedSet(new LinkedHashSet<>());
  private volatile boolean closed;

  private Scope() {}

  /** Opens a scope on this thread. */
  public static Scope open() {
    var scope = new Scope();
    INNERMOST.set(scope);
    return scope;
  }

  /** Hands a member to the enclosing scope, or to the caller if there is none. */
  public Resource keep(Resource resource) {
    if (remove(resource)) {
      adopt(firstOpen(outer), resource);
    }
    return resource;
  }

  /** Gives up one reference to each member, newest first, in one call for each lease. */
  @Override
  public void close() {
    closed = true;
    INNERMOST.set(innermost());
    List<Resource> leaving = new ArrayList<>(members);
    Collections.reverse(leaving);
    Map<Lease, List<Long>> unused = new HashMap<>();
    for (Resource member : leaving) {
      if (remove(member) && member.dropReference()) {
        unused.computeIfAbsent(member.lease, lease -> new ArrayList<>()).add(member.id);
      }
    }
    unused.forEach((lease, ids) -> lease.session.release(ids));
  }

  static void adoptInnermost(Resource resource) {
    adopt(innermost(), resource);
  }

  boolean remove(Resource resource) {
    return members.remove(resource);
  }

  private static void adopt(Scope scope, Resource resource) {
    resource.scope = scope;
    if (scope != null) {
      scope.members.add(resource);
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
