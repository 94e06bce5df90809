import { type Inputs, toInputs } from "./arrays.js";
import { warn } from "./driver.js";
import type { Verification as VerificationMessage } from "./gen/outboard/v1/verification_pb.js";
import type { Plain } from "./plain.js";

/** How a conversion is checked against its source. */
export interface VerifyOptions {
  /** Each is one call's inputs. With none, the worker draws random ones. */
  samples?: readonly Inputs[];
  /** The largest difference to accept, as a share of an output's largest value. */
  tolerance?: number;
  /** Defaults to true. */
  verify?: boolean;
}

/** How far a converted model's outputs are from its source's. */
export type Verification = Plain<VerificationMessage>;

/** The options, with those of the check gathered in the request's field for them. */
export function verifying<T extends VerifyOptions>(options: T) {
  const { samples = [], tolerance, verify = true, ...rest } = options;
  const given = samples.map((each) => ({ inputs: toInputs(each) }));
  return { ...rest, verify: { samples: given, tolerance, skip: !verify } };
}

export function verified<T extends Verification | undefined>(report: T): T {
  warn("the conversion", report?.warnings);
  return report;
}
