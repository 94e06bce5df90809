package outboard;

import static outboard.caffe.v1.CaffeServiceGrpc.*;

import com.google.protobuf.ByteString;
import java.io.IOException;
import java.nio.file.Path;
import java.util.List;
import java.util.concurrent.CompletableFuture;
import outboard.caffe.v1.CheckNetRequest;
import outboard.caffe.v1.EncodeBlobRequest;
import outboard.caffe.v1.MessageServiceGrpc;
import outboard.caffe.v1.NetSource;

/** The Caffe worker, as one lease sees it. */
public final class Caffe {
  private final Lease lease;

  Caffe(Lease lease) {
    this.lease = lease;
  }

  /** Loads a prototxt with no weights, or a .caffemodel that describes its own inputs. */
  public CaffeNet load(Path definition) throws IOException {
    return load(definition, null);
  }

  /** Loads a prototxt and its .caffemodel. */
  public CaffeNet load(Path definition, Path weights) throws IOException {
    return load(definition, weights, new CaffeLoadOptions());
  }

  /** The same, with options. The weights may be null. */
  public CaffeNet load(Path definition, Path weights, CaffeLoadOptions options) throws IOException {
    try (var files = lease.spill()) {
      var request = options.message.clone();
      add(request.getSourceBuilder(), files, definition, weights);
      var reply = lease.call(getLoadNetMethod(), request.build());
      var net = new CaffeNet(lease, reply.getHandle(), reply.getNet());
      return ModelFiles.loadedFrom(net, definition, weights);
    }
  }

  /** {@link #load(Path, Path, CaffeLoadOptions)}, in the background. */
  public CompletableFuture<CaffeNet> loadAsync(
      Path definition, Path weights, CaffeLoadOptions options) {
    return lease.async(() -> load(definition, weights, options));
  }

  /** Every problem of a net, even one that does not load. The weights may be null. */
  public List<CaffeProblem> check(Path definition, Path weights) throws IOException {
    try (var files = lease.spill()) {
      var request = CheckNetRequest.newBuilder();
      add(request.getSourceBuilder(), files, definition, weights);
      var reply = lease.call(getCheckNetMethod(), request.build());
      return Conversions.list(reply.getProblemsList(), CaffeProblem::of);
    }
  }

  /** A message of a type such as "BatchNormParameter", with no field set. */
  public CaffeMessage message(String type) {
    return message(type, "");
  }

  /** A message from its text form, such as "eps: 0.001". */
  public CaffeMessage message(String type, String text) {
    return CaffeMessage.checked(lease, type, ByteString.copyFromUtf8(text));
  }

  /** A net, solver, solver state or mean file, in any format. */
  public CaffeMessage open(Path path) throws IOException {
    return open(path, "");
  }

  /** A file that holds a message of any type. */
  public CaffeMessage open(Path path, String type) throws IOException {
    return CaffeMessage.checked(lease, type, Operands.file(path).getContent());
  }

  /** A BlobProto, which saved is a mean file. */
  public CaffeMessage blob(Object array) {
    var request = EncodeBlobRequest.newBuilder().setBlob(Operands.tensor(array)).build();
    var reply = lease.call(MessageServiceGrpc.getEncodeBlobMethod(), request);
    return new CaffeMessage(lease, "BlobProto", CaffeMessage.content(lease, reply.getMessage()));
  }

  private static void add(NetSource.Builder source, Spill files, Path definition, Path weights)
      throws IOException {
    source.setDefinition(files.add(definition));
    if (weights != null) {
      source.setWeights(files.add(weights));
    }
  }
}
