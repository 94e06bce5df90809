/** A model, the plans that divide it, and its pieces. */

import { readFile } from "node:fs/promises";
import { join } from "node:path";
import { type Inputs, type NdArray, toInputs } from "../arrays.js";
import type { Driver, Reply } from "../driver.js";
import { invalid } from "../errors.js";
import { checkName, type FileSource } from "../files.js";
import {
  type Explanation,
  type Manifest,
  PartitionService,
  type Plan as PlanMessage,
  type Question,
  type Rules,
  type NodeSubset as SubsetMessage,
  type Support,
} from "../gen/outboard/tflite/v1/partition_pb.js";
import {
  type InspectModelResponse,
  type RunModelRequest,
  type Signature,
  type Subgraph,
  TfLiteService,
} from "../gen/outboard/tflite/v1/tflite_pb.js";
import type { Init, Plain } from "../plain.js";
import { Publishable } from "../published.js";
import type { Spec } from "../pytorch/model.js";
import { type ResidentTensor, residentByName } from "../resident.js";
import type { CallOptions, TransferOptions } from "../transport/connection.js";

const { inspectModel, loadModel, readModelTensor, resetModel, runModel } = TfLiteService.method;
const { explain, exportPieces, partition, split, timePieces } = PartitionService.method;

/** Nodes that run together: on the delegate ("partition") or on the CPU ("non_partition"). */
export type NodeSubset = Plain<SubsetMessage>;

export interface TfLiteRunOptions
  extends CallOptions,
    Pick<Init<RunModelRequest>, "signature" | "resize" | "quantize" | "dequantize"> {}

/** Say what a delegate supports with `nodes` and `ops`, with `rules`, or by naming a real one. */
export interface PartitionOptions
  extends CallOptions,
    Omit<Init<Support>, "rules" | "rulesFile">,
    Pick<Init<Question>, "subgraph" | "mode" | "maxPartitions" | "minNodes"> {
  /** Rules, or a TOML or JSON file of them. */
  rules?: Init<Rules> | string | Uint8Array;
}

/** What a model and its pieces both do. */
abstract class Interpreted extends Publishable {
  /** Returns the outputs by name. With no signature, those are the main subgraph's tensors' names. */
  async run(inputs: Inputs, options?: TfLiteRunOptions): Promise<Record<string, NdArray>> {
    const operation = this.driver.begin(options);
    const reply = await operation.call(runModel, { model: this, inputs: toInputs(inputs) });
    return operation.fetchNamed(reply.outputs);
  }

  /** Like `run`, but the outputs stay in the worker. */
  async runResident(
    inputs: Inputs,
    options?: TfLiteRunOptions,
  ): Promise<Record<string, ResidentTensor>> {
    const request = { model: this, inputs: toInputs(inputs), keepOutputs: true };
    return residentByName(
      this.driver,
      (await this.driver.call(runModel, request, options)).outputs,
    );
  }

  /** Puts variables and resources back as they were loaded. */
  async reset(options?: CallOptions): Promise<void> {
    await this.driver.call(resetModel, { model: this }, options);
  }
}

export class TfLiteModel extends Interpreted {
  readonly subgraphs: Plain<Subgraph>[];
  readonly signatures: Record<string, Plain<Signature>>;
  readonly inputs: Spec[];
  readonly outputs: Spec[];

  /** @internal */
  constructor(driver: Driver, loaded: Reply<typeof loadModel>, origin: string) {
    super(driver, loaded.model);
    this.origin = origin;
    this.subgraphs = loaded.subgraphs;
    this.signatures = Object.fromEntries(loaded.signatures.map((each) => [each.name, each]));
    this.inputs = loaded.subgraphs[0]?.inputs ?? [];
    this.outputs = loaded.subgraphs[0]?.outputs ?? [];
  }

  /** The subsets that the runtime makes for a delegate. */
  partition(options: PartitionOptions): Promise<Plan> {
    return makePlan(this.driver, { model: this }, options);
  }

  /** Cuts it `at` tensors, by name or number, or into balanced `segments`. */
  async split({
    at,
    ...options
  }: CallOptions & {
    at?: readonly (string | number)[];
    segments?: number;
    balance?: "bytes" | "time";
  }): Promise<Pieces> {
    const cuts = at && { tensors: at.map(String) };
    return new Pieces(this.driver, await this.driver.call(split, { model: this, cuts }, options));
  }

