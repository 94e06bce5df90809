package outboard;

import java.util.Arrays;
import java.util.Collection;
import java.util.LinkedHashMap;
import java.util.Map;

/** A table model's inputs, which may hold missing values. */
final class Columns {
  private Columns() {}

  static boolean areTakenBy(String task) {
    return task.startsWith("table");
  }

  /** Whether they are inputs that only a table model takes. */
  static boolean needFilling(Object inputs) {
    return inputs instanceof Map<?, ?> named
        && named.values().stream().anyMatch(column -> isMixed(cells(column)));
  }

  /** A missing number becomes NaN, and a missing text "". */
  static Object filled(Object inputs) {
    if (!(inputs instanceof Map<?, ?> named)) {
      return inputs;
    }
    Map<Object, Object> columns = new LinkedHashMap<>();
    named.forEach(
        (name, given) -> columns.put(name, isMixed(cells(given)) ? fill(cells(given)) : given));
    return columns;
  }

  private static Object[] cells(Object column) {
    if (column instanceof Collection<?> list) {
      return list.toArray();
    }
    return column instanceof Object[] array ? array : new Object[0];
  }

  private static boolean isMixed(Object[] cells) {
    return Arrays.stream(cells)
        .anyMatch(cell -> cell == null || cell instanceof String != cells[0] instanceof String);
  }

  private static Object fill(Object[] cells) {
    boolean isText = Arrays.stream(cells).anyMatch(String.class::isInstance);
    return Arrays.stream(cells).map(cell -> isText ? text(cell) : number(cell)).toArray();
  }

  private static Object text(Object cell) {
    if (cell instanceof Number number) {
      return Double.isNaN(number.doubleValue()) ? "" : number.toString();
    }
    return cell == null ? "" : cell;
  }

  private static Object number(Object cell) {
    if (cell instanceof Boolean flag) {
      return flag ? 1.0 : 0.0;
    }
    return cell == null ? (Object) Double.NaN : cell;
  }
}
