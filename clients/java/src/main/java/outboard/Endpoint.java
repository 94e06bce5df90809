package outboard;

import io.grpc.ChannelCredentials;
import io.grpc.ClientInterceptor;
import io.grpc.Deadline;
import io.grpc.InsecureChannelCredentials;
import java.io.IOException;
import java.net.InetAddress;
import java.net.UnknownHostException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Duration;
import java.util.List;
import java.util.Map;
import java.util.concurrent.TimeUnit;
import java.util.function.Supplier;

/** A worker's first address, and its options with nothing left to the environment. */
final class Endpoint {
  final String address;
  final String token;
  final ChannelCredentials credentials;
  final Duration retryFor;
  final Supplier<String> requestIds;
  final TransferProgress progress;
  final List<ClientInterceptor> interceptors;
  private final Duration timeout;

  Endpoint(String address, Options options, Map<String, String> environment) {
    if (!address.matches("(dns://[^/]*/)?[^/\\s]+:\\d{1,5}|unix:.+")) {
      throw OutboardException.invalid("an address is HOST:PORT, not \"" + address + "\"");
    }
    this.address = address;
    token = (options.token != null ? options.token : token(environment)).strip();
    if (!token.matches("[ -~]*")) {
      throw OutboardException.invalid("a token must be one line of ASCII text");
    }
    Tls tls = options.tls != null ? options.tls : Tls.from(environment);
    credentials = tls == null ? InsecureChannelCredentials.create() : tls.credentials();
    timeout = options.timeout;
    retryFor = options.retryFor;
    requestIds = options.requestIds;
    progress = options.progress;
    interceptors = List.copyOf(options.interceptors);
  }

  /** For a call that starts now. Null: none. */
  Deadline deadline() {
    Deadline given = CallTimeout.DEADLINE.get();
    return given != null || timeout == null ? given : after(timeout);
  }

  static Deadline after(Duration time) {
    return Deadline.after(TimeUnit.NANOSECONDS.convert(time), TimeUnit.NANOSECONDS);
  }

  /** The name that every replica's certificate has. */
  String authority() {
    return address.startsWith("unix:") ? "localhost" : address.replaceFirst("^dns://[^/]*/", "");
  }

  /** Whether this is a forwarded port of a replica whose name means nothing outside its cluster. */
  boolean isTunnelTo(String advertised) {
    if (!address.matches("(unix:|127\\.|localhost:|\\[::1]).*")
        || !advertised.matches("[^/]+:\\d+")) {
      return false;
    }
    try {
      InetAddress.getByName(advertised.substring(0, advertised.lastIndexOf(':')));
      return false;
    } catch (UnknownHostException e) {
      return true;
    }
  }

  private static String token(Map<String, String> environment) {
    String path = environment.getOrDefault("OUTBOARD_TOKEN_FILE", "");
    if (path.isEmpty()) {
      return environment.getOrDefault("OUTBOARD_TOKEN", "");
    }
    try {
      return Files.readString(Path.of(path)).replaceFirst("^\\uFEFF", "");
    } catch (IOException e) {
      throw OutboardException.invalid("cannot read OUTBOARD_TOKEN_FILE: " + e);
    }
  }
}
