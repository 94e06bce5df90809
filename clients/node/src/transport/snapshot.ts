/** A deep copy, bytes included. A call outlasts its caller's turn, and may be sent again. */
export function snapshot<T>(value: T): T {
  if (value instanceof Uint8Array) return new Uint8Array(value) as T;
  if (!isContainer(value)) return value;
  if (Array.isArray(value)) return value.map(snapshot) as T;
  const fields = Object.entries(value).map(([name, field]) => [name, snapshot(field)]);
  return Object.setPrototypeOf(Object.fromEntries(fields), Object.getPrototypeOf(value));
}

export function isContainer(value: unknown): value is object {
  return typeof value === "object" && value !== null && !ArrayBuffer.isView(value);
}
