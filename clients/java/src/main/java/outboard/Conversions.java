package outboard;

import com.google.protobuf.MessageOrBuilder;
import com.google.protobuf.TextFormat;
import com.google.protobuf.Timestamp;
import io.grpc.Status;
import java.time.Duration;
import java.time.Instant;
import java.util.Arrays;
import java.util.Collections;
import java.util.List;
import java.util.Map;
import java.util.TreeMap;
import java.util.function.Function;
import java.util.function.Predicate;
import outboard.pytorch.v1.ParameterGroup;
import outboard.pytorch.v1.Tuple;
import outboard.v1.Shape;
import outboard.v1.TensorSpec;

/** Between Java's values and protobuf's, for the options and records that are generated. */
final class Conversions {
  private Conversions() {}

  static <A, B> List<B> list(List<A> values, Function<A, B> convert) {
    return values.stream().map(convert).toList();
  }

  /** In the order of its keys, since protobuf's has none. */
  static <K, A, B> Map<K, B> map(Map<K, A> values, Function<A, B> convert) {
    Map<K, B> converted = new TreeMap<>();
    values.forEach((key, value) -> converted.put(key, convert.apply(value)));
    return Collections.unmodifiableMap(converted);
  }

  /** The constant that matches, or else the first, which stands for an unknown one. */
  static <E> E find(E[] constants, Predicate<E> matches) {
    return Arrays.stream(constants).filter(matches).findAny().orElse(constants[0]);
  }

  static int unsigned(int value) {
    return (int) unsigned((long) value);
  }

  /** The worker would read a negative number as a huge one. */
  static long unsigned(long value) {
    if (value < 0) {
      throw OutboardException.invalid("expected zero or more, not " + value);
    }
    return value;
  }

  static Duration duration(com.google.protobuf.Duration time) {
    return Duration.ofSeconds(time.getSeconds(), time.getNanos());
  }

  static com.google.protobuf.Duration duration(Duration time) {
    var message = com.google.protobuf.Duration.newBuilder();
    return message.setSeconds(time.getSeconds()).setNanos(time.getNano()).build();
  }

  static Instant instant(Timestamp time) {
    return Instant.ofEpochSecond(time.getSeconds(), time.getNanos());
  }

  static List<Long> dims(long... shape) {
    return Arrays.stream(shape).boxed().toList();
  }

  static long[] dims(List<Long> shape) {
    return shape.stream().mapToLong(Long::longValue).toArray();
  }

  static Shape shape(long... shape) {
    return Shape.newBuilder().addAllDims(dims(shape)).build();
  }

  static TensorSpec spec(String name, long... shape) {
    return TensorSpec.newBuilder().setName(name).addAllShape(dims(shape)).build();
  }

  static Tuple tuple(double... values) {
    if (values.length != 2 && values.length != 3) {
      throw OutboardException.invalid("expected two or three numbers, not " + values.length);
    }
    var tuple = Tuple.newBuilder().setFirst(values[0]).setSecond(values[1]);
    return (values.length == 3 ? tuple.setThird(values[2]) : tuple).build();
  }

  static ParameterGroup group(Optimizers.Options options, String... patterns) {
    var group = ParameterGroup.newBuilder().addAllPatterns(List.of(patterns));
    return group.setOptions(options.message).build();
  }

  static String text(MessageOrBuilder message) {
    return TextFormat.printer().printToString(message).replaceAll("\\s+", " ").strip();
  }

  static OutboardException newerWorker(MessageOrBuilder message) {
    String type = message.getDescriptorForType().getName();
    return OutboardException.of(
        Reason.UNSUPPORTED,
        Status.UNIMPLEMENTED,
        "the worker sent a kind of " + type + " that this library lacks; upgrade the library");
  }
}
