import { readdir } from "node:fs/promises";
import { type Inputs, type NdArray, type TensorLike, toInputs } from "../arrays.js";
import type { Driver, Reply } from "../driver.js";
import { invalid } from "../errors.js";
import { checkName } from "../files.js";
import {
  type ReportPlacementResponse,
  type Signature,
  TensorFlowService,
} from "../gen/outboard/tensorflow/v1/tensorflow_pb.js";
import type { Plain } from "../plain.js";
import { Publishable } from "../published.js";
import type { Spec } from "../pytorch/model.js";
import { type ResidentTensor, residentByName } from "../resident.js";
import type { CallOptions, TransferOptions } from "../transport/connection.js";
import { type Verification, type VerifyOptions, verified, verifying } from "../verification.js";

const { method } = TensorFlowService;

export interface SignatureOptions extends CallOptions {
  /** Defaults to "serving_default", or else the model's only one. */
  signature?: string;
}

/** Sizes for the dynamic axes of inputs, by name. */
export type InputShapes = Readonly<Record<string, readonly number[]>>;

export interface TfLiteConversionOptions extends SignatureOptions, TransferOptions, VerifyOptions {
  /** "int8" | "integer" calibrates on the samples. */
  quantize?: "float16" | "dynamic" | "int8";
  inputShapes?: InputShapes;
}

export function shapeSpecs(shapes: InputShapes = {}) {
  return Object.entries(shapes).map(([name, shape]) => ({ name, shape }));
}

export class TensorFlowModel extends Publishable {
  readonly format: string;
  readonly device: string;
  readonly defaultSignature: string;
  readonly signatures: Record<string, Plain<Signature>>;
  readonly variables: Spec[];
  /** How far it is from onnxruntime, if it came from ONNX. */
  readonly verification?: Verification;

  /** @internal */
  constructor(driver: Driver, loaded: Reply<typeof method.loadModel>, origin: string) {
    super(driver, loaded.model);
    this.origin = origin;
    this.format = loaded.format;
    this.device = loaded.device;
    this.defaultSignature = loaded.defaultSignature;
    this.signatures = Object.fromEntries(loaded.signatures.map((each) => [each.name, each]));
    this.variables = loaded.variables;
    this.verification = verified(loaded.verification);
  }

  /** Returns the outputs by name. */
  async run(inputs?: Inputs, options?: SignatureOptions): Promise<Record<string, NdArray>> {
    const operation = this.driver.begin(options);
    const reply = await operation.call(method.runModel, { model: this, inputs: toInputs(inputs) });
    return operation.fetchNamed(reply.outputs);
  }

  /** Like `run`, but the outputs stay on the model's device. */
  async runResident(
    inputs?: Inputs,
    options?: SignatureOptions,
  ): Promise<Record<string, ResidentTensor>> {
    const request = { model: this, inputs: toInputs(inputs), keepOutputs: true };
    const { outputs } = await this.driver.call(method.runModel, request, options);
    return residentByName(this.driver, outputs);
  }

  /** The current values of those named, or of all. */
  async readVariables(
    names?: readonly string[],
    options?: CallOptions,
  ): Promise<Record<string, NdArray>> {
    const operation = this.driver.begin(options);
    const { values } = await operation.call(method.readVariables, { model: this, names });
    return operation.fetchNamed(values);
  }

  /** If one value does not fit, none is set. */
  async assignVariables(
    values: Readonly<Record<string, TensorLike>>,
    options?: CallOptions,
  ): Promise<void> {
    await this.driver.call(
      method.assignVariables,
      { model: this, values: toInputs(values) },
      options,
    );
  }

  /** Writes a SavedModel with the variables as they are now: a .zip, or else a new folder. */
  async save(path: string, options?: TransferOptions): Promise<void> {
    const zipped = checkName(path, "a SavedModel", ".zip");
    const isFree = (error: NodeJS.ErrnoException) => error.code === "ENOENT";
    if (!zipped && !(await readdir(path).then((names) => names.length === 0, isFree))) {
      throw invalid(`${path} exists; name a new folder, or a .zip file`);
    }
    const operation = this.driver.begin(options);
    const { archive } = await operation.call(method.saveModel, { model: this });
    await (zipped ? operation.save(archive, path) : operation.saveFolder(archive, path));
  }

  /** Where each op runs, from one call on a copy of the model. Inputs default to random ones. */
  async placement(
    inputs?: Inputs,
    options?: SignatureOptions,
  ): Promise<Plain<ReportPlacementResponse>> {
    return this.driver.call(
      method.reportPlacement,
      { model: this, inputs: toInputs(inputs) },
      options,
    );
  }

  /** Writes a .tflite file, unless its outputs are further from the model's than the tolerance. */
  async toTflite(
    path: string,
    { quantize, inputShapes, ...options }: TfLiteConversionOptions = {},
  ): Promise<{ size: number; verification: Verification }> {
    checkName(path, "a TFLite model", ".tflite");
    const operation = this.driver.begin(verifying(options));
    const { file, size, verification } = await operation.call(method.convertToTfLite, {
      model: this,
      quantization: quantize === "dynamic" ? "dynamic_range" : quantize,
      inputShapes: shapeSpecs(inputShapes),
    });
    await operation.save(file, path);
    return { size, verification: verified(verification as Verification) };
  }
}
