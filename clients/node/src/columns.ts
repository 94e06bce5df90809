/** A table model's inputs, which may hold missing values. */

import { type Inputs, isRecord } from "./arrays.js";

/** A value of a table. A missing one is null. */
export type Cell = number | string | boolean | null | undefined;
export type Columns = Readonly<Record<string, readonly Cell[]>>;

export function isTableTask(task = ""): boolean {
  return task.startsWith("table");
}

/** Whether they are inputs that only a table model takes. */
export function needsFilling(inputs: Inputs | Columns): boolean {
  return isRecord(inputs) && Object.values(inputs).some(isMixed);
}

/** A missing number becomes NaN, and a missing text "". */
export function filled(inputs: Inputs | Columns): Inputs {
  if (!isRecord(inputs)) return inputs as Inputs;
  const columns = Object.entries<unknown>(inputs);
  return Object.fromEntries(columns.map(([name, c]) => [name, isMixed(c) ? fill(c) : c])) as Inputs;
}

export function columnsOf(rows: readonly Readonly<Record<string, Cell>>[]): Columns {
  const names = [...new Set(rows.flatMap(Object.keys))];
  return Object.fromEntries(names.map((name) => [name, rows.map((row) => row[name])]));
}

function isMixed(cells: unknown): cells is Cell[] {
  // Unlike `some`, this visits an array's holes.
  return (
    Array.isArray(cells) && cells.findIndex((c) => c == null || typeof c !== typeof cells[0]) >= 0
  );
}

function fill(cells: Cell[]): unknown[] {
  if (!cells.some((cell) => typeof cell === "string")) {
    return Array.from(cells, (cell) =>
      typeof cell === "boolean" ? Number(cell) : (cell ?? Number.NaN),
    );
  }
  return Array.from(cells, (cell) => {
    if (cell == null || Number.isNaN(cell)) return "";
    return typeof cell === "number" ? String(cell) : cell;
  });
}
