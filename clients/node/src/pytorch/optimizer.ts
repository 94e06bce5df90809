import { type Inputs, type TensorLike, toInputs } from "../arrays.js";
import { invalid } from "../errors.js";
import type { FileSource } from "../files.js";
import {
  type FitResponse,
  type StepResponse,
  TrainingService,
  type TrainStepResponse,
} from "../gen/outboard/pytorch/v1/training_pb.js";
import type { Plain } from "../plain.js";
import { Resource } from "../resource.js";
import type { CallOptions, TransferOptions } from "../transport/connection.js";
import { idOf } from "../transport/handles.js";
import { checkCheckpointName } from "./formats.js";
import { type Loss, type OptimizerKind, type OptimizerOptions, optionsOf } from "./options.js";

const { method } = TrainingService;

export type StepResult = Plain<TrainStepResponse>;
/** Sent after each epoch, when `batchesDone` equals `batches`, and a few times a second within one. */
export type FitReport = Plain<FitResponse>;

export interface StepOptions extends CallOptions {
  /** Defaults to the model's own. */
  loss?: Loss;
}

export interface FitOptions extends CallOptions {
  /** Defaults to the model's own. "auto" chooses from the targets. */
  loss?: Loss;
  /** Defaults to 1. */
  epochs?: number;
  /** Defaults to 32. Zero means all examples. */
  batchSize?: number;
  /** Defaults to true. */
  shuffle?: boolean;
  /** Skips a last batch that is smaller than the others. */
  dropLast?: boolean;
  /** Evaluated after each epoch. */
  validation?: readonly [inputs: Inputs, target?: TensorLike];
}

export interface OptimizerState<K extends OptimizerKind> {
  groups: { parameters: string[]; options: OptimizerOptions<K>; lr: number }[];
  /** Updates applied. */
  steps: number;
  batches: number;
  epochs: number;
}

/** It keeps its model alive. A step that fails has changed nothing. */
export class Optimizer<K extends OptimizerKind = OptimizerKind> extends Resource {
  /** Forward, loss, backward and update. */
  async trainStep(inputs: Inputs, target?: TensorLike, options?: StepOptions): Promise<StepResult> {
    const request = { optimizer: this, inputs: toInputs(inputs), target };
    return this.driver.call(method.trainStep, request, options);
  }

  /** Trains for whole epochs, and returns a report for each. */
  async fit(inputs: Inputs, target?: TensorLike, options?: FitOptions): Promise<FitReport[]> {
    const epochs = [];
    for await (const report of this.fitting(inputs, target, options)) {
      if (report.batchesDone === report.batches) epochs.push(report);
    }
    return epochs;
  }

  /**
   * Like `fit`, with every report as it comes. Training waits for the loop's body, which may use the
   * lease, and leaving the loop stops it right there.
   */
  async *fitting(
    inputs: Inputs,
    target?: TensorLike,
    { validation: held, ...options }: FitOptions = {},
  ): AsyncGenerator<FitReport, void> {
    const operation = this.driver.begin(options);
    const data = { inputs: toInputs(inputs), target };
    const validation = held && { inputs: toInputs(held[0]), target: held[1] };
    const request = { ...operation.takeOptions(), optimizer: this, data, validation };
    const { fit } = await operation.call(method.startFit, { fit: request });
    try {
      for (;;) {
        const { progress } = await operation.call(method.continueFit, { fit });
        if (!progress) return;
        yield progress;
      }
    } finally {
      await this.driver.session.release([idOf(fit)]);
    }
  }

  /** Updates from the gradients that `backward` left, or from these, by parameter name. */
  async step(
    gradients?: Readonly<Record<string, TensorLike>>,
    options?: CallOptions,
  ): Promise<Plain<StepResponse>> {
    return this.driver.call(
      method.step,
      { optimizer: this, gradients: toInputs(gradients) },
      options,
    );
  }

  async zeroGrad(options?: CallOptions): Promise<void> {
    await this.driver.call(method.zeroGrad, { optimizer: this }, options);
  }

  async stepScheduler(metric?: number, options?: CallOptions): Promise<void> {
    await this.driver.call(method.stepScheduler, { optimizer: this, metric }, options);
  }

  async state(options?: CallOptions): Promise<OptimizerState<K>> {
    const state = await this.driver.call(method.getOptimizerState, { optimizer: this }, options);
    const groups = state.groups.map((each) => ({ ...each, options: optionsOf<K>(each.options) }));
    return { ...state, groups };
  }

  /** A copy of a group's options, with the runtime's defaults filled in. */
  async options(group = 0, options?: CallOptions): Promise<OptimizerOptions<K>> {
    return (await this.#group(group, options)).options;
  }

  /** Replaces all of a group's options, and keeps the optimizer's state. */
  async setOptions(values: OptimizerOptions<K>, group = 0, options?: CallOptions): Promise<void> {
    await this.driver.call(
      method.assignOptions,
      { optimizer: this, group, options: values },
      options,
    );
  }

  async getLr(group = 0, options?: CallOptions): Promise<number> {
    return (await this.#group(group, options)).lr;
  }

  /** For one group, or by default for all. */
  async setLr(lr: number, group?: number, options?: CallOptions): Promise<void> {
    await this.driver.call(method.setLearningRate, { optimizer: this, lr, group }, options);
  }

  /** Writes the weights, and the optimizer's, scheduler's and random state. */
  async saveCheckpoint(path: string, options?: TransferOptions): Promise<void> {
    await checkCheckpointName(path);
    const operation = this.driver.begin(options);
    await operation.save(
      (await operation.call(method.saveCheckpoint, { optimizer: this })).file,
      path,
    );
  }

  /**
   * Resumes from a checkpoint of an optimizer that was made as this one was. With `keepOptions`, the
   * options that this one was given keep their values.
   */
  async loadCheckpoint(
    file: FileSource,
    options?: TransferOptions & { keepOptions?: boolean },
  ): Promise<void> {
    await this.driver.call(method.loadCheckpoint, { optimizer: this, file }, options);
  }

  async #group(number: number, options?: CallOptions) {
    const { groups } = await this.state(options);
    const found = groups[number];
    if (!found) throw invalid(`there is no group ${number} among ${groups.length}`);
    return found;
  }
}
