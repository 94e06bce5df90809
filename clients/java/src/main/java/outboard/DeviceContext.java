package outboard;

import com.google.protobuf.ListValue;
import com.google.protobuf.Value;
import java.lang.reflect.Array;
import java.util.Collection;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import outboard.tensorflow.v1.CallOpRequest;
import outboard.tensorflow.v1.DeviceContextServiceGrpc;
import outboard.tensorflow.v1.PlaceTensorRequest;
import outboard.v1.Handle;

/** A TensorFlow device's default context. Each call returns when its work is done. */
public final class DeviceContext {
  private final Lease lease;
  private final String device;
  // Null, unless this does the work of a DeviceStream.
  private final Handle stream;

  DeviceContext(Lease lease, String device, Handle stream) {
    this.lease = lease;
    this.device = device;
    this.stream = stream;
  }

  /** Copies an array, or a resident tensor from anywhere, to this device. */
  public DeviceTensor upload(Object array) {
    return copy(array, device);
  }

  /** Copies a tensor to another device, without leaving the worker. */
  public DeviceTensor copy(Object array, String to) {
    return place(array, PlaceTensorRequest.newBuilder().setDevice(to));
  }

  /** Calls an op of tf.raw_ops that has one result, as in {@code op("MatMul", a, b)}. */
  public DeviceTensor op(String name, Object input, Object... others) {
    var request = CallOpRequest.newBuilder().addInputs(Operands.tensor(input));
    for (Object other : others) {
      request.addInputs(Operands.tensor(other));
    }
    List<DeviceTensor> results = call(name, request);
    if (results.size() != 1) {
      results.forEach(DeviceTensor::close);
      throw OutboardException.invalid(name + " has " + results.size() + " results; use callOp");
    }
    return results.get(0);
  }

  /** Calls any op, with attributes such as {@code Map.of("transpose_b", true)}. */
  public List<DeviceTensor> callOp(String name, List<?> inputs, Map<String, ?> attributes) {
    var request = CallOpRequest.newBuilder();
    inputs.forEach(input -> request.addInputs(Operands.tensor(input)));
    attributes.forEach((key, value) -> request.getAttributesBuilder().putFields(key, value(value)));
    return call(name, request);
  }

  DeviceTensor place(Object array, PlaceTensorRequest.Builder request) {
    request.setTensor(Operands.tensor(array));
    if (stream != null) {
      request.setStream(stream);
    }
    var reply = lease.call(DeviceContextServiceGrpc.getPlaceTensorMethod(), request.build());
    return new DeviceTensor(lease, reply.getTensor(), reply.getDevice());
  }

  private List<DeviceTensor> call(String name, CallOpRequest.Builder request) {
    request.setName(name).setDevice(device);
    if (stream != null) {
      request.setStream(stream);
    }
    var reply = lease.call(DeviceContextServiceGrpc.getCallOpMethod(), request.build());
    return Conversions.list(
        reply.getOutputsList(), output -> new DeviceTensor(lease, output, reply.getDevice()));
  }

  private static Value value(Object attribute) {
    var value = Value.newBuilder();
    if (attribute instanceof Boolean flag) {
      value.setBoolValue(flag);
    } else if (attribute instanceof Number number) {
      value.setNumberValue(number.doubleValue());
    } else if (attribute instanceof ScalarType type) {
      value.setStringValue(type.name().toLowerCase(Locale.ROOT));
    } else if (attribute instanceof Collection<?> items) {
      return value(items.toArray());
    } else if (attribute.getClass().isArray()) {
      ListValue.Builder list = value.getListValueBuilder();
      for (int i = 0; i < Array.getLength(attribute); i++) {
        list.addValues(value(Array.get(attribute, i)));
      }
    } else {
      value.setStringValue(attribute.toString());
    }
    return value.build();
  }
}
