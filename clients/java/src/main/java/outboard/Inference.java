package outboard;

import java.util.ArrayList;
import java.util.List;
import outboard.inference.v1.InferTensor;
import outboard.inference.v1.ModelInferRequest;
import outboard.inference.v1.ModelInferResponse;
import outboard.v1.DataType;
import outboard.v1.Tensor;

/** Tensors as the Open Inference Protocol writes them. */
final class Inference {
  private Inference() {}

  static ModelInferRequest request(String model, String version, List<Tensor> inputs) {
    var request = ModelInferRequest.newBuilder().setModelName(model).setModelVersion(version);
    for (Tensor input : inputs) {
      if (input.hasHandle()) {
        throw OutboardException.invalid(
            "a published model takes tensors by value; fetch this one first");
      }
      request
          .addRawInputContents(input.getData())
          .addInputsBuilder()
          .setName(input.getName())
          .setDatatype(datatype(input.getDtype()))
          .addAllShape(input.getShapeList());
    }
    return request.build();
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

  private static String datatype(DataType dtype) {
    String name = dtype.name().substring("DATA_TYPE_".length());
    if (!name.matches("BOOL|U?INT(8|16|32|64)|B?FLOAT(16|32|64)|STRING")) {
      throw OutboardException.invalid("the inference protocol has no datatype for " + dtype);
    }
    return name.replace("BFLOAT", "BF").replace("FLOAT", "FP").replace("STRING", "BYTES");
  }

  private static DataType dtype(String datatype) {
    String name =
        datatype.replace("FP", "FLOAT").replace("BF", "BFLOAT").replace("BYTES", "STRING");
    return DataType.valueOf("DATA_TYPE_" + name);
  }
}
