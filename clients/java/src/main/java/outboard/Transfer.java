package outboard;

import com.google.protobuf.ByteString;
import com.google.protobuf.UnsafeByteOperations;
import io.grpc.Deadline;
import io.grpc.Status;
import java.io.IOException;
import java.io.InputStream;
import java.io.OutputStream;
import java.io.UncheckedIOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Map;
import java.util.zip.CRC32;
import outboard.v1.DownloadRequest;
import outboard.v1.DownloadResponse;
import outboard.v1.File;
import outboard.v1.Handle;
import outboard.v1.Tensor;
import outboard.v1.TensorSpec;
import outboard.v1.TransferHeader;
import outboard.v1.TransferServiceGrpc;
import outboard.v1.UploadRequest;

/** Chunked uploads and downloads. After a lost connection, each starts again from the beginning. */
final class Transfer {
  private static final int CHUNK_BYTES = Connection.PROTOCOL.getChunkBytes();

  private final Session session;
  private final Deadline deadline;
  private final TransferProgress progress;

  Transfer(Session session, Deadline deadline, TransferProgress progress) {
    this.session = session;
    this.deadline = deadline;
    this.progress = progress;
  }

  Handle upload(Tensor tensor) {
    var header = TransferHeader.newBuilder().setSize(tensor.getData().size());
    header.getTensorBuilder().setDtype(tensor.getDtype()).addAllShape(tensor.getShapeList());
    return upload(header.build(), tensor.getData()::newInput);
  }

  Handle upload(ByteString content) {
    return upload(TransferHeader.newBuilder().setSize(content.size()).build(), content::newInput);
  }

  Handle upload(Path path, boolean isDataSet) throws IOException {
    var header =
        TransferHeader.newBuilder().setSize(Files.size(path)).setDataSet(isDataSet).build();
    if (!Files.isRegularFile(path)) {
      throw OutboardException.invalid(
          path + " is not a regular file; send a folder as a zip archive");
    }
    try {
      return upload(header, () -> Files.newInputStream(path));
    } catch (UncheckedIOException e) {
      throw e.getCause();
    }
  }

  ByteString readFile(Handle handle) {
    var data = ByteString.newOutput(CHUNK_BYTES);
    download(handle, data);
    return data.toByteString();
  }

  Tensor read(Handle handle) {
    var data = ByteString.newOutput(CHUNK_BYTES);
    TransferHeader header = download(handle, data);
    if (!header.hasTensor()) {
      throw OutboardException.invalid("handle " + handle.getId() + " is a file, not a tensor");
    }
    TensorSpec spec = header.getTensor();
    return Tensor.newBuilder()
        .setDtype(spec.getDtype())
        .addAllShape(spec.getShapeList())
        .setData(data.toByteString())
        .build();
  }

  void save(File file, Path path) throws IOException {
    try {
      Outputs.replace(
          path,
          partial -> {
            if (file.hasHandle()) {
              download(file.getHandle(), () -> Files.newOutputStream(partial));
            } else {
              Files.write(partial, file.getContent().toByteArray());
            }
          });
    } catch (UncheckedIOException e) {
      throw e.getCause();
    }
  }

  private Handle upload(TransferHeader header, Opener<InputStream> source) {
    return session.numbered(headers -> upload(header, source, headers));
  }

  private Handle upload(
      TransferHeader header, Opener<InputStream> source, Map<String, String> headers) {
    return retrying(
        () -> {
          var call =
              session.connection.start(TransferServiceGrpc.getUploadMethod(), headers, deadline);
          try (var input = source.open();
              var sender = new Sender<>(call)) {
            var checksum = new CRC32();
            boolean wanted = sender.send(UploadRequest.newBuilder().setHeader(header).build());
            long sent = 0;
            for (byte[] chunk; wanted && (chunk = input.readNBytes(CHUNK_BYTES)).length > 0; ) {
              checksum.update(chunk);
              var bytes = UnsafeByteOperations.unsafeWrap(chunk);
              wanted = sender.send(UploadRequest.newBuilder().setChunk(bytes).build());
              progress.update(sent += chunk.length, header.getSize());
            }
            sender.send(UploadRequest.newBuilder().setCrc32((int) checksum.getValue()).build());
            return sender.finish().getHandle();
          }
        });
  }

  private TransferHeader download(Handle handle, ByteString.Output data) {
    return download(
        handle,
        () -> {
          data.reset();
          return data;
        });
  }

  private TransferHeader download(Handle handle, Opener<OutputStream> destination) {
    var method = TransferServiceGrpc.getDownloadMethod();
    var request = DownloadRequest.newBuilder().setHandle(handle).build();
    return retrying(
        () -> {
          try (var output = destination.open()) {
            var receiver = new Receiver(output);
            session.connection.read(method, request, session.named, deadline, receiver::take);
            return receiver.finish();
          }
        });
  }

  private <T> T retrying(Opener<T> attempt) {
    return session.inTurn(
        deadline, () -> session.connection.retrying(deadline, attempt::unchecked));
  }

  interface Opener<T> {
    T open() throws IOException;

    default T unchecked() {
      try {
        return open();
      } catch (IOException e) {
        throw new UncheckedIOException(e);
      }
    }
  }

  static final class Receiver {
    private final OutputStream output;
    private final CRC32 checksum = new CRC32();
    private TransferHeader header;
    private boolean intact;

    Receiver(OutputStream output) {
      this.output = output;
    }

    void take(DownloadResponse message) {
      if (message.hasHeader()) {
        header = message.getHeader();
      } else if (message.hasCrc32()) {
        intact = message.getCrc32() == (int) checksum.getValue();
      } else {
        checksum.update(message.getChunk().asReadOnlyByteBuffer());
        try {
          message.getChunk().writeTo(output);
        } catch (IOException e) {
          throw new UncheckedIOException(e);
        }
      }
    }

    TransferHeader finish() {
      if (!intact) {
        throw OutboardException.of(
            Reason.CHECKSUM_MISMATCH,
            Status.DATA_LOSS,
            "the bytes changed on the way; download them again");
      }
      return header;
    }
  }
}
