package outboard;

import com.google.protobuf.UnsafeByteOperations;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import java.util.Map;
import outboard.pytorch.v1.DataSet;
import outboard.v1.File;
import outboard.v1.Sample;
import outboard.v1.Tensor;

/** Puts a caller's arrays into requests, as {@link NdArray} describes. */
final class Operands {
  private Operands() {}

  static Tensor tensor(Object array) {
    if (array instanceof ResidentTensor resident) {
      return Tensor.newBuilder().setHandle(resident.handle()).build();
    }
    if (array instanceof NdArray exact) {
      return exact.tensor;
    }
    return NestedArrays.flatten(array).toBuilder().setConvert(true).build();
  }

  static List<Tensor> inputs(Object inputs) {
    if (inputs instanceof Map<?, ?> named) {
      return named.entrySet().stream()
          .map(each -> Tensors.named(each.getKey().toString(), tensor(each.getValue())))
          .toList();
    }
    return List.of(tensor(inputs));
  }

  static Sample sample(Object inputs) {
    return Sample.newBuilder().addAllInputs(inputs(inputs)).build();
  }

  /** The target is null for a model that computes its own loss. */
  static DataSet dataSet(Object inputs, Object target) {
    var data = DataSet.newBuilder().addAllInputs(inputs(inputs));
    return (target == null ? data : data.setTarget(tensor(target))).build();
  }

  /** By value. {@link Spill#add} takes a file of any size. */
  static File file(Path path) throws IOException {
    var content = UnsafeByteOperations.unsafeWrap(Files.readAllBytes(path));
    return File.newBuilder().setContent(content).build();
  }
}
