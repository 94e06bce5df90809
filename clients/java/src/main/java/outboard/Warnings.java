package outboard;

import java.util.List;
import outboard.v1.Verification;

/** Passes a worker's warnings to the application's log, under the name "outboard". */
final class Warnings {
  private static final System.Logger LOG = System.getLogger("outboard");

  private Warnings() {}

  static void log(String subject, List<String> warnings) {
    warnings.forEach(each -> LOG.log(System.Logger.Level.WARNING, "{0}: {1}", subject, each));
  }

  static VerificationReport verified(Verification verification) {
    log("a converted model", verification.getWarningsList());
    return VerificationReport.of(verification);
  }
}
