import { type Inputs, type NdArray, type TensorLike, toInputs } from "../arrays.js";
import { type Columns, filled, isTableTask } from "../columns.js";
import type { Driver, Reply } from "../driver.js";
import type { FileSource } from "../files.js";
import { AutogradService } from "../gen/outboard/pytorch/v1/autograd_pb.js";
import {
  type ImportWeightsResponse,
  type ModelOptions as ModelOptionsMessage,
  type OnnxOptions,
  PyTorchService,
} from "../gen/outboard/pytorch/v1/pytorch_pb.js";
import {
  type Metrics as MetricsMessage,
  TrainingService,
} from "../gen/outboard/pytorch/v1/training_pb.js";
import type { TensorSpec } from "../gen/outboard/v1/tensor_pb.js";
import { type Init, ifAny, type Plain } from "../plain.js";
import { Publishable } from "../published.js";
import { type ResidentTensor, residentByName } from "../resident.js";
import type { CallOptions, TransferOptions } from "../transport/connection.js";
import { type Verification, type VerifyOptions, verified, verifying } from "../verification.js";
import { outputFormat } from "./formats.js";
import type { Loss } from "./options.js";

const { method } = PyTorchService;

/** The name, type and shape of a tensor. A size of -1 means any. */
export type Spec = Plain<TensorSpec>;
export type Metrics = Plain<MetricsMessage>;

/** Where and how a model runs. `outputs`, `logits` and `classes` are only for an ONNX file. */
export interface ModelOptions extends Init<ModelOptionsMessage>, Init<OnnxOptions> {}

/** The options, with the model's gathered in the request's fields for them. */
export function withModelOptions<T extends ModelOptions>(given: T) {
  const { device, frozen, autocast, compile, outputs, logits, classes, ...rest } = given;
  const options = ifAny({ device, frozen, autocast, compile });
  return { ...rest, options, onnx: ifAny({ outputs, logits, classes }) };
}

export interface EvaluateOptions extends CallOptions {
  /** Defaults to the model's own. "auto" chooses from the targets. */
  loss?: Loss;
  /** Defaults to all examples at once. */
  batchSize?: number;
}

export interface WeightsOptions extends TransferOptions {
  /** False allows missing and unexpected names, which the result then lists. */
  strict?: boolean;
}

/** Until `train` or `eval` is called, it trains in train mode and infers in eval mode. */
export class PyTorchModel extends Publishable {
  declare readonly inputs: Spec[];
  declare readonly outputs: Spec[];
  declare readonly parameters: Spec[];
  declare readonly device: string;
  /** The names of the parameters that were frozen when it was loaded. */
  declare readonly frozen: string[];
  /** The suffixes that `save` takes, starting with its own. */
  declare readonly formats: string[];
  /** Such as "embedding". Empty for a model that takes and gives tensors. */
  declare readonly task: string;
  /** A classifier's, in the order of its output "scores". */
  declare readonly labels: string[];
  /** For an ONNX model: how far it was from onnxruntime when it was loaded. */
  readonly verification?: Verification;

  /** @internal */
  constructor(driver: Driver, loaded: Partial<Reply<typeof method.loadModel>>, origin = "") {
    const { model, ...info } = loaded.info ?? { model: undefined };
    super(driver, model);
    Object.assign(this, info, { origin });
    this.verification = verified(loaded.verification);
  }

  /** Returns the outputs by name. */
  async run(inputs: Inputs | Columns, options?: CallOptions): Promise<Record<string, NdArray>> {
    const operation = this.driver.begin(options);
    const given = toInputs(isTableTask(this.task) ? filled(inputs) : (inputs as Inputs));
    const reply = await operation.call(method.runModel, { model: this, inputs: given });
    return operation.fetchNamed(reply.outputs);
  }

  /** Like `run`, but the outputs stay in the worker. */
  async runResident(
    inputs: Inputs,
    options?: CallOptions,
  ): Promise<Record<string, ResidentTensor>> {
    const request = { model: this, inputs: toInputs(inputs), keepOutputs: true };
    const { outputs } = await this.driver.call(method.runModel, request, options);
    return residentByName(this.driver, outputs);
  }

