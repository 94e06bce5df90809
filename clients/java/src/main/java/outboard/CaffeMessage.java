package outboard;

import static outboard.caffe.v1.MessageServiceGrpc.*;

import com.google.protobuf.ByteString;
import com.google.protobuf.FieldMask;
import com.google.protobuf.TextFormat;
import java.io.IOException;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Collection;
import java.util.List;
import java.util.stream.Collectors;
import outboard.caffe.v1.*;
import outboard.v1.File;

/**
 * Any Caffe message, which the worker reads and edits. It holds its own bytes and no handle, and is
 * not thread-safe. A path names a field, as in "batch_norm_param.eps" or "param.0.lr_mult". Each
 * edit is one call, and returns whether it changed anything.
 */
public final class CaffeMessage {
  private final Lease lease;
  private final String type;
  // As a file would hold it, in the format that it came in.
  private ByteString content;

  CaffeMessage(Lease lease, String type, ByteString content) {
    this.lease = lease;
    this.type = type;
    this.content = content;
  }

  /** One that is known to parse. With no type, it has the one that its content fits. */
  static CaffeMessage checked(Lease lease, String type, ByteString content) {
    CaffeFields fields = new CaffeMessage(lease, type, content).read();
    Warnings.log("a " + fields.type(), fields.warnings());
    return new CaffeMessage(lease, fields.type(), content);
  }

  /** Such as "BatchNormParameter". */
  public String type() {
    return type;
  }

  /** A copy. Makes no call. */
  public CaffeMessage copy() {
    return new CaffeMessage(lease, type, content);
  }

  /** Its fields, unknown fields, size and text form. */
  public CaffeFields read() {
    return read("");
  }

  /** The same, for the message at a path. */
  public CaffeFields read(String path) {
    var request = ReadMessageRequest.newBuilder().setMessage(document()).setPath(path).build();
    return CaffeFields.of(lease.call(getReadMessageMethod(), request));
  }

  /** A field's value in text form, which is its default if it is absent. */
  public String get(String path) {
    return field(path).value();
  }

  /** Whether a field is set, even to its default. */
  public boolean has(String path) {
    return field(path).present();
  }

  /** Sets a field to a number, a boolean, a list, or a string that is its value in text form. */
  public boolean set(String path, Object value) {
    return edit(assignment(path, value));
  }

  /** Makes fields absent, or with no paths, all of them. */
  public boolean clear(String... paths) {
    return edit(Edit.newBuilder().setClear(mask(paths)));
  }

  /** Protobuf's MergeFrom: present fields overwrite, and repeated ones append. */
  public boolean mergeFrom(CaffeMessage other) {
    return edit(Edit.newBuilder().setMergeFrom(other.document()));
  }

  /** Protobuf's CopyFrom. */
  public boolean copyFrom(CaffeMessage other) {
    return edit(Edit.newBuilder().setCopyFrom(other.document()));
  }

  /** Drops the fields that the schema lacks, which are otherwise always kept. */
  public boolean discardUnknownFields() {
    return edit(Edit.newBuilder().setDiscardUnknown(true));
  }

  /** Brings a net or a solver to the current format, as Caffe's tools do. */
  public boolean upgrade() {
    return edit(Edit.newBuilder().setUpgrade(true));
  }

  /** Exchanges fields with another message of the type, or with no paths, everything. */
  public void swap(CaffeMessage other, String... paths) {
    var request = SwapMessagesRequest.newBuilder().setFirst(document()).setSecond(other.document());
    var reply = lease.call(getSwapMessagesMethod(), request.setMask(mask(paths)).build());
    content = content(lease, reply.getFirst());
    other.content = content(lease, reply.getSecond());
  }

  /** In the binary, text or JSON form. */
  public byte[] serialize(CaffeFormat format) {
    return formatted(format).toByteArray();
  }

  /** Writes it in the format that the name says, or else in the one that it came in. */
  public void save(Path path) throws IOException {
    lease.save(File.newBuilder().setContent(formatted(formatFor(path, type))).build(), path);
  }

  /** The blobs of a mean file or a solver state. */
  public List<NdArray> arrays() {
    var request = DecodeBlobsRequest.newBuilder().setMessage(document()).build();
    return lease.fetchEach(lease.call(getDecodeBlobsMethod(), request).getBlobsList());
  }

  @Override
  public String toString() {
    return type + ", " + content.size() + " bytes";
  }

  static Edit.Builder assignment(String path, Object value) {
    String text =
        value instanceof Collection<?> items
            ? items.stream().map(CaffeMessage::literal).collect(Collectors.joining(", ", "[", "]"))
            : value.toString();
    return Edit.newBuilder().setAssign(Assignment.newBuilder().setPath(path).setValue(text));
  }

  static ByteString content(Lease lease, Document result) {
    return switch (result.getContentCase()) {
      case TEXT -> result.getTextBytes();
      case JSON -> result.getJsonBytes();
      case FILE -> lease.fetch(result.getFile());
      default -> result.getBinary();
    };
  }

  /** The one that a name promises. Some names promise a type, too. */
  static CaffeFormat formatFor(Path path, String type) {
    var suffixes =
        new ArrayList<>(List.of("", "prototxt", "pbtxt", "txt", "json", "binaryproto", "pb"));
    switch (type) {
      case "NetParameter" -> suffixes.add("caffemodel");
      case "SolverState" -> suffixes.add("solverstate");
      default -> {}
    }
    return switch (Outputs.format(path, type.isEmpty() ? "a definition" : "a " + type, suffixes)) {
      case "" -> CaffeFormat.UNSPECIFIED;
      case "prototxt", "pbtxt", "txt" -> CaffeFormat.TEXT;
      case "json" -> CaffeFormat.JSON;
      default -> CaffeFormat.BINARY;
    };
  }

  private static String literal(Object item) {
    return item instanceof String text
        ? '"' + TextFormat.escapeBytes(ByteString.copyFromUtf8(text)) + '"'
        : item.toString();
  }

  private static FieldMask mask(String[] paths) {
    return FieldMask.newBuilder().addAllPaths(List.of(paths)).build();
  }

  private CaffeFields.FieldState field(String path) {
    int dot = path.lastIndexOf('.');
    CaffeFields parent = read(path.substring(0, Math.max(dot, 0)));
    String name = path.substring(dot + 1);
    return parent.fields().stream()
        .filter(field -> field.name().equals(name))
        .findAny()
        .orElseThrow(() -> OutboardException.invalid(parent.type() + " has no field " + name));
  }

  private Document document() {
    var document = Document.newBuilder().setType(type);
    return (content.isEmpty() ? document : document.setFile(File.newBuilder().setContent(content)))
        .build();
  }

  private ByteString formatted(CaffeFormat format) {
    var request = EditMessageRequest.newBuilder().setMessage(document());
    request.setFormatValue(format.number);
    return content(lease, lease.call(getEditMessageMethod(), request.build()).getMessage());
  }

  private boolean edit(Edit.Builder edit) {
    var request = EditMessageRequest.newBuilder().setMessage(document()).addEdits(edit).build();
    var reply = lease.call(getEditMessageMethod(), request);
    content = content(lease, reply.getMessage());
    return reply.getChanged();
  }
}
