package outboard;

import static outboard.pytorch.v1.PyTorchServiceGrpc.*;

import java.io.IOException;
import java.nio.file.Path;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import outboard.pytorch.v1.*;
import outboard.v1.Tensor;

/** A model in the PyTorch worker. By default it trains in train mode, and infers in eval mode. */
public final class TorchModel extends LoadedModel {
  private final TorchModelInfo info;

  TorchModel(Lease lease, ModelInfo info) {
    super(lease, info.getModel());
    this.info = TorchModelInfo.of(info);
  }

  /** Its parameters, device and formats, as they were when it was loaded. */
  public TorchModelInfo info() {
    return info;
  }

  @Override
  public List<ArraySpec> inputs() {
    return info.inputs();
  }

  @Override
  public List<ArraySpec> outputs() {
    return info.outputs();
  }

  /** The loss over a data set, and the accuracy if the targets are classes. */
  public Evaluation evaluate(Object inputs, Object target, String loss) {
    return evaluate(inputs, target, new EvaluateOptions().loss(loss));
  }

  /** The same, with options. The target is null for a model that computes its own loss. */
  public Evaluation evaluate(Object inputs, Object target, EvaluateOptions options) {
    return evaluate(evaluateRequest(inputs, target, options));
  }

  /** {@link #evaluate(Object, Object, EvaluateOptions)}, in the background. */
  public CompletableFuture<Evaluation> evaluateAsync(
      Object inputs, Object target, EvaluateOptions options) {
    EvaluateRequest request = evaluateRequest(inputs, target, options);
    return lease.async(() -> evaluate(request));
  }

  /** Uses train mode for every call. */
  public void train() {
    setMode(ModelMode.MODEL_MODE_TRAIN);
  }

  /** Uses eval mode for every call, training too. */
  public void eval() {
    setMode(ModelMode.MODEL_MODE_EVAL);
  }

  /** Undoes {@link #train} or {@link #eval}. */
  public void autoMode() {
    setMode(ModelMode.MODEL_MODE_UNSPECIFIED);
  }

  /** Stops training the parameters that match, as in "encoder.*". Returns the trainable ones. */
  public List<String> freeze(String... patterns) {
    return freeze(patterns, false);
  }

  /** The reverse. An optimizer that was made while they were frozen still leaves them alone. */
  public List<String> unfreeze(String... patterns) {
    return freeze(patterns, true);
  }

  /** Copies of its parameters and buffers. */
  public Map<String, NdArray> stateDict() {
    var request = GetStateDictRequest.newBuilder().setModel(handle()).build();
    return lease.fetchAll(lease.call(getGetStateDictMethod(), request).getTensorsList());
  }

  /** Overwrites parameters and buffers. Unless it is strict, names may be missing or unknown. */
  public WeightsMatch loadStateDict(Map<String, ?> state, boolean strict) {
    var request = ImportWeightsRequest.newBuilder().addAllTensors(Operands.inputs(state));
    return importWeights(request, strict);
  }

  /** The same, from a safetensors file or a checkpoint. */
  public WeightsMatch loadWeights(Path path, boolean strict) throws IOException {
    try (var files = lease.spill()) {
      return importWeights(ImportWeightsRequest.newBuilder().setFile(files.add(path)), strict);
    }
  }

  /** Writes it as it is now, in the one of {@link TorchModelInfo#formats} that the suffix names. */
  public void save(Path path) throws IOException {
    var request = SaveModelRequest.newBuilder().setModel(handle());
    request.setFormat(TorchFormats.choose(path, "this model", info.formats()));
    lease.save(lease.call(getSaveModelMethod(), request.build()).getFile(), path);
  }

  /** Writes its state dict as a safetensors file. */
  public void saveWeights(Path path) throws IOException {
    TorchFormats.choose(path, "weights alone", List.of("safetensors"));
    var request = ExportWeightsRequest.newBuilder().setModel(handle()).build();
    lease.save(lease.call(getExportWeightsMethod(), request).getFile(), path);
  }

  /** Writes its eval mode as ONNX, if onnxruntime agrees with it. TorchScript needs a sample. */
  public VerificationReport toOnnx(Path path, VerificationOptions options) throws IOException {
    TorchFormats.choose(path, "an ONNX model", List.of("onnx"));
    var request = ExportToOnnxRequest.newBuilder().setModel(handle()).setVerify(options.message);
    var reply = lease.call(getExportToOnnxMethod(), request.build());
    lease.save(reply.getFile(), path);
    return Warnings.verified(reply.getVerification());
  }

  @Override
  List<Tensor> operands(Object inputs) {
    return Operands.inputs(Columns.areTakenBy(info.task()) ? Columns.filled(inputs) : inputs);
  }

  @Override
  List<Tensor> call(List<Tensor> inputs, boolean keepOutputs) {
    var request = RunModelRequest.newBuilder().setModel(handle()).addAllInputs(inputs);
    request.setKeepOutputs(keepOutputs);
    return lease.call(getRunModelMethod(), request.build()).getOutputsList();
  }

  private EvaluateRequest evaluateRequest(Object inputs, Object target, EvaluateOptions options) {
    var request = options.message.clone().setModel(handle());
    return request.setData(Operands.dataSet(inputs, target)).build();
  }

  private Evaluation evaluate(EvaluateRequest request) {
    return Evaluation.of(lease.call(TrainingServiceGrpc.getEvaluateMethod(), request).getMetrics());
  }

  private void setMode(ModelMode mode) {
    var request = SetModelModeRequest.newBuilder().setModel(handle()).setMode(mode);
    lease.call(getSetModelModeMethod(), request.build());
  }

  private List<String> freeze(String[] patterns, boolean unfreeze) {
    var request = FreezeParametersRequest.newBuilder().setModel(handle()).setUnfreeze(unfreeze);
    request.addAllPatterns(List.of(patterns));
    return List.copyOf(lease.call(getFreezeParametersMethod(), request.build()).getTrainableList());
  }

  private WeightsMatch importWeights(ImportWeightsRequest.Builder request, boolean strict) {
    request.setModel(handle()).setPartial(!strict);
    return WeightsMatch.of(lease.call(getImportWeightsMethod(), request.build()));
  }
}
