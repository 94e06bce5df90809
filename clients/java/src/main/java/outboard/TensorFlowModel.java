package outboard;

import static outboard.tensorflow.v1.TensorFlowServiceGrpc.*;

import java.io.IOException;
import java.nio.file.Path;
import java.util.List;
import java.util.Map;
import outboard.tensorflow.v1.*;
import outboard.v1.Tensor;

/** A model in the TensorFlow worker. Its inputs and outputs are its default signature's. */
public final class TensorFlowModel extends LoadedModel {
  private final TensorFlowModelInfo info;

  TensorFlowModel(Lease lease, LoadModelResponse loaded) {
    super(lease, loaded.getModel());
    this.info = TensorFlowModelInfo.of(loaded);
  }

  /** Its signatures, variables and device. */
  public TensorFlowModelInfo info() {
    return info;
  }

  @Override
  public List<ArraySpec> inputs() {
    return ofDefaultSignature().stream().flatMap(each -> each.inputs().stream()).toList();
  }

  @Override
  public List<ArraySpec> outputs() {
    return ofDefaultSignature().stream().flatMap(each -> each.outputs().stream()).toList();
  }

  /** Runs a signature. One that updates variables trains the model. */
  public Map<String, NdArray> run(Object inputs, String signature) {
    var request = RunModelRequest.newBuilder().setSignature(signature);
    return lease.fetchAll(call(request.addAllInputs(Operands.inputs(inputs))));
  }

  /** The current values of the variables that are named, or of all. */
  public Map<String, NdArray> readVariables(String... names) {
    var request = ReadVariablesRequest.newBuilder().setModel(handle()).addAllNames(List.of(names));
    return lease.fetchAll(lease.call(getReadVariablesMethod(), request.build()).getValuesList());
  }

  /** Sets variables. If one value does not fit, none is set. */
  public void assignVariables(Map<String, ?> values) {
    var request = AssignVariablesRequest.newBuilder().setModel(handle());
    lease.call(getAssignVariablesMethod(), request.addAllValues(Operands.inputs(values)).build());
  }

  /** Writes a SavedModel with the variables as they are now: a .zip, or else a new folder. */
  public void save(Path path) throws IOException {
    var request = SaveModelRequest.newBuilder().setModel(handle()).build();
    Archives.save(lease, () -> lease.call(getSaveModelMethod(), request).getArchive(), path);
  }

  /** Traces one call on a copy of the model, to see where each op runs. */
  public PlacementReport placement(Object inputs) {
    var request = ReportPlacementRequest.newBuilder().setModel(handle());
    request.addAllInputs(Operands.inputs(inputs));
    return PlacementReport.of(lease.call(getReportPlacementMethod(), request.build()));
  }

  /** Writes a .tflite file, if its outputs agree with the model's. */
  public VerificationReport toTfLite(Path path, TfLiteConversionOptions options)
      throws IOException {
    Outputs.format(path, "a TFLite model", List.of("tflite"));
    var request = options.message.clone().setModel(handle()).build();
    var reply = lease.call(getConvertToTfLiteMethod(), request);
    lease.save(reply.getFile(), path);
    return Warnings.verified(reply.getVerification());
  }

  @Override
  List<Tensor> call(List<Tensor> inputs, boolean keepOutputs) {
    return call(RunModelRequest.newBuilder().addAllInputs(inputs).setKeepOutputs(keepOutputs));
  }

  List<Tensor> call(RunModelRequest.Builder request) {
    return lease.call(getRunModelMethod(), request.setModel(handle()).build()).getOutputsList();
  }

  /** One, or none if the model has several and none is the default. */
  private List<TensorFlowModelInfo.Signature> ofDefaultSignature() {
    return info.signatures().stream()
        .filter(s -> s.name().equals(info.defaultSignature()))
        .toList();
  }
}
