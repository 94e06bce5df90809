import { resolve } from "node:path";
import { type Inputs, type NdArray, type TensorLike, toInputs } from "../arrays.js";
import type { Driver } from "../driver.js";
import { invalid } from "../errors.js";
import { checkName, type FileSource } from "../files.js";
import {
  CaffeService,
  type ExportOnnxRequest,
  type Layer,
  type Net as NetMessage,
  type Problem as ProblemMessage,
} from "../gen/outboard/caffe/v1/caffe_pb.js";
import type { LayerParameter } from "../gen/outboard/caffe/v1/schema_pb.js";
import type { Handle } from "../gen/outboard/v1/handle_pb.js";
import type { Init, Plain } from "../plain.js";
import { Publishable } from "../published.js";
import type { CallOptions, TransferOptions } from "../transport/connection.js";
import { type Verification, type VerifyOptions, verified, verifying } from "../verification.js";
import {
  assignments,
  type EditOptions,
  type FieldValues,
  type Format,
  formatFor,
  type Names,
} from "./message.js";

const { method } = CaffeService;

/** An "error" prevents loading, a "blocker" running what depends on it, and a "warning" nothing. */
export type Problem = Plain<ProblemMessage>;

export interface CaffeLayer extends Omit<Plain<Layer>, "definition"> {
  name: string;
  type: string;
  bottoms: string[];
  tops: string[];
  /** The whole message. A field that it does not set is undefined. */
  definition: Init<LayerParameter>;
}

/** What a BatchNorm layer really applies. */
export interface BatchNorm {
  useGlobalStats: boolean;
  movingAverageFraction: number;
  eps: number;
  /** Divided by the scale factor. Undefined with no weights. */
  mean?: NdArray;
  variance?: NdArray;
  /** Only NVCaffe's fused layer has these. */
  scale?: NdArray;
  bias?: NdArray;
}

export interface NetExportOptions
  extends TransferOptions,
    VerifyOptions,
    Omit<Init<ExportOnnxRequest>, "net" | "verify"> {}

interface Made {
  handle?: Handle;
  net?: Plain<NetMessage>;
  notes?: string[];
  folds?: Net["folds"];
  verification?: Verification;
}

export class Net extends Publishable {
  declare name: string;
  declare layers: CaffeLayer[];
  declare inputs: string[];
  declare outputs: string[];
  /** Undefined for a blob whose shape cannot be inferred; `problems` says why. */
  declare blobShapes: Record<string, number[] | undefined>;
  declare problems: Problem[];
  declare parameterCount: number;
  declare flops: number;
  /** From `deploy` or `withWeights`: what was changed or assumed. */
  readonly notes: string[];
  /** From `foldBatchNorm`: the layer that took each in, or the reason why it was left. */
  readonly folds: { layer: string; into: string; reason: string }[];
  /** From `foldBatchNorm`: how far it is from the net that it was made from. */
  readonly verification?: Verification;

  /** @internal */
  constructor(driver: Driver, made: Made, origin = "") {
    super(driver, made.handle);
    this.origin = origin;
    this.notes = made.notes ?? [];
    this.folds = made.folds ?? [];
    this.verification = verified(made.verification);
    this.#describe(made.net);
  }

  /** One forward pass, at the inputs' own shapes. `outputs` may name any blobs. */
  async run(
    inputs: Inputs,
    options?: CallOptions & { outputs?: Names },
  ): Promise<Record<string, NdArray>> {
    const operation = this.driver.begin(options);
    const reply = await operation.call(method.runNet, { net: this, inputs: toInputs(inputs) });
    return operation.fetchNamed(reply.outputs);
  }

  /** Zeroes the state of its recurrent layers. */
  async reset(options?: CallOptions): Promise<void> {
    await this.driver.call(method.resetNet, { net: this }, options);
  }

  /** A layer's learned blobs, as stored. */
  async params(layer: string, options?: CallOptions): Promise<NdArray[]> {
    const operation = this.driver.begin(options);
    return operation.fetch((await operation.call(method.getParams, { net: this, layer })).params);
  }

  /** Replaces all the learned blobs of each layer named. */
  async setParams(
    blobs: Readonly<Record<string, readonly TensorLike[]>>,
    options?: CallOptions,
  ): Promise<void> {
    const layers = Object.entries(blobs).map(([layer, params]) => ({ layer, params }));
    this.#describe((await this.driver.call(method.setParams, { net: this, layers }, options)).net);
  }

