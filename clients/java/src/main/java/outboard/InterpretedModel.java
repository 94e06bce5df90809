package outboard;

import java.util.List;
import java.util.Map;
import outboard.tflite.v1.ResetModelRequest;
import outboard.tflite.v1.RunModelRequest;
import outboard.tflite.v1.TfLiteServiceGrpc;
import outboard.v1.Handle;
import outboard.v1.Tensor;

/** What a TFLite model and its pieces both do. State is kept from one run to the next. */
public abstract class InterpretedModel extends LoadedModel {
  InterpretedModel(Lease lease, Handle handle) {
    super(lease, handle);
  }

  /** Runs a signature, or with inputs of other shapes, or on real values for quantized ones. */
  public Map<String, NdArray> run(Object inputs, TfLiteRunOptions options) {
    return lease.fetchAll(call(options.message.clone().addAllInputs(Operands.inputs(inputs))));
  }

  /** Puts variables and resources back as they were loaded. */
  public void reset() {
    var request = ResetModelRequest.newBuilder().setModel(handle()).build();
    lease.call(TfLiteServiceGrpc.getResetModelMethod(), request);
  }

  @Override
  List<Tensor> call(List<Tensor> inputs, boolean keepOutputs) {
    return call(RunModelRequest.newBuilder().addAllInputs(inputs).setKeepOutputs(keepOutputs));
  }

  private List<Tensor> call(RunModelRequest.Builder request) {
    request.setModel(handle());
    return lease.call(TfLiteServiceGrpc.getRunModelMethod(), request.build()).getOutputsList();
  }
}
