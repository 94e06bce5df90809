package outboard;

import java.io.IOException;
import java.nio.file.Path;
import java.util.concurrent.CompletableFuture;
import outboard.tflite.v1.ImportPiecesRequest;
import outboard.tflite.v1.LoadModelRequest;
import outboard.tflite.v1.PartitionServiceGrpc;
import outboard.tflite.v1.TfLiteServiceGrpc;

/** The TFLite worker, as one lease sees it. */
public final class TfLite {
  private final Lease lease;

  TfLite(Lease lease) {
    this.lease = lease;
  }

  /** Loads a .tflite file. */
  public TfLiteModel load(Path path) throws IOException {
    return load(path, new TfLiteLoadOptions());
  }

  /** The same, with options. */
  public TfLiteModel load(Path path, TfLiteLoadOptions options) throws IOException {
    try (var files = lease.spill()) {
      var request = LoadModelRequest.newBuilder().setOptions(options.message);
      request.setFile(files.add(path));
      var reply = lease.call(TfLiteServiceGrpc.getLoadModelMethod(), request.build());
      return ModelFiles.loadedFrom(new TfLiteModel(lease, reply), path);
    }
  }

  /** {@link #load(Path, TfLiteLoadOptions)}, in the background. */
  public CompletableFuture<TfLiteModel> loadAsync(Path path, TfLiteLoadOptions options) {
    return lease.async(() -> load(path, options));
  }

  /** Loads what {@link TfLitePieces#save} wrote. */
  public TfLitePieces loadPieces(Path path) throws IOException {
    return loadPieces(path, new TfLiteLoadOptions());
  }

  /** The same, with options. */
  public TfLitePieces loadPieces(Path path, TfLiteLoadOptions options) throws IOException {
    try (var files = lease.spill()) {
      var request = ImportPiecesRequest.newBuilder().setOptions(options.message);
      request.setArchive(files.add(path));
      var reply = lease.call(PartitionServiceGrpc.getImportPiecesMethod(), request.build());
      return new TfLitePieces(lease, reply.getPieces(), reply.getManifest());
    }
  }
}
