package outboard;

import static outboard.pytorch.v1.DispatchModeServiceGrpc.getExportTraceMethod;
import static outboard.pytorch.v1.DispatchModeServiceGrpc.getGetModeReportMethod;

import java.io.IOException;
import java.nio.file.Path;
import java.util.List;
import outboard.pytorch.v1.ExportTraceRequest;
import outboard.pytorch.v1.GetModeReportRequest;
import outboard.pytorch.v1.Mode;

/**
 * A TorchDispatchMode, which sees every operator of its lease. Closing it takes it off the stack.
 */
public final class DispatchMode extends LeaseObject {
  private final DispatchKind kind;

  DispatchMode(Lease lease, Mode pushed) {
    super(lease, pushed.getHandle());
    this.kind = DispatchKind.of(pushed.getKindValue());
  }

  /** What it does. */
  public DispatchKind kind() {
    return kind;
  }

  /** What it has seen so far. */
  public DispatchReport report() {
    var request = GetModeReportRequest.newBuilder().setMode(handle()).build();
    return DispatchReport.of(lease.call(getGetModeReportMethod(), request).getReport());
  }

  /** Writes a trace as JSON, for Perfetto. */
  public void saveTrace(Path path) throws IOException {
    Outputs.format(path, "a trace", List.of("json"));
    var request = ExportTraceRequest.newBuilder().setMode(handle()).build();
    lease.save(lease.call(getExportTraceMethod(), request).getFile(), path);
  }
}
