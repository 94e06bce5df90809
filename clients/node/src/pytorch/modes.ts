/** Dispatch modes, and the guards that stash them. */

import type { Driver } from "../driver.js";
import { checkName } from "../files.js";
import {
  DispatchModeService,
  type Mode as ModeMessage,
  type ModeReport as Report,
} from "../gen/outboard/pytorch/v1/modes_pb.js";
import type { Handle } from "../gen/outboard/v1/handle_pb.js";
import type { Plain } from "../plain.js";
import { Resource } from "../resource.js";
import type { CallOptions, TransferOptions } from "../transport/connection.js";

const { exportTrace, getModeReport } = DispatchModeService.method;

export type ModeKind = Plain<ModeMessage>["kind"];
export type ModeReport = Plain<Report>;

/** Releasing it, as `await using` or a scope does, takes it off the stack. */
export class Mode extends Resource {
  readonly kind: ModeKind;

  /** @internal */
  constructor(driver: Driver, { handle, kind }: Plain<ModeMessage>) {
    super(driver, handle);
    this.kind = kind;
  }

  /** `ops` for a trace, `flops`, `firstNonFinite`, or `peakBytes`. */
  async report(options?: CallOptions): Promise<ModeReport> {
    return (await this.driver.call(getModeReport, { mode: this }, options)).report as ModeReport;
  }

  /** Writes a trace as JSON for Perfetto. */
  async saveTrace(path: string, options?: TransferOptions): Promise<void> {
    checkName(path, "a trace", ".json");
    const operation = this.driver.begin(options);
    await operation.save((await operation.call(exportTrace, { mode: this })).file, path);
  }
}

/** Holds modes off the stack. Releasing it puts them back. */
export class StashGuard extends Resource {
  /** From the bottom up. */
  readonly modes: Mode[];
  /** The one that was current. */
  readonly mode: Mode;

  /** @internal */
  constructor(driver: Driver, handle: Handle | undefined, modes: Mode[]) {
    super(driver, handle);
    this.modes = modes;
    this.mode = modes.at(-1) as Mode;
  }
}
