package outboard;

import static outboard.inference.v1.GRPCInferenceServiceGrpc.getModelInferMethod;
import static outboard.inference.v1.GRPCInferenceServiceGrpc.getModelMetadataMethod;
import static outboard.inference.v1.GRPCInferenceServiceGrpc.getModelReadyMethod;
import static outboard.v1.PublishServiceGrpc.*;

import java.net.InetAddress;
import java.net.UnknownHostException;
import java.util.Collections;
import java.util.List;
import java.util.Map;
import java.util.OptionalLong;
import java.util.concurrent.CompletableFuture;
import java.util.function.Function;
import java.util.stream.IntStream;
import outboard.inference.v1.InferParameter;
import outboard.inference.v1.ModelInferRequest;
import outboard.inference.v1.ModelInferResponse;
import outboard.inference.v1.ModelMetadataRequest;
import outboard.inference.v1.ModelReadyRequest;
import outboard.v1.PublishRequest;
import outboard.v1.RemoveModelRequest;
import outboard.v1.RollBackModelRequest;

/**
 * A published model's name, and perhaps a version. Its calls need no lease, are spread over the
 * replicas, and are retried on another if one dies. The asynchronous ones hold no thread.
 */
public final class PublishedModel {
  /**
   * What a replica says of a model.
   *
   * @param versions Those being served, oldest first.
   * @param inputs What it takes.
   * @param outputs What it gives.
   * @param properties Such as "engine" and "task".
   */
  public record Info(
      List<Long> versions,
      List<ArraySpec> inputs,
      List<ArraySpec> outputs,
      Map<String, String> properties) {}

  /**
   * A call's place in a sequence, whose calls share a model's state.
   *
   * @param id The caller's name for the sequence.
   * @param start This is its first call.
   * @param end This is its last.
   */
  public record Step(String id, boolean start, boolean end) {}

  private final Worker worker;
  private final String name;
  private final OptionalLong version;
  private volatile boolean isTable;

  PublishedModel(Worker worker, String name, OptionalLong version) {
    this.worker = worker;
    this.name = name;
    this.version = version;
  }

  static PublishedModel publish(Lease lease, PublishRequest request) {
    if (request.getAuthor().isEmpty()) {
      request = request.toBuilder().setAuthor(thisUser()).build();
    }
    var reply = lease.call(getPublishMethod(), request);
    Warnings.log("the model " + request.getName(), reply.getWarningsList());
    return lease.worker.published(request.getName(), reply.getVersion());
  }

  /** What callers name. */
  public String name() {
    return name;
  }

  /** Empty: each call goes to the live version. */
  public OptionalLong version() {
    return version;
  }

  /** Runs it on inputs as {@link NdArray} describes, and returns its outputs by name. */
  public Map<String, NdArray> run(Object inputs) {
    return infer(request(inputs));
  }

  /** The same, for a model with state. These calls keep to one replica, and are not repeated. */
  public Map<String, NdArray> run(Object inputs, Step step) {
    var id = InferParameter.newBuilder().setStringParam(step.id()).build();
    return infer(
        request(inputs)
            .putParameters("sequence_id", id)
            .putParameters("sequence_start", Inference.flag(step.start()))
            .putParameters("sequence_end", Inference.flag(step.end())));
  }

  /** {@link #run(Object)}, in the background. */
  public CompletableFuture<Map<String, NdArray>> runAsync(Object inputs) {
    return inferAsync(inputs, outputs -> outputs);
  }

  /** An embedding for each text. */
  public float[][] embed(List<String> texts) {
    return embeddings(run(texts(texts)));
  }

  /** {@link #embed}, in the background. */
  public CompletableFuture<float[][]> embedAsync(List<String> texts) {
    return inferAsync(texts(texts), this::embeddings);
  }

  /** An answer for each text, or for each picture, as the {@code byte[]} of its file. */
  public List<Prediction> classify(List<?> inputs) {
    return predictions(run(texts(inputs)));
  }

  /**
   * An answer for each row of a table, which is an array for each column. Null is a missing value.
   */
  public List<Prediction> classify(Map<String, ?> columns) {
    return predictions(run(columns));
  }

  /** {@link #classify(List)}, in the background. */
  public CompletableFuture<List<Prediction>> classifyAsync(List<?> inputs) {
    return inferAsync(texts(inputs), this::predictions);
  }

  /** {@link #classify(Map)}, in the background. */
  public CompletableFuture<List<Prediction>> classifyAsync(Map<String, ?> columns) {
    return inferAsync(columns, this::predictions);
  }

  /** How well each text answers a query, in the order of the texts. Higher is better. */
  public float[] rerank(String query, List<String> texts) {
    return scores(run(pairs(query, texts)));
  }

