package outboard;

import java.nio.ByteBuffer;
import java.util.Arrays;
import outboard.v1.DataType;
import outboard.v1.Tensor;

/**
 * An immutable array in this process, in row-major order.
 *
 * <p>A method that takes an array, as an {@code Object}, accepts any of these:
 *
 * <ul>
 *   <li>Java's arrays and lists, of any depth, such as {@code float[][]} or {@code List<String>}.
 *       Their numbers take the model's type, and one that does not fit is refused. A {@code byte[]}
 *       is one element, such as a picture's file.
 *   <li>An {@code NdArray}, which must have the model's type already.
 *   <li>A {@link ResidentTensor} of the same lease.
 * </ul>
 *
 * <p>A model's <i>inputs</i> are one array, or a {@code Map} of arrays by name.
 */
public final class NdArray {
  final Tensor tensor;

  NdArray(Tensor tensor) {
    this.tensor = tensor.toBuilder().clearName().build();
  }

  /** A copy of Java's arrays or lists, with their own type, and in their shape or the one given. */
  public static NdArray of(Object values, long... shape) {
    var array = new NdArray(NestedArrays.flatten(values));
    return shape.length == 0 ? array : array.reshape(shape);
  }

  /** An array of any type, such as UINT8, from little-endian bytes. No shape means a scalar. */
  public static NdArray ofBytes(ScalarType type, byte[] data, long... shape) {
    return new NdArray(Tensors.of(DataType.forNumber(type.number), data, shape));
  }

  /** A type and a shape with no elements, for a dry run under {@link DispatchKind#FAKE}. */
  public static NdArray placeholder(ScalarType type, long... shape) {
    var tensor = Tensor.newBuilder().setDtypeValue(type.number).setShapeOnly(true);
    return new NdArray(tensor.addAllShape(Conversions.dims(shape)).build());
  }

  /** The type of its elements. */
  public ScalarType type() {
    return ScalarType.of(tensor.getDtypeValue());
  }

  /** The size of each dimension. */
  public long[] shape() {
    return Conversions.dims(tensor.getShapeList());
  }

  /** The same elements in another shape. */
  public NdArray reshape(long... shape) {
    if (Arrays.stream(shape).anyMatch(size -> size < 0) || count(shape) != count(shape())) {
      throw OutboardException.invalid(this + " cannot have the shape " + Arrays.toString(shape));
    }
    return new NdArray(
        tensor.toBuilder().clearShape().addAllShape(Conversions.dims(shape)).build());
  }

  /** The elements of an array of FLOAT32. */
  public float[] floats() {
    return Tensors.floats(filled());
  }

  /** The same, with a row for each index of the first axis. */
  public float[][] floatRows() {
    float[] all = floats();
    var rows = new float[tensor.getShapeCount() == 0 ? 1 : (int) tensor.getShape(0)][];
    int width = all.length / Math.max(rows.length, 1);
    Arrays.setAll(rows, row -> Arrays.copyOfRange(all, row * width, (row + 1) * width));
    return rows;
  }

  /** The elements of an array of FLOAT64. */
  public double[] doubles() {
    return Tensors.doubles(filled());
  }

  /** The elements of an array of INT16. */
  public short[] shorts() {
    return Tensors.shorts(filled());
  }

  /** The elements of an array of INT32. */
  public int[] ints() {
    return Tensors.ints(filled());
  }

  /** The elements of an array of INT64. */
  public long[] longs() {
    return Tensors.longs(filled());
  }

  /** The elements of an array of BOOL. */
  public boolean[] booleans() {
    return Tensors.booleans(filled());
  }

  /** The elements of an array of STRING, read as UTF-8. */
  public String[] strings() {
    return Tensors.strings(filled());
  }

  /** A read-only, little-endian view of the bytes of an array of any type. */
  public ByteBuffer bytes() {
    return Tensors.data(filled(), tensor.getDtype());
  }

  /** Whether the type, the shape and every bit are the same. */
  @Override
  public boolean equals(Object other) {
    return other instanceof NdArray array && tensor.equals(array.tensor);
  }

  @Override
  public int hashCode() {
    return tensor.hashCode();
  }

  @Override
  public String toString() {
    return type() + Arrays.toString(shape());
  }

  private Tensor filled() {
    if (tensor.getShapeOnly()) {
      throw OutboardException.invalid(this + " belongs to a dry run, so it has no elements");
    }
    return tensor;
  }

  private static long count(long[] shape) {
    return Arrays.stream(shape).reduce(1, (a, b) -> a * b);
  }
}
