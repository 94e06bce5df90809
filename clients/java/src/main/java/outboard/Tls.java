package outboard;

import io.grpc.ChannelCredentials;
import io.grpc.TlsChannelCredentials;
import java.io.IOException;
import java.nio.file.Path;
import java.util.Map;

/**
 * PEM files for TLS.
 *
 * @param ca the authority to trust, or null for the JVM's own
 * @param cert the client's certificate for mutual TLS, or null
 * @param key that certificate's key, in PKCS #8 form
 */
public record Tls(Path ca, Path cert, Path key) {
  /** Checks that a certificate comes with its key. */
  public Tls {
    if ((cert == null) != (key == null)) {
      throw OutboardException.invalid("mutual TLS needs both a certificate and its key");
    }
  }

  /** Trusts the JVM's own authorities. */
  public static Tls publicRoots() {
    return trusting(null);
  }

  /** Trusts one authority. */
  public static Tls trusting(Path ca) {
    return new Tls(ca, null, null);
  }

  /** Null if the variables ask for no TLS. */
  static Tls from(Map<String, String> environment) {
    var tls =
        new Tls(
            path(environment.get("OUTBOARD_TLS_CA")),
            path(environment.get("OUTBOARD_TLS_CLIENT_CERT")),
            path(environment.get("OUTBOARD_TLS_CLIENT_KEY")));
    // Only a clear no means plaintext, so that a misspelt yes cannot expose the token.
    String wanted = environment.getOrDefault("OUTBOARD_TLS", "").strip();
    return wanted.matches("(?i)|0|false|no|off") && tls.equals(publicRoots()) ? null : tls;
  }

  ChannelCredentials credentials() {
    var credentials = TlsChannelCredentials.newBuilder();
    try {
      if (ca != null) {
        credentials.trustManager(ca.toFile());
      }
      if (cert != null) {
        credentials.keyManager(cert.toFile(), key.toFile());
      }
    } catch (IOException e) {
      throw OutboardException.invalid("cannot read a file for TLS: " + e.getMessage());
    }
    return credentials.build();
  }

  private static Path path(String variable) {
    return variable == null || variable.isEmpty() ? null : Path.of(variable);
  }
}
