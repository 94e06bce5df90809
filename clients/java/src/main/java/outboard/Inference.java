package outboard;

import java.util.ArrayList;
import java.util.List;
import java.util.stream.Stream;
import outboard.inference.v1.InferParameter;
import outboard.inference.v1.InferTensor;
import outboard.inference.v1.ModelInferRequest;
import outboard.inference.v1.ModelInferResponse;
import outboard.inference.v1.TensorMetadata;
import outboard.v1.DataType;
import outboard.v1.OptionsProto;
import outboard.v1.Tensor;
import outboard.v1.TensorSpec;

/** Tensors as the Open Inference Protocol writes them. */
final class Inference {
  private Inference() {}

  static ModelInferRequest.Builder request(String model, String version, List<Tensor> inputs) {
    var request = ModelInferRequest.newBuilder().setModelName(model).setModelVersion(version);
    for (Tensor input : inputs) {
      if (input.hasHandle()) {
        throw OutboardException.invalid(
            "a published model takes tensors by value; fetch this one first");
      }
      if (datatype(input.getDtype()).isEmpty()) {
        throw OutboardException.invalid(
            "the inference protocol has no datatype for " + input.getDtype());
      }
      var described = request.addRawInputContents(input.getData()).addInputsBuilder();
      described.setName(input.getName()).setDatatype(datatype(input.getDtype()));
      described.addAllShape(input.getShapeList());
      if (input.getConvert()) {
        described.putParameters("convert", flag(true));
      }
    }
    return request;
  }

  static InferParameter flag(boolean value) {
    return InferParameter.newBuilder().setBoolParam(value).build();
  }

  static ArraySpec spec(TensorMetadata described) {
    var spec = TensorSpec.newBuilder().setName(described.getName());
    spec.setDtype(dtype(described.getDatatype())).addAllShape(described.getShapeList());
    return ArraySpec.of(spec.build());
  }

  /** Whether a request is a step of a model with state. */
  static boolean hasSequenceId(Object request) {
    return request instanceof ModelInferRequest infer && infer.containsParameters("sequence_id");
  }

  static List<Tensor> outputs(ModelInferResponse reply) {
    List<Tensor> outputs = new ArrayList<>();
    for (InferTensor output : reply.getOutputsList()) {
      outputs.add(
          Tensor.newBuilder()
              .setName(output.getName())
              .setDtype(dtype(output.getDatatype()))
              .addAllShape(output.getShapeList())
              .setData(reply.getRawOutputContents(outputs.size()))
              .build());
    }
    return outputs;
  }

  /** Empty for a type that the protocol lacks. */
  private static String datatype(DataType dtype) {
    return dtype == DataType.UNRECOGNIZED
        ? ""
        : dtype.getValueDescriptor().getOptions().getExtension(OptionsProto.inferenceDatatype);
  }

  private static DataType dtype(String name) {
    return Stream.of(DataType.values()).filter(t -> datatype(t).equals(name)).findAny().get();
  }
}
