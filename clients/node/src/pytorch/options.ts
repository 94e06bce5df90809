/** The options of each class in `torch.optim`, under its own name and with its own arguments. */

import { invalid } from "../errors.js";
import type { Loss as LossMessage } from "../gen/outboard/pytorch/v1/autograd_pb.js";
import type { OptimizerOptions as Message } from "../gen/outboard/pytorch/v1/optimizers_pb.js";
import type { Recipe as RecipeMessage } from "../gen/outboard/pytorch/v1/training_pb.js";
import { type Init, ifAny, type Plain } from "../plain.js";

/** A name such as "cross_entropy" or "mse", or that with the function's options. */
export type Loss = string | Init<LossMessage>;

export type OptimizerKind = keyof Init<Message>;
export type OptimizerArguments<K extends OptimizerKind> = NonNullable<Init<Message>[K]>;

/** Plain values: changing them affects no optimizer. What is undefined has the runtime's default. */
export type OptimizerOptions<K extends OptimizerKind = OptimizerKind> = K extends unknown
  ? Options<K> & OptimizerArguments<K>
  : never;

class Options<K extends OptimizerKind> {
  readonly kind: K;
  declare lr?: number;

  constructor(kind: K, values: object) {
    this.kind = kind;
    Object.assign(this, structuredClone({ ...values, kind }));
  }

  clone(): this {
    return new Options(this.kind, this) as this;
  }

  /** Takes every value of other options of the same kind. */
  assign(other: this): void {
    if (other.kind !== this.kind)
      throw invalid(`cannot assign ${other.kind} to ${this.kind} options`);
    const values = other.clone();
    for (const name of Object.keys(this)) Reflect.deleteProperty(this, name);
    Object.assign(this, values);
  }

  getLr(): number | undefined {
    return this.lr;
  }

  setLr(lr: number): void {
    this.lr = lr;
  }
}

export function optionsOf<K extends OptimizerKind>(reply: Plain<Message> | undefined) {
  const [kind, values] = Object.entries(reply ?? {})[0] as [K, object];
  return new Options(kind, values) as OptimizerOptions<K>;
}

function maker<K extends OptimizerKind>(kind: K) {
  return (values: OptimizerArguments<K> = {}): OptimizerOptions<K> =>
    new Options(kind, values) as OptimizerOptions<K>;
}

export const adadelta = maker("adadelta");
export const adafactor = maker("adafactor");
export const adagrad = maker("adagrad");
export const adam = maker("adam");
export const adamax = maker("adamax");
export const adamW = maker("adamw");
export const asgd = maker("asgd");
export const lbfgs = maker("lbfgs");
export const muon = maker("muon");
export const nAdam = maker("nadam");
export const rAdam = maker("radam");
export const rmsProp = maker("rmsprop");
export const rprop = maker("rprop");
export const sgd = maker("sgd");
export const sparseAdam = maker("sparseAdam");

/** What to train, and what surrounds each update: scheduling, clipping and accumulation. */
export interface Recipe extends Init<RecipeMessage> {
  /** Parameters with options of their own, by patterns such as "*.bias". The rest form a last group. */
  groups?: readonly { patterns: string | readonly string[]; options: OptimizerOptions }[];
  /** Patterns of the parameters to train. Defaults to all that are not frozen. */
  only?: string | readonly string[];
}

/** The options, with the recipe's gathered in the request's field for them. */
export function withRecipe<T extends Recipe>(options: T) {
  const { scheduler, schedulerInterval, clipNorm, clipValue, accumulate, ...more } = options;
  const { multipliers, l1Decay, ...rest } = more;
  const recipe = {
    scheduler,
    schedulerInterval,
    clipNorm,
    clipValue,
    accumulate,
    multipliers,
    l1Decay,
  };
  return { ...rest, recipe: ifAny(recipe) };
}
