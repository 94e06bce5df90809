package outboard;

import io.grpc.ClientInterceptor;
import java.time.Duration;
import java.util.ArrayList;
import java.util.List;
import java.util.function.Supplier;

/** How to be let in by a worker, and how long to wait for it. {@link Worker#connect} copies it. */
public final class Options {
  String token;
  Tls tls;
  Duration timeout;
  Duration retryFor = Duration.ofMillis(Connection.POLICY.getRetryForMs());
  Supplier<String> requestIds = () -> null;
  TransferProgress progress = TransferProgress.NONE;
  final List<ClientInterceptor> interceptors = new ArrayList<>();

  /** Starts with every default. */
  public Options() {}

  /** Defaults to the content of OUTBOARD_TOKEN_FILE, or else OUTBOARD_TOKEN. */
  public Options token(String token) {
    this.token = token;
    return this;
  }

  /** Defaults to what the OUTBOARD_TLS variables say, or else to none. */
  public Options tls(Tls tls) {
    this.tls = tls;
    return this;
  }

  /** The longest that a call or transfer may take, with its retries. Defaults to no limit. */
  public Options timeout(Duration timeout) {
    this.timeout = timeout;
    return this;
  }

  /** How long to keep retrying a worker that is unreachable or busy. Defaults to 5 s. */
  public Options retryFor(Duration retryFor) {
    this.retryFor = retryFor;
    return this;
  }

  /** Asked on each caller's thread for its call's name in the worker's log. It may answer null. */
  public Options requestIds(Supplier<String> requestIds) {
    this.requestIds = requestIds;
    return this;
  }

  /** Hears how far each upload of a file, or download from the hub, has come. */
  public Options progress(TransferProgress progress) {
    this.progress = progress;
    return this;
  }

  /** Adds an interceptor, such as OpenTelemetry's, to every connection. */
  public Options intercept(ClientInterceptor interceptor) {
    interceptors.add(interceptor);
    return this;
  }
}
