import { readFile } from "node:fs/promises";
import type { DescriptorProto } from "@bufbuild/protobuf/wkt";
import type { TensorLike } from "../arrays.js";
import type { Driver, Operation } from "../driver.js";
import { type FileSource, sourceName } from "../files.js";
import { CaffeService, type Difference } from "../gen/outboard/caffe/v1/caffe_pb.js";
import { type Document, MessageService } from "../gen/outboard/caffe/v1/messages_pb.js";
import type { Init, Plain } from "../plain.js";
import { type OptimizerOptions, optionsOf, type Recipe } from "../pytorch/options.js";
import type { InputShapes } from "../tensorflow/model.js";
import type { CallOptions, TransferOptions } from "../transport/connection.js";
import { CaffeMessage, contentOf, documentOf, type MessageLike, type Names } from "./message.js";
import { Net, type Problem } from "./net.js";

const { checkNet, diffNets, loadNet, translateSolver } = CaffeService.method;
const { describeMessage, editMessage, encodeBlob, readMessage } = MessageService.method;

/** A loaded net, a definition, or a definition and its weights. */
export type NetLike = Net | FileSource | readonly [FileSource, FileSource?];

export interface NetOptions extends TransferOptions {
  inputShapes?: InputShapes;
  /** Defaults to "TEST". */
  phase?: "TRAIN" | "TEST";
  level?: number;
  stages?: Names;
}

/** For `pytorch.optimizer(model, solver.options, solver.recipe)`. */
export interface Solver {
  options: OptimizerOptions;
  recipe: Recipe;
  /** The updates that Caffe would make, or 0. */
  maxIter: number;
  /** Where the run would differ from Caffe's, and what was assumed. */
  notes: string[];
}

/** The Caffe worker, as one lease sees it. */
export class Caffe {
  readonly #driver: Driver;

  /** @internal */
  constructor(driver: Driver) {
    this.#driver = driver;
  }

  /** Parses a prototxt, and a .caffemodel if given, and infers the shape of every blob. */
  async load(
    definition: FileSource,
    weights?: FileSource,
    options?: NetOptions & { threads?: number },
  ): Promise<Net> {
    const loaded = await this.#driver.call(loadNet, {}, withSource(definition, weights, options));
    return new Net(this.#driver, loaded, sourceName(definition, weights));
  }

  /** Every problem of a net, those for which `load` would refuse it included. */
  async check(
    definition: FileSource,
    weights?: FileSource,
    options?: NetOptions,
  ): Promise<Problem[]> {
    return (await this.#driver.call(checkNet, {}, withSource(definition, weights, options)))
      .problems;
  }

  async diff(
    first: NetLike,
    second: NetLike,
    options?: TransferOptions,
  ): Promise<Plain<Difference>[]> {
    const request = { first: operand(first), second: operand(second) };
    return (await this.#driver.call(diffNets, request, options)).differences;
  }

  /** Translates a solver file. `net`, usually the training net, has the multipliers. */
  async solver(solver: FileSource, net?: NetLike, options?: TransferOptions): Promise<Solver> {
    const reply = await this.#driver.call(
      translateSolver,
      { solver, net: net && operand(net) },
      options,
    );
    return { ...reply, options: optionsOf(reply.options), recipe: reply.recipe ?? {} };
  }

  /** A message of a type such as "BatchNormParameter": empty, or a copy of `source`. */
  async message(
    type: string,
    source: MessageLike = "",
    options?: CallOptions,
  ): Promise<CaffeMessage> {
    const operation = this.#driver.begin(options);
    const request = { message: { type }, edits: [{ copyFrom: documentOf(source) }] };
    return messageOf(operation, await operation.call(editMessage, request));
  }

  /** A file in any format. A net, solver, solver state or mean file needs no `type`. */
  async open(
    file: string | Uint8Array,
    type?: string,
    options?: TransferOptions,
  ): Promise<CaffeMessage> {
    const content = typeof file === "string" ? await readFile(file) : new Uint8Array(file);
    const found = await this.#driver.call(
      readMessage,
      { message: { type, file: content } },
      options,
    );
    return new CaffeMessage(this.#driver, found.type, content);
  }

  /** A BlobProto, which saved is a mean file. */
  async blob(array: TensorLike, options?: CallOptions): Promise<CaffeMessage> {
    const operation = this.#driver.begin(options);
    return messageOf(operation, await operation.call(encodeBlob, { blob: array }));
  }

  /** A type's fields, with their numbers, types and defaults, and its enums. */
  async descriptor(type: string, options?: CallOptions): Promise<Init<DescriptorProto>> {
    const { messageType } = await this.#driver.call(describeMessage, { type }, options);
    return messageType as Init<DescriptorProto>;
  }
}

async function messageOf(operation: Operation, { message }: { message?: Plain<Document> }) {
  return new CaffeMessage(
    operation.driver,
    message?.type ?? "",
    await contentOf(operation, message),
  );
}

function withSource(definition: FileSource, weights?: FileSource, options: NetOptions = {}) {
  const { inputShapes, phase = "TEST", level, stages, ...rest } = options;
  const state = { phase, level, stage: stages };
  return { ...rest, source: { definition, weights, inputShapes, state } };
}

function operand(net: NetLike): object {
  if (net instanceof Net) return { handle: net };
  return Array.isArray(net) ? withSource(net[0], net[1]) : withSource(net as FileSource);
}
