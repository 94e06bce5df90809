package outboard;

import static outboard.v1.DataSetServiceGrpc.*;

import java.io.IOException;
import java.io.OutputStream;
import java.nio.file.Files;
import java.nio.file.Path;
import java.security.DigestOutputStream;
import java.security.MessageDigest;
import java.security.NoSuchAlgorithmException;
import java.util.HexFormat;
import outboard.v1.CreateDataSetRequest;
import outboard.v1.DataSetInfo;
import outboard.v1.DataSetOptions;
import outboard.v1.DeleteDataSetRequest;
import outboard.v1.FindDataSetRequest;

/** Examples in the store, which jobs train on. */
public final class Dataset {
  private final Worker worker;
  private final DatasetInfo info;

  Dataset(Worker worker, DataSetInfo info) {
    this.worker = worker;
    this.info = DatasetInfo.of(info);
  }

  static Dataset store(Worker worker, Path path, DataSetOptions options, TransferProgress progress)
      throws IOException {
    try (var file = Archives.of(path)) {
      var find = FindDataSetRequest.newBuilder().setSha256(sha256(file.path())).setOptions(options);
      DataSetInfo info = worker.call(getFindDataSetMethod(), find.build()).getDataSet();
      if (info.getId().isEmpty()) {
        try (var lease = worker.openLease();
            var uploads = lease.spill(progress)) {
          var create = CreateDataSetRequest.newBuilder().setOptions(options);
          create.setFile(uploads.addFile(file.path(), true)).setSource("" + path.getFileName());
          info = lease.call(getCreateDataSetMethod(), create.build()).getDataSet();
        }
      }
      Warnings.log(path.toString(), info.getWarningsList());
      return new Dataset(worker, info);
    }
  }

  /** Its name in the store, which its rows determine. */
  public String id() {
    return info.id();
  }

  /** Its rows, its columns, and the count of each class. */
  public DatasetInfo info() {
    return info;
  }

  /** Deletes it from the store, unless a job that is queued or running has it. */
  public void delete() {
    worker.call(getDeleteDataSetMethod(), DeleteDataSetRequest.newBuilder().setId(id()).build());
  }

  @Override
  public String toString() {
    return "Dataset " + id() + ", " + info.rows() + " rows";
  }

  private static String sha256(Path path) throws IOException {
    try (var sink =
        new DigestOutputStream(
            OutputStream.nullOutputStream(), MessageDigest.getInstance("SHA-256"))) {
      Files.copy(path, sink);
      return HexFormat.of().formatHex(sink.getMessageDigest().digest());
    } catch (NoSuchAlgorithmException e) {
      throw new AssertionError("every Java platform has SHA-256", e);
    }
  }
}
