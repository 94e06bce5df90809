package outboard;

import static java.nio.charset.StandardCharsets.UTF_8;

import com.google.protobuf.ByteString;
import com.google.protobuf.UnsafeByteOperations;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import outboard.v1.DataType;
import outboard.v1.Tensor;

/**
 * Copies Java's arrays into tensors by value, and out of them. Elements are in row-major order.
 * With no shape a tensor is a vector. The worker refuses a shape that does not fit the elements.
 */
public final class Tensors {
  private Tensors() {}

  /** A tensor of FLOAT32. */
  public static Tensor of(float[] values, long... shape) {
    ByteBuffer data = allocate((long) values.length * Float.BYTES);
    data.asFloatBuffer().put(values);
    return wrap(DataType.DATA_TYPE_FLOAT32, data, values.length, shape);
  }

  /** A tensor of FLOAT64. */
  public static Tensor of(double[] values, long... shape) {
    ByteBuffer data = allocate((long) values.length * Double.BYTES);
    data.asDoubleBuffer().put(values);
    return wrap(DataType.DATA_TYPE_FLOAT64, data, values.length, shape);
  }

  /** A tensor of INT16. */
  public static Tensor of(short[] values, long... shape) {
    ByteBuffer data = allocate((long) values.length * Short.BYTES);
    data.asShortBuffer().put(values);
    return wrap(DataType.DATA_TYPE_INT16, data, values.length, shape);
  }

  /** A tensor of INT32. */
  public static Tensor of(int[] values, long... shape) {
    ByteBuffer data = allocate((long) values.length * Integer.BYTES);
    data.asIntBuffer().put(values);
    return wrap(DataType.DATA_TYPE_INT32, data, values.length, shape);
  }

  /** A tensor of INT64. */
  public static Tensor of(long[] values, long... shape) {
    ByteBuffer data = allocate((long) values.length * Long.BYTES);
    data.asLongBuffer().put(values);
    return wrap(DataType.DATA_TYPE_INT64, data, values.length, shape);
  }

  /** A tensor of BOOL. */
  public static Tensor of(boolean[] values, long... shape) {
    ByteBuffer data = allocate(values.length);
    for (boolean value : values) {
      data.put((byte) (value ? 1 : 0));
    }
    return wrap(DataType.DATA_TYPE_BOOL, data.flip(), values.length, shape);
  }

  /** A tensor of STRING, in UTF-8. */
  public static Tensor of(String[] values, long... shape) {
    List<byte[]> encoded = Arrays.stream(values).map(value -> value.getBytes(UTF_8)).toList();
    ByteBuffer data = allocate(encoded.stream().mapToLong(e -> Integer.BYTES + e.length).sum());
    encoded.forEach(element -> data.putInt(element.length).put(element));
    return wrap(DataType.DATA_TYPE_STRING, data.flip(), values.length, shape);
  }

  /** A tensor of any type, such as UINT8, from little-endian bytes. No shape means a scalar. */
  public static Tensor of(DataType dtype, byte[] data, long... shape) {
    return build(dtype, ByteString.copyFrom(data), shape);
  }

  /** The one element of a tensor, with no dimensions. */
  public static Tensor scalar(Tensor tensor) {
    return tensor.toBuilder().clearShape().build();
  }

  /** The tensor under a name, which picks a model's input. */
  public static Tensor named(String name, Tensor tensor) {
    return tensor.toBuilder().setName(name).build();
  }

  /** The elements of a tensor of FLOAT32. */
  public static float[] floats(Tensor tensor) {
    var elements = whole(tensor, DataType.DATA_TYPE_FLOAT32, Float.BYTES).asFloatBuffer();
    var values = new float[elements.remaining()];
    elements.get(values);
    return values;
  }

  /** The elements of a tensor of FLOAT64. */
  public static double[] doubles(Tensor tensor) {
    var elements = whole(tensor, DataType.DATA_TYPE_FLOAT64, Double.BYTES).asDoubleBuffer();
    var values = new double[elements.remaining()];
    elements.get(values);
    return values;
  }

  /** The elements of a tensor of INT16. */
  public static short[] shorts(Tensor tensor) {
    var elements = whole(tensor, DataType.DATA_TYPE_INT16, Short.BYTES).asShortBuffer();
    var values = new short[elements.remaining()];
    elements.get(values);
    return values;
  }

  /** The elements of a tensor of INT32. */
  public static int[] ints(Tensor tensor) {
    var elements = whole(tensor, DataType.DATA_TYPE_INT32, Integer.BYTES).asIntBuffer();
    var values = new int[elements.remaining()];
    elements.get(values);
    return values;
  }

  /** The elements of a tensor of INT64. */
  public static long[] longs(Tensor tensor) {
    var elements = whole(tensor, DataType.DATA_TYPE_INT64, Long.BYTES).asLongBuffer();
    var values = new long[elements.remaining()];
    elements.get(values);
    return values;
  }

  /** The elements of a tensor of BOOL. */
  public static boolean[] booleans(Tensor tensor) {
    ByteBuffer data = data(tensor, DataType.DATA_TYPE_BOOL);
    var values = new boolean[data.remaining()];
    for (int i = 0; i < values.length; i++) {
      values[i] = data.get() != 0;
    }
    return values;
  }

  /** The elements of a tensor of STRING, read as UTF-8. */
  public static String[] strings(Tensor tensor) {
    ByteBuffer data = data(tensor, DataType.DATA_TYPE_STRING);
    List<String> values = new ArrayList<>();
    while (data.hasRemaining()) {
      int length = data.remaining() < Integer.BYTES ? -1 : data.getInt();
      if (length < 0 || length > data.remaining()) {
        throw cutShort();
      }
      var element = new byte[length];
      data.get(element);
      values.add(new String(element, UTF_8));
    }
    return values.toArray(String[]::new);
  }

  /** A read-only, little-endian view of the bytes of a tensor, which must be of this type. */
  public static ByteBuffer data(Tensor tensor, DataType dtype) {
    if (tensor.hasHandle()) {
      throw OutboardException.invalid("the tensor is in the worker; fetch it first");
    }
    if (tensor.getDtype() != dtype) {
      throw OutboardException.invalid("the tensor is " + tensor.getDtype() + ", not " + dtype);
    }
    return tensor.getData().asReadOnlyByteBuffer().slice().order(ByteOrder.LITTLE_ENDIAN);
  }

  private static ByteBuffer whole(Tensor tensor, DataType dtype, int elementBytes) {
    ByteBuffer data = data(tensor, dtype);
    if (data.remaining() % elementBytes != 0) {
      throw cutShort();
    }
    return data;
  }

  private static OutboardException cutShort() {
    return OutboardException.invalid("the tensor's data ends in the middle of an element");
  }

  private static ByteBuffer allocate(long size) {
    if (size > Integer.MAX_VALUE) {
      throw OutboardException.invalid("a tensor by value holds under 2 GiB; fill one by its views");
    }
    return ByteBuffer.allocate((int) size).order(ByteOrder.LITTLE_ENDIAN);
  }

  private static Tensor wrap(DataType dtype, ByteBuffer data, int count, long[] shape) {
    var bytes = UnsafeByteOperations.unsafeWrap(data); // Nothing else has the buffer.
    return build(dtype, bytes, shape.length == 0 ? new long[] {count} : shape);
  }

  private static Tensor build(DataType dtype, ByteString data, long[] shape) {
    var tensor = Tensor.newBuilder().setDtype(dtype).setData(data);
    Arrays.stream(shape).forEach(tensor::addShape);
    return tensor.build();
  }
}
