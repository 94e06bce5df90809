import type { TensorLike } from "../arrays.js";
import type { Driver } from "../driver.js";
import { type FileSource, sourceName, withExternalData } from "../files.js";
import { AutogradService } from "../gen/outboard/pytorch/v1/autograd_pb.js";
import type { Layer as LayerMessage } from "../gen/outboard/pytorch/v1/layers_pb.js";
import {
  DispatchModeService,
  type Mode as ModeMessage,
} from "../gen/outboard/pytorch/v1/modes_pb.js";
import {
  type LoadModelRequest,
  type ModelOptions as ModelOptionsMessage,
  PyTorchService,
} from "../gen/outboard/pytorch/v1/pytorch_pb.js";
import { TrainingService } from "../gen/outboard/pytorch/v1/training_pb.js";
import type { Init, Plain } from "../plain.js";
import { ResidentTensor } from "../resident.js";
import type { CallOptions, TransferOptions } from "../transport/connection.js";
import { idOf } from "../transport/handles.js";
import { type VerifyOptions, verifying } from "../verification.js";
import { type ModelOptions, PyTorchModel, withModelOptions } from "./model.js";
import { Mode, type ModeKind, StashGuard } from "./modes.js";
import { Optimizer } from "./optimizer.js";
import { type Loss, type OptimizerOptions, type Recipe, withRecipe } from "./options.js";

const { buildModel, loadModel, seed } = PyTorchService.method;
const { listModes, popMode, pushMode, stashModes } = DispatchModeService.method;
const { backward, computeLoss } = AutogradService.method;

/** Such as `{ linear: { outFeatures: 10 } }`. */
export type Layer = Init<LayerMessage>;

export interface PyTorchLoadOptions
  extends TransferOptions,
    ModelOptions,
    VerifyOptions,
    Pick<Init<LoadModelRequest>, "task" | "labels" | "lora" | "method"> {}

/** The PyTorch worker, as one lease sees it. */
export class PyTorch {
  readonly #driver: Driver;
  // The worker names a mode by the handle that pushed it, which must have one owner.
  readonly #modes = new Map<bigint, Mode>();

  /** @internal */
  constructor(driver: Driver) {
    this.#driver = driver;
  }

  /** Loads a bundle, a torch.export file, TorchScript, ONNX, or a Hugging Face model. */
  async load(source: FileSource, options: PyTorchLoadOptions = {}): Promise<PyTorchModel> {
    const [file, fields] = [withExternalData(source), withModelOptions(verifying(options))];
    const loaded = await this.#driver.call(loadModel, { file }, fields);
    return new PyTorchModel(this.#driver, loaded, sourceName(source));
  }

  /** Makes a model of layers in a row. The shape is one example's. */
  async build(
    inputShape: number | readonly number[],
    layers: readonly Layer[],
    options: CallOptions & Init<ModelOptionsMessage> = {},
  ): Promise<PyTorchModel> {
    const built = await this.#driver.call(
      buildModel,
      { inputShape, layers },
      withModelOptions(options),
    );
    return new PyTorchModel(this.#driver, built);
  }

  async seed(value: number | bigint, options?: CallOptions): Promise<void> {
    await this.#driver.call(seed, { seed: value }, options);
  }

  /** Makes an optimizer over a model's trainable parameters. */
  async optimizer<O extends OptimizerOptions>(
    model: PyTorchModel,
    values: O,
    options: Recipe & CallOptions = {},
  ): Promise<Optimizer<O["kind"]>> {
    const { createOptimizer } = TrainingService.method;
    const made = await this.#driver.call(
      createOptimizer,
      { model, options: values },
      withRecipe(options),
    );
    return new Optimizer(this.#driver, made.optimizer);
  }

  /** A loss of what `forward` gave, to pass to `backward`. */
  async loss(
    prediction: TensorLike,
    target: TensorLike,
    loss: Loss,
    options?: CallOptions,
  ): Promise<ResidentTensor> {
    const reply = await this.#driver.call(computeLoss, { prediction, target, loss }, options);
    return new ResidentTensor(this.#driver, reply.loss);
  }

  /** Backpropagates from a scalar, or from a tensor and its `gradient`. */
  async backward(
    tensor: ResidentTensor,
    { gradient, ...options }: CallOptions & { gradient?: TensorLike; retainGraph?: boolean } = {},
  ): Promise<void> {
    const gradients = gradient === undefined ? [] : [gradient];
    await this.#driver.call(backward, { tensors: [tensor], gradients }, options);
  }

  /** Pushes a dispatch mode, which stays until it is released or popped. */
  async mode(kind: ModeKind, options?: CallOptions & { maxOps?: number }): Promise<Mode> {
    return this.#known((await this.#driver.call(pushMode, { kind }, options)).mode);
  }

  /** Takes the current mode off. Its report can be read until it is released. */
  async popMode(options?: CallOptions): Promise<Mode> {
    return this.#known((await this.#driver.call(popMode, {}, options)).mode);
  }

  /** The stack, from the bottom up. */
  async modes(options?: CallOptions): Promise<Mode[]> {
    return (await this.#driver.call(listModes, {}, options)).modes.map((each) => this.#known(each));
  }

  async currentMode(options?: CallOptions): Promise<Mode | undefined> {
    return (await this.modes(options)).at(-1);
  }

  /** Takes the current mode off the stack, until the guard is released. */
  stashMode(options?: CallOptions): Promise<StashGuard> {
    return this.#stash(false, options);
  }

  /** Like `stashMode`, for the whole stack. */
  stashModes(options?: CallOptions): Promise<StashGuard> {
    return this.#stash(true, options);
  }

  async #stash(all: boolean, options?: CallOptions): Promise<StashGuard> {
    const { guard, modes } = await this.#driver.call(stashModes, { all }, options);
    return new StashGuard(
      this.#driver,
      guard,
      modes.map((each) => this.#known(each)),
    );
  }

  #known(described: Plain<ModeMessage> | undefined): Mode {
    for (const [id, mode] of this.#modes) if (!mode.referenceCount) this.#modes.delete(id);
    const id = idOf(described?.handle);
    const mode = this.#modes.get(id) ?? new Mode(this.#driver, described as Plain<ModeMessage>);
    this.#modes.set(id, mode);
    return mode;
  }
}
