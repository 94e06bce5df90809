package outboard;

import io.grpc.EquivalentAddressGroup;
import io.grpc.NameResolver;
import io.grpc.NameResolverProvider;
import io.grpc.NameResolverRegistry;
import io.grpc.ProxyDetector;
import io.grpc.Status;
import java.io.IOException;
import java.net.InetAddress;
import java.net.InetSocketAddress;
import java.net.SocketAddress;
import java.net.URI;
import java.net.UnknownHostException;
import java.util.List;
import java.util.concurrent.Semaphore;
import java.util.concurrent.ThreadLocalRandom;
import java.util.stream.Stream;

/**
 * Looks a name up again soon after a connection fails. gRPC and the JVM each keep an answer for 30
 * s, which outlasts the retries after a rollout.
 */
final class DnsResolver extends NameResolver {
  private static final String SCHEME = "outboard-dns";

  static {
    NameResolverRegistry.getDefaultRegistry().register(new Provider());
  }

  private final String host;
  private final int port;
  private final ProxyDetector proxies;
  private final Semaphore wanted = new Semaphore(0);
  private Thread watcher;

  private DnsResolver(String address, ProxyDetector proxies) {
    this.host = address.substring(0, address.lastIndexOf(':'));
    this.port = Integer.parseInt(address.substring(host.length() + 1));
    this.proxies = proxies;
  }

  /** What to dial, so that an address with a host's name comes here. */
  static String target(String address) {
    String plain = address.replaceFirst("^dns://[^/]*/", "");
    return plain.matches("[\\w.-]*[a-zA-Z][\\w.-]*:\\d{1,5}") ? SCHEME + ":///" + plain : address;
  }

  @Override
  public String getServiceAuthority() {
    return host + ":" + port;
  }

  @Override
  public void start(Listener2 listener) {
    watcher = new Thread(() -> watch(listener), "outboard-dns");
    watcher.setDaemon(true);
    watcher.start();
  }

  @Override
  public void refresh() {
    wanted.release();
  }

  @Override
  public void shutdown() {
    if (watcher != null) {
      watcher.interrupt();
    }
  }

  private void watch(Listener2 listener) {
    try {
      for (String spelling = host; ; spelling = respelled()) {
        try {
          listener.onResult(ResolutionResult.newBuilder().setAddresses(lookUp(spelling)).build());
        } catch (IOException | IllegalArgumentException e) {
          listener.onError(
              Status.UNAVAILABLE.withDescription("cannot resolve " + host).withCause(e));
        }
        Thread.sleep(Connection.POLICY.getMinLookupIntervalMs());
        wanted.acquire();
        wanted.drainPermits();
      }
    } catch (InterruptedException e) {
      // The channel has closed, or gone idle.
    }
  }

  private List<EquivalentAddressGroup> lookUp(String spelling) throws IOException {
    SocketAddress proxied = proxies.proxyFor(InetSocketAddress.createUnresolved(host, port));
    if (proxied != null) {
      return List.of(new EquivalentAddressGroup(proxied));
    }
    InetAddress[] found;
    try {
      found = InetAddress.getAllByName(spelling);
    } catch (UnknownHostException e) { // The JVM's own hosts file minds letter case.
      found = InetAddress.getAllByName(host);
    }
    return Stream.of(found)
        .map(each -> new EquivalentAddressGroup(new InetSocketAddress(each, port)))
        .toList();
  }

  /**
   * The same name to DNS, which ignores letter case, and a new one to the JVM's cache, whose
   * setting is the application's to choose.
   */
  private String respelled() {
    var name = new StringBuilder();
    for (char letter : host.toCharArray()) {
      boolean upper = ThreadLocalRandom.current().nextBoolean();
      name.append(upper ? Character.toUpperCase(letter) : Character.toLowerCase(letter));
    }
    return name.toString();
  }

  private static final class Provider extends NameResolverProvider {
    @Override
    public NameResolver newNameResolver(URI target, Args args) {
      return SCHEME.equals(target.getScheme())
          ? new DnsResolver(target.getPath().substring(1), args.getProxyDetector())
          : null;
    }

    @Override
    public String getDefaultScheme() {
      return SCHEME;
    }

    @Override
    protected boolean isAvailable() {
      return true;
    }

    @Override
    protected int priority() {
      return 0; // Never the default of the application's other channels.
    }
  }
}