  /** Like `runResident`, but the outputs can be passed to `backward`. */
  async forward(inputs: Inputs, options?: CallOptions): Promise<Record<string, ResidentTensor>> {
    const request = { model: this, inputs: toInputs(inputs) };
    const { outputs } = await this.driver.call(AutogradService.method.forward, request, options);
    return residentByName(this.driver, outputs);
  }

  /** By parameter name, for those that have one. */
  async gradients(options?: CallOptions): Promise<Record<string, NdArray>> {
    const operation = this.driver.begin(options);
    const reply = await operation.call(AutogradService.method.getGradients, { owner: this });
    return operation.fetchNamed(reply.gradients);
  }

  /** The loss over a data set, and the accuracy if the targets are classes. */
  async evaluate(inputs: Inputs, target?: TensorLike, options?: EvaluateOptions): Promise<Metrics> {
    const request = { model: this, data: { inputs: toInputs(inputs), target } };
    const { metrics } = await this.driver.call(TrainingService.method.evaluate, request, options);
    return metrics as Metrics;
  }

  /** Uses train mode for every call. */
  async train(options?: CallOptions): Promise<void> {
    await this.driver.call(method.setModelMode, { model: this, mode: "train" }, options);
  }

  /** Uses eval mode for every call, training too. */
  async eval(options?: CallOptions): Promise<void> {
    await this.driver.call(method.setModelMode, { model: this, mode: "eval" }, options);
  }

  /** Undoes `train` or `eval`. */
  async autoMode(options?: CallOptions): Promise<void> {
    await this.driver.call(method.setModelMode, { model: this }, options);
  }

  /** Stops training the parameters that match, as in "encoder.*". Returns the trainable ones. */
  async freeze(patterns: string | readonly string[], options?: CallOptions): Promise<string[]> {
    const request = { model: this, patterns };
    return (await this.driver.call(method.freezeParameters, request, options)).trainable;
  }

  /** An optimizer that was made while they were frozen still leaves them alone. */
  async unfreeze(patterns: string | readonly string[], options?: CallOptions): Promise<string[]> {
    const request = { model: this, patterns, unfreeze: true };
    return (await this.driver.call(method.freezeParameters, request, options)).trainable;
  }

  async stateDict(options?: CallOptions): Promise<Record<string, NdArray>> {
    const operation = this.driver.begin(options);
    return operation.fetchNamed(
      (await operation.call(method.getStateDict, { model: this })).tensors,
    );
  }

  /** All or nothing. */
  async loadStateDict(
    state: Readonly<Record<string, TensorLike>>,
    { strict = true, ...options }: WeightsOptions = {},
  ): Promise<Plain<ImportWeightsResponse>> {
    const request = { model: this, tensors: toInputs(state), partial: !strict };
    return this.driver.call(method.importWeights, request, options);
  }

  /** Like `loadStateDict`, from a safetensors file or a checkpoint. */
  loadWeights(
    file: FileSource,
    { strict = true, ...options }: WeightsOptions = {},
  ): Promise<Plain<ImportWeightsResponse>> {
    return this.driver.call(method.importWeights, { model: this, file, partial: !strict }, options);
  }

  /** Writes the model as it is now, in the format that the name's suffix says. */
  async save(path: string, options?: TransferOptions): Promise<void> {
    const format = await outputFormat(path, "this model", ...this.formats);
    const operation = this.driver.begin(options);
    await operation.save(
      (await operation.call(method.saveModel, { model: this, format })).file,
      path,
    );
  }

  /** Writes the state dict as a safetensors file. */
  async saveWeights(path: string, options?: TransferOptions): Promise<void> {
    await outputFormat(path, "weights alone", "safetensors");
    const operation = this.driver.begin(options);
    await operation.save((await operation.call(method.exportWeights, { model: this })).file, path);
  }

  /** Writes its eval mode, if onnxruntime agrees with it. TorchScript needs a sample. */
  async toOnnx(path: string, options: VerifyOptions & TransferOptions = {}): Promise<Verification> {
    const operation = this.driver.begin(verifying(options));
    await outputFormat(path, "an ONNX model", "onnx");
    const { file, verification } = await operation.call(method.exportToOnnx, { model: this });
    await operation.save(file, path);
    return verified(verification as Verification);
  }
}