  /** {@link #rerank}, in the background. */
  public CompletableFuture<float[]> rerankAsync(String query, List<String> texts) {
    return inferAsync(pairs(query, texts), this::scores);
  }

  /** Its versions, inputs and outputs. */
  public Info info() {
    var request = ModelMetadataRequest.newBuilder().setName(name).setVersion(versionText());
    var reply = worker.call(getModelMetadataMethod(), request.build());
    return new Info(
        Conversions.list(reply.getVersionsList(), Long::valueOf),
        Conversions.list(reply.getInputsList(), Inference::spec),
        Conversions.list(reply.getOutputsList(), Inference::spec),
        Conversions.map(reply.getPropertiesMap(), value -> value));
  }

  /** Whether a replica can take a call to it. */
  public boolean isReady() {
    var request = ModelReadyRequest.newBuilder().setName(name).setVersion(versionText());
    return worker.call(getModelReadyMethod(), request.build()).getReady();
  }

  /** Makes its version live, or with none the highest below the live one. Returns the number. */
  public long rollback() {
    return rollback(version.orElse(0));
  }

  /** Makes a version the live one, on every replica. */
  public long rollback(long to) {
    var request =
        RollBackModelRequest.newBuilder().setName(name).setVersion(Conversions.unsigned(to));
    return worker.call(getRollBackModelMethod(), request.build()).getVersion();
  }

  /** Deletes its version from the store for good, or with none, all. Returns their numbers. */
  public List<Long> remove() {
    var request = RemoveModelRequest.newBuilder().setName(name);
    version.ifPresent(request::setVersion);
    return worker.call(getRemoveModelMethod(), request.build()).getVersionsList();
  }

  @Override
  public String toString() {
    return version.isPresent() ? name + " version " + versionText() : name;
  }

  private String versionText() {
    return version.isPresent() ? Long.toString(version.getAsLong()) : "";
  }

  private ModelInferRequest.Builder request(Object inputs) {
    boolean needsTable = Columns.needFilling(inputs);
    if (needsTable && !isTable) { // Only a missing value makes it worth asking.
      isTable = Columns.areTakenBy(info().properties().getOrDefault("task", ""));
    }
    Object given = needsTable && isTable ? Columns.filled(inputs) : inputs;
    return Inference.request(name, versionText(), Operands.inputs(given));
  }

  private static String thisUser() {
    String host;
    try {
      host = InetAddress.getLocalHost().getHostName();
    } catch (UnknownHostException e) { // The name has no address.
      host = System.getenv().getOrDefault("HOSTNAME", "localhost");
    }
    String user = System.getProperty("user.name", "?"); // A container's user may have no name.
    return user.equals("?") ? host : user + "@" + host;
  }

  private Map<String, NdArray> infer(ModelInferRequest.Builder request) {
    return outputs(worker.call(getModelInferMethod(), request.build()));
  }

  private <T> CompletableFuture<T> inferAsync(
      Object inputs, Function<Map<String, NdArray>, T> convert) {
    if (!isTable && Columns.needFilling(inputs)) { // It takes a call before this one.
      return Background.start(() -> convert.apply(run(inputs)));
    }
    var deadline = worker.endpoint.deadline();
    return worker
        .next(false)
        .callAsync(
            getModelInferMethod(),
            request(inputs).build(),
            deadline,
            r -> convert.apply(outputs(r)));
  }

  private static Map<String, NdArray> outputs(ModelInferResponse reply) {
    return Lease.byName(Inference.outputs(reply), NdArray::new);
  }

  /** An empty list does not say that it is one of texts. */
  private static Object texts(List<?> inputs) {
    return inputs.isEmpty() ? new String[0] : inputs;
  }

  private static Map<String, Object> pairs(String query, List<String> texts) {
    return Map.of("query", texts(Collections.nCopies(texts.size(), query)), "text", texts(texts));
  }

  private float[][] embeddings(Map<String, NdArray> outputs) {
    return output(outputs, "embedding").floatRows();
  }

  private float[] scores(Map<String, NdArray> outputs) {
    return output(outputs, "score").floats();
  }

  private List<Prediction> predictions(Map<String, NdArray> outputs) {
    String[] labels = output(outputs, "label").strings();
    float[] best = scores(outputs);
    float[][] all = output(outputs, "scores").floatRows();
    return IntStream.range(0, labels.length)
        .mapToObj(row -> new Prediction(labels[row], best[row], boxed(all[row])))
        .toList();
  }

  private static List<Float> boxed(float[] values) {
    return IntStream.range(0, values.length).mapToObj(i -> values[i]).toList();
  }

  private NdArray output(Map<String, NdArray> outputs, String wanted) {
    if (!outputs.containsKey(wanted)) {
      throw OutboardException.invalid(
          "the model " + name + " gives " + outputs.keySet() + ", and no " + wanted + "; use run");
    }
    return outputs.get(wanted);
  }
}
