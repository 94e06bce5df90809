package outboard;

import com.google.protobuf.ByteString;
import com.google.protobuf.Message;
import io.grpc.Deadline;
import java.io.IOException;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import outboard.v1.File;
import outboard.v1.Handle;
import outboard.v1.Tensor;

/** Uploads the tensors and files that do not fit in a request, and releases them when closed. */
final class Spill implements AutoCloseable {
  private final Session session;
  private final Transfer transfer;
  private final List<Long> uploads = new ArrayList<>();
  private int left = Connection.PROTOCOL.getInlineBytes();

  Spill(Session session, Deadline deadline, TransferProgress progress) {
    this.session = session;
    this.transfer = new Transfer(session, deadline, progress);
  }

  /** A file of any size for a request. A folder goes as an archive, as does ONNX with its data. */
  File add(Path path) throws IOException {
    try (var archive = Archives.ofModel(path)) {
      return addFile(archive.path(), false);
    }
  }

  File addFile(Path path, boolean isDataSet) throws IOException {
    return File.newBuilder().setHandle(owned(transfer.upload(path, isDataSet))).build();
  }

  @SuppressWarnings("unchecked") // A message's builder builds its own type.
  <M extends Message> M apply(M request) {
    return (M) slim(request);
  }

  @Override
  public void close() {
    session.release(uploads);
  }

  /** The value itself, unless something in it had to be uploaded. */
  private Object slim(Object value) {
    if (value instanceof Tensor tensor) {
      return fits(tensor.getData())
          ? tensor
          : tensor.toBuilder().clearData().setHandle(owned(transfer.upload(tensor))).build();
    }
    if (value instanceof File file) {
      return fits(file.getContent())
          ? file
          : File.newBuilder().setHandle(owned(transfer.upload(file.getContent()))).build();
    }
    int before = uploads.size();
    if (value instanceof List<?> list && !list.isEmpty() && list.get(0) instanceof Message) {
      List<Object> slimmed = list.stream().map(this::slim).toList();
      return uploads.size() == before ? list : slimmed;
    }
    if (value instanceof Message message) {
      Message.Builder builder = null;
      for (var field : message.getAllFields().entrySet()) {
        Object slimmed = slim(field.getValue());
        if (slimmed != field.getValue()) {
          builder = builder == null ? message.toBuilder() : builder;
          builder.setField(field.getKey(), slimmed);
        }
      }
      return builder == null ? message : builder.build();
    }
    return value;
  }

  private boolean fits(ByteString content) {
    boolean fits = content.size() <= left;
    left -= fits ? content.size() : 0;
    return fits;
  }

  private Handle owned(Handle upload) {
    uploads.add(upload.getId());
    return upload;
  }
}
