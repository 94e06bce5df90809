package outboard;

import static outboard.tflite.v1.PartitionServiceGrpc.*;

import java.io.IOException;
import java.nio.file.Path;
import java.time.Duration;
import java.util.List;
import outboard.tflite.v1.ExportPiecesRequest;
import outboard.tflite.v1.Manifest;
import outboard.tflite.v1.TimePiecesRequest;
import outboard.v1.Handle;

/** Standalone TFLite models that, run in order, compute the whole. */
public final class TfLitePieces extends InterpretedModel {
  private final PiecesManifest manifest;

  TfLitePieces(Lease lease, Handle handle, Manifest manifest) {
    super(lease, handle);
    this.manifest = PiecesManifest.of(manifest);
  }

  /** The pieces, and how they connect. */
  public PiecesManifest manifest() {
    return manifest;
  }

  @Override
  public List<ArraySpec> inputs() {
    return Conversions.list(manifest.inputs(), port -> port.info().spec());
  }

  @Override
  public List<ArraySpec> outputs() {
    return Conversions.list(manifest.outputs(), port -> port.info().spec());
  }

  /** Each piece's median time on the worker's CPU, on zeros. It resets their state. */
  public List<Duration> time() {
    var request = TimePiecesRequest.newBuilder().setPieces(handle()).build();
    return Conversions.list(
        lease.call(getTimePiecesMethod(), request).getSecondsList(),
        seconds -> Duration.ofNanos(Math.round(seconds * 1e9)));
  }

  /** Writes the .tflite files and manifest.json: into a .zip, or else a new folder. */
  public void save(Path path) throws IOException {
    var request = ExportPiecesRequest.newBuilder().setPieces(handle()).build();
    Archives.save(lease, () -> lease.call(getExportPiecesMethod(), request).getArchive(), path);
  }
}