  /** A subgraph's tensors and nodes, with the model's description and metadata. */
  inspect(subgraph = 0, options?: CallOptions): Promise<Plain<InspectModelResponse>> {
    return this.driver.call(inspectModel, { model: this, subgraph }, options);
  }

  /** A constant or a variable, or with `keepIntermediates`, any tensor of the last run. */
  async readTensor(number: number, options?: CallOptions): Promise<NdArray> {
    const operation = this.driver.begin(options);
    const { tensor } = await operation.call(readModelTensor, { model: this, tensor: number });
    return operation.fetchOne(tensor);
  }
}

/** Standalone models that, run in order, compute the whole. */
export class Pieces extends Interpreted {
  readonly manifest: Plain<Manifest>;
  readonly pieces: Plain<Manifest>["pieces"];

  /** @internal */
  constructor(driver: Driver, made: Reply<typeof split>) {
    super(driver, made.pieces);
    this.manifest = made.manifest as Plain<Manifest>;
    this.pieces = this.manifest.pieces;
  }

  /** Each piece's median seconds on the worker's CPU, by default on zeros. Resets their state. */
  async time(inputs?: Inputs, options?: CallOptions & { runs?: number }): Promise<number[]> {
    const request = { pieces: this, inputs: toInputs(inputs) };
    return (await this.driver.call(timePieces, request, options)).seconds;
  }

  /** Writes the .tflite files and manifest.json into a folder or a .zip. */
  async save(path: string, options?: TransferOptions): Promise<void> {
    const zipped = checkName(path, "pieces", ".zip");
    const { format } = this.manifest;
    const existing = await readFile(join(path, "manifest.json"), "utf8").catch(() => format);
    if (!existing.includes(format))
      throw invalid(`the manifest.json in ${path} is not that of pieces`);
    const operation = this.driver.begin(options);
    const { archive } = await operation.call(exportPieces, { pieces: this });
    await (zipped ? operation.save(archive, path) : operation.saveFolder(archive, path));
  }
}

type Asked = { model?: TfLiteModel };

/** How a delegate divides a graph. */
export class Plan {
  /** In the order that they run. */
  readonly subsets: NodeSubset[];
  /** How many of them are delegated. */
  readonly partitions: number;
  /** Where the supported nodes came from. */
  readonly evidence: Plain<PlanMessage>["evidence"];
  readonly notes: string[];
  readonly #driver: Driver;
  readonly #question: Asked;

  /** @internal */
  constructor(driver: Driver, question: Asked, answer: Plain<PlanMessage>) {
    this.#driver = driver;
    this.#question = question;
    this.subsets = answer.subsets;
    this.partitions = answer.subsets.filter(({ type }) => type === "partition").length;
    this.evidence = answer.evidence;
    this.notes = answer.notes;
  }

  /** `cpuNodes` with reasons, `boundaries` with bytes, and `savings`, best first. */
  async explain(options?: CallOptions): Promise<Plain<Explanation>> {
    const { explanation } = await this.#driver.call(explain, { question: this.#question }, options);
    return explanation as Plain<Explanation>;
  }

  /** Writes the report, with its advice, as one self-contained page. */
  async saveHtml(path: string, options?: TransferOptions): Promise<void> {
    checkName(path, "a page", ".html", ".htm");
    const operation = this.#driver.begin(options);
    const request = { question: this.#question, html: true, name: this.#question.model?.origin };
    const { html } = await operation.call(explain, request);
    await operation.save(html, path);
  }

  /** A standalone model for each subset. */
  async split(options?: CallOptions): Promise<Pieces> {
    const [{ model }, plan] = [this.#question, this.#question];
    if (!model) throw invalid("a bare graph has no model to split");
    return new Pieces(this.#driver, await this.#driver.call(split, { model, plan }, options));
  }
}

export async function makePlan(driver: Driver, source: object, options: PartitionOptions) {
  const { nodes, ops, excludeOps, delegate, rules, ...rest } = options;
  const operation = driver.begin(rest);
  // Read once, since the plan asks its question again.
  const content: FileSource | Init<Rules> | undefined =
    typeof rules === "string" ? await readFile(rules) : rules;
  const given = {
    nodes,
    ops,
    excludeOps,
    delegate,
    [content instanceof Uint8Array ? "rulesFile" : "rules"]: content,
  };
  const question = { ...operation.takeOptions(), ...source, support: structuredClone(given) };
  const { plan } = await operation.call(partition, { question });
  return new Plan(driver, question as Asked, plan as Plain<PlanMessage>);
}