  /** By layer, with `useGlobalStats` resolved for the net's phase. */
  async batchNorms(options?: CallOptions): Promise<Record<string, BatchNorm>> {
    const operation = this.driver.begin(options);
    const { batchNorms } = await operation.call(method.getBatchNorms, { net: this });
    const found = [];
    for (const { layer, mean, variance, scale, bias, ...settings } of batchNorms) {
      const given = Object.entries({ mean, variance, scale, bias });
      const tensors = given.flatMap(([name, tensor]) => (tensor?.dtype ? { ...tensor, name } : []));
      found.push([layer, { ...settings, ...(await operation.fetchNamed(tensors)) }]);
    }
    return Object.fromEntries(found);
  }

  /** A new net with the same weights, and fields set as a message's `set` sets them. */
  async edit(
    values: FieldValues,
    { layers, layerTypes, ...options }: EditOptions = {},
  ): Promise<Net> {
    const edits = assignments(values, { layers, layerTypes });
    return new Net(
      this.driver,
      await this.driver.call(method.editNet, { net: this, edits }, options),
    );
  }

  /** A new net, with a safetensors file of the weights that were trained from its ONNX. */
  async withWeights(weights: FileSource, options?: TransferOptions): Promise<Net> {
    return new Net(
      this.driver,
      await this.driver.call(method.replaceWeights, { net: this, weights }, options),
    );
  }

  /** A new net, whose `folds` say what became of each BatchNorm. */
  async foldBatchNorm(options: VerifyOptions & CallOptions = {}): Promise<Net> {
    return new Net(
      this.driver,
      await this.driver.call(method.foldBatchNorm, { net: this }, verifying(options)),
    );
  }

  /** A new net with no data layers or losses, whose `notes` say what was changed. */
  async deploy(options?: CallOptions): Promise<Net> {
    return new Net(
      this.driver,
      await this.driver.call(method.deriveDeployNet, { net: this }, options),
    );
  }

  /** Writes a prototxt, and a .caffemodel if one is named: both, or neither. */
  async save(
    definition: string,
    weights?: string,
    { format: asked, ...options }: TransferOptions & { format?: Format } = {},
  ): Promise<void> {
    const format = formatFor(definition, asked) ?? "text";
    if (weights) checkName(weights, "a net's weights", ".caffemodel", ".binaryproto", ".pb");
    if (weights && resolve(weights) === resolve(definition))
      throw invalid(`two outputs name the same file, ${weights}`);
    const operation = this.driver.begin(options);
    const files = await operation.call(method.exportNet, { net: this, format, weights: !!weights });
    const saveWeights = weights ? () => operation.save(files.weights, weights) : undefined;
    await operation
      .save(files.definition, definition, saveWeights)
      .finally(() => operation.release(files.weights));
  }

  /** Unless fixed, the batch size, height and width are dynamic wherever the net allows. */
  async toOnnx(path: string, options: NetExportOptions = {}): Promise<Verification> {
    checkName(path, "ONNX", ".onnx");
    const operation = this.driver.begin(verifying(options));
    const { model, verification } = await operation.call(method.exportOnnx, { net: this });
    await operation.save(model, path);
    return verified(verification as Verification);
  }

  /** Writes a picture of the net, as SVG. */
  async draw(path: string, options?: TransferOptions): Promise<void> {
    checkName(path, "a drawing", ".svg");
    const operation = this.driver.begin(options);
    await operation.save((await operation.call(method.drawNet, { net: this })).svg, path);
  }

  #describe(described: Made["net"]): void {
    const { layers, blobs, ...rest } = described as Plain<NetMessage>;
    Object.assign(this, rest);
    this.layers = layers.map((layer) => {
      const { name = "", type = "", bottom = [], top = [] } = layer.definition ?? {};
      return { ...layer, name, type, bottoms: bottom, tops: top } as CaffeLayer;
    });
    const shapes = blobs.map(({ name, shape, unknownRank }) => [
      name,
      unknownRank ? undefined : shape,
    ]);
    this.blobShapes = Object.fromEntries(shapes);
  }
}
