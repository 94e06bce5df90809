package outboard;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.lang.reflect.Array;
import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.Collection;
import java.util.HashSet;
import java.util.List;
import java.util.Map;
import java.util.Set;
import outboard.v1.DataType;
import outboard.v1.Tensor;

/**
 * Flattens arrays and lists of any depth into a tensor. A byte[] is one element, as a String is.
 */
final class NestedArrays {
  private static final Map<Class<?>, DataType> TYPES =
      Map.ofEntries(
          Map.entry(float.class, DataType.DATA_TYPE_FLOAT32),
          Map.entry(Float.class, DataType.DATA_TYPE_FLOAT32),
          Map.entry(double.class, DataType.DATA_TYPE_FLOAT64),
          Map.entry(Double.class, DataType.DATA_TYPE_FLOAT64),
          Map.entry(short.class, DataType.DATA_TYPE_INT16),
          Map.entry(Short.class, DataType.DATA_TYPE_INT16),
          Map.entry(int.class, DataType.DATA_TYPE_INT32),
          Map.entry(Integer.class, DataType.DATA_TYPE_INT32),
          Map.entry(long.class, DataType.DATA_TYPE_INT64),
          Map.entry(Long.class, DataType.DATA_TYPE_INT64),
          Map.entry(boolean.class, DataType.DATA_TYPE_BOOL),
          Map.entry(Boolean.class, DataType.DATA_TYPE_BOOL),
          Map.entry(String.class, DataType.DATA_TYPE_STRING),
          Map.entry(byte[].class, DataType.DATA_TYPE_STRING));

  private final List<Long> shape = new ArrayList<>();
  // Single elements, and whole rows of a primitive type.
  private final List<Object> leaves = new ArrayList<>();
  private final Set<DataType> types = new HashSet<>();
  private int rank = -1;
  private long count;

  private NestedArrays() {}

  static Tensor flatten(Object values) {
    var walk = new NestedArrays();
    walk.visit(values, 0);
    DataType type = walk.commonType();
    return Tensors.wrap(
            type, type == DataType.DATA_TYPE_STRING ? walk.strings() : walk.numbers(type))
        .addAllShape(walk.shape)
        .build();
  }

  private void visit(Object value, int depth) {
    if (value == null) {
      throw OutboardException.invalid("an array cannot hold null; a missing number is NaN");
    }
    Class<?> kind = value.getClass();
    if (TYPES.containsKey(kind)) {
      addLeaf(value, TYPES.get(kind), depth, 1);
    } else if (value instanceof Collection<?> || value instanceof Object[]) {
      Object[] items = value instanceof Collection<?> list ? list.toArray() : (Object[]) value;
      addAxis(depth, items.length);
      for (Object item : items) {
        visit(item, depth + 1);
      }
      if (kind.isArray() && TYPES.containsKey(kind.getComponentType())) { // Even if it is empty.
        types.add(TYPES.get(kind.getComponentType()));
      }
    } else if (kind.isArray() && TYPES.containsKey(kind.getComponentType())) {
      addAxis(depth, Array.getLength(value));
      addLeaf(value, TYPES.get(kind.getComponentType()), depth + 1, Array.getLength(value));
    } else {
      throw OutboardException.invalid(
          "expected numbers, booleans, strings or bytes, not a " + kind.getSimpleName());
    }
  }

  private void addAxis(int depth, long length) {
    if (depth == shape.size() && rank < 0) {
      shape.add(length);
    } else if (depth >= shape.size() || shape.get(depth) != length) {
      throw ragged(depth);
    }
  }

  private void addLeaf(Object leaf, DataType type, int depth, int elements) {
    if (depth != shape.size()) {
      throw ragged(depth);
    }
    rank = depth;
    leaves.add(leaf);
    types.add(type);
    count += elements;
  }

  private static OutboardException ragged(int axis) {
    return OutboardException.invalid("the array's rows differ in length along axis " + axis);
  }

  private DataType commonType() {
    if (types.size() <= 1) {
      return types.stream().findAny().orElse(DataType.DATA_TYPE_FLOAT64);
    }
    if (types.contains(DataType.DATA_TYPE_STRING) || types.contains(DataType.DATA_TYPE_BOOL)) {
      throw OutboardException.invalid("an array cannot mix numbers, booleans and strings");
    }
    boolean real =
        types.contains(DataType.DATA_TYPE_FLOAT32) || types.contains(DataType.DATA_TYPE_FLOAT64);
    return real ? DataType.DATA_TYPE_FLOAT64 : DataType.DATA_TYPE_INT64;
  }

  private ByteBuffer strings() {
    return Tensors.lengthPrefixed(
        leaves.stream().map(s -> s instanceof String t ? t.getBytes(UTF_8) : (byte[]) s).toList());
  }

  private ByteBuffer numbers(DataType type) {
    int width =
        switch (type) {
          case DATA_TYPE_BOOL -> 1;
          case DATA_TYPE_INT16 -> 2;
          case DATA_TYPE_FLOAT32, DATA_TYPE_INT32 -> 4;
          default -> 8;
        };
    ByteBuffer data = Tensors.allocate(count * width);
    for (Object leaf : leaves) {
      if (!leaf.getClass().isArray()) {
        put(data, type, leaf);
      } else if (types.size() == 1) {
        putRow(data, leaf, width);
      } else {
        for (int i = 0; i < Array.getLength(leaf); i++) {
          put(data, type, Array.get(leaf, i));
        }
      }
    }
    return data.flip();
  }

  private static void put(ByteBuffer data, DataType type, Object element) {
    switch (type) {
      case DATA_TYPE_BOOL -> data.put((byte) ((Boolean) element ? 1 : 0));
      case DATA_TYPE_INT16 -> data.putShort((Short) element);
      case DATA_TYPE_INT32 -> data.putInt((Integer) element);
      case DATA_TYPE_FLOAT32 -> data.putFloat((Float) element);
      case DATA_TYPE_INT64 -> data.putLong(((Number) element).longValue());
      default -> data.putDouble(((Number) element).doubleValue());
    }
  }

  private static void putRow(ByteBuffer data, Object row, int width) {
    int end = data.position() + Array.getLength(row) * width;
    if (row instanceof float[] values) {
      data.asFloatBuffer().put(values);
    } else if (row instanceof double[] values) {
      data.asDoubleBuffer().put(values);
    } else if (row instanceof short[] values) {
      data.asShortBuffer().put(values);
    } else if (row instanceof int[] values) {
      data.asIntBuffer().put(values);
    } else if (row instanceof long[] values) {
      data.asLongBuffer().put(values);
    } else {
      for (boolean value : (boolean[]) row) {
        data.put((byte) (value ? 1 : 0));
      }
    }
    data.position(end);
  }
}
