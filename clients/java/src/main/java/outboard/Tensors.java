package outboard;

import static java.nio.charset.StandardCharsets.UTF_8;

import com.google.protobuf.UnsafeByteOperations;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.util.ArrayList;
import java.util.List;
import outboard.v1.DataType;
import outboard.v1.Tensor;

/**
 * For raw calls, copies Java's arrays into tensor messages and out of them. Other calls use {@link
 * NdArray}. Elements are in row-major order, and with no shape a tensor is a vector.
 */
public final class Tensors {
  private Tensors() {}

  /** A tensor of FLOAT32. */
  public static Tensor of(float[] values, long... shape) {
    return shaped(values, shape);
  }

  /** A tensor of FLOAT64. */
  public static Tensor of(double[] values, long... shape) {
    return shaped(values, shape);
  }

  /** A tensor of INT16. */
  public static Tensor of(short[] values, long... shape) {
    return shaped(values, shape);
  }

  /** A tensor of INT32. */
  public static Tensor of(int[] values, long... shape) {
    return shaped(values, shape);
  }

  /** A tensor of INT64. */
  public static Tensor of(long[] values, long... shape) {
    return shaped(values, shape);
  }

  /** A tensor of BOOL. */
  public static Tensor of(boolean[] values, long... shape) {
    return shaped(values, shape);
  }

  /** A tensor of STRING, in UTF-8. */
  public static Tensor of(String[] values, long... shape) {
    return shaped(values, shape);
  }

  /** A tensor of any type, such as UINT8, from little-endian bytes. No shape means a scalar. */
  public static Tensor of(DataType dtype, byte[] data, long... shape) {
    return wrap(dtype, ByteBuffer.wrap(data.clone())).addAllShape(Conversions.dims(shape)).build();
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

  static ByteBuffer allocate(long size) {
    if (size > Integer.MAX_VALUE) {
      throw OutboardException.invalid("a tensor by value holds under 2 GiB; fill one by its views");
    }
    return ByteBuffer.allocate((int) size).order(ByteOrder.LITTLE_ENDIAN);
  }

  static ByteBuffer lengthPrefixed(List<byte[]> elements) {
    ByteBuffer data = allocate(elements.stream().mapToLong(e -> Integer.BYTES + e.length).sum());
    elements.forEach(element -> data.putInt(element.length).put(element));
    return data.flip();
  }

  /** Takes the buffer, which nothing else may have. */
  static Tensor.Builder wrap(DataType dtype, ByteBuffer data) {
    return Tensor.newBuilder().setDtype(dtype).setData(UnsafeByteOperations.unsafeWrap(data));
  }

  private static Tensor shaped(Object vector, long[] shape) {
    Tensor flat = NestedArrays.flatten(vector);
    return shape.length == 0
        ? flat
        : flat.toBuilder().clearShape().addAllShape(Conversions.dims(shape)).build();
  }
}
