/** Published models, which belong to the worker and need no lease. */

import { stat } from "node:fs/promises";
import { hostname, userInfo } from "node:os";
import { basename, dirname, resolve } from "node:path";
import { type DType, dtypeName, type Inputs, isRecord, NdArray, toInputs } from "./arrays.js";
import {
  type Cell,
  type Columns,
  columnsOf,
  filled,
  isTableTask,
  needsFilling,
} from "./columns.js";
import { type Driver, type Operation, warn } from "./driver.js";
import { invalid } from "./errors.js";
import { type Archive, beside, externalData, filesIn, isHubName, sourceName } from "./files.js";
import { GRPCInferenceService } from "./gen/outboard/inference/v1/inference_pb.js";
import { PublishService, type ModelSettings as Settings } from "./gen/outboard/v1/publish_pb.js";
import { DTYPES, readOutputs, writeInputs } from "./inference.js";
import { type Init, ifAny, toMessage } from "./plain.js";
import { Resource } from "./resource.js";
import type { CallOptions, TransferOptions } from "./transport/connection.js";
import { FILE_NAMES } from "./transport/constants.js";

const { modelInfer, modelMetadata, modelReady } = GRPCInferenceService.method;
const { publish, removeModel, rollBackModel } = PublishService.method;

/** How a model is served. With none, those of the name's live version carry over. */
export type ModelSettings = Init<Settings>;

export interface PublishOptions extends TransferOptions, ModelSettings {
  /** For the record. Defaults to USER@HOST. */
  author?: string;
  /** For the record. Defaults to the names of the model's files. */
  source?: string;
  /** Calls with the same key, from any client, make one version. */
  idempotencyKey?: string;
}

export interface RunOptions extends CallOptions {
  /** Defaults to all. */
  outputs?: readonly string[];
  /** Calls to a model with state share theirs, from `sequenceStart` to `sequenceEnd`. */
  sequenceId?: string | number;
  sequenceStart?: boolean;
  sequenceEnd?: boolean;
}

export interface Classification {
  label: string;
  score: number;
  /** For each of the model's labels. */
  scores: number[];
}

export interface PublishedInfo {
  /** Those being served, oldest first. */
  versions: number[];
  inputs: { name: string; dtype: DType; shape: number[] }[];
  outputs: PublishedInfo["inputs"];
  properties: Record<string, string>;
}

/** A name, and perhaps a version. With none, each call goes to the live one, on any replica. */
export class Published {
  readonly name: string;
  readonly version?: number;
  readonly #driver: Driver;
  #isTable = false;

  /** @internal */
  constructor(driver: Driver, name: string, version?: number) {
    this.#driver = driver.unleased;
    this.name = name;
    this.version = version;
  }

  /** Returns the outputs by name. */
  async run(inputs: Inputs | Columns, options: RunOptions = {}): Promise<Record<string, NdArray>> {
    const { outputs = [], sequenceId, sequenceStart, sequenceEnd, ...rest } = options;
    const operation = this.#driver.begin(rest);
    const inSequence = sequenceId !== undefined || sequenceStart || sequenceEnd;
    const fields = {
      ...operation.takeOptions(),
      modelName: this.name,
      modelVersion: this.version?.toString(),
      outputs: outputs.map((name) => ({ name })),
      parameters: inSequence ? sequenceParameters(options) : undefined,
    };
    const request = {
      ...toMessage(modelInfer.input, fields, []),
      ...writeInputs(toInputs(filled(inputs))),
    };
    if (!this.#isTable && needsFilling(inputs)) {
      // Only a missing value makes it worth asking.
      this.#isTable = isTableTask(
        (await operation.call(modelMetadata, this.#named())).properties.task,
      );
      if (!this.#isTable) throw invalid("only a table model takes null, or a mixture of types");
    }
    const tensors = readOutputs(await operation.send(modelInfer, request));
    return Object.fromEntries(tensors.map((each) => [each.name, new NdArray(each)]));
  }

  /** A vector for each text. */
  async embed(texts: readonly string[], options?: CallOptions): Promise<number[][]> {
    const text = listed(texts);
    return text.length ? output(await this.run({ text }, options), "embedding") : [];
  }

  /** Takes texts, the bytes of pictures, a table's rows, or its columns by name. */
  async classify(
    inputs: readonly (string | Uint8Array | Record<string, Cell>)[] | Columns,
    options?: CallOptions,
  ): Promise<Classification[]> {
    const items = isRecord(inputs) ? undefined : listed(inputs as unknown[]);
    if (items?.length === 0) return [];
    const given = isRecord(items?.[0])
      ? columnsOf(items as Record<string, Cell>[])
      : (items ?? inputs);
    const outputs = await this.run(given as Inputs, options);
    const score = output<number[]>(outputs, "score");
    const scores = output<number[][]>(outputs, "scores");
    return output<string[]>(outputs, "label").map(
      (label, i) => ({ label, score: score[i], scores: scores[i] }) as Classification,
    );
  }

  /** How well each text answers the query, in the texts' order. */
  async rerank(query: string, texts: readonly string[], options?: CallOptions): Promise<number[]> {
    const text = listed(texts);
    if (text.length === 0) return [];
    return output(await this.run({ query: text.map(() => query), text }, options), "score");
  }

  async info(options?: CallOptions): Promise<PublishedInfo> {
    const reply = await this.#driver.call(modelMetadata, this.#named(), options);
    const specs = (described: typeof reply.inputs) =>
      described.map(({ name, datatype, shape }) => ({
        name,
        dtype: dtypeName(DTYPES[datatype] ?? 0),
        shape,
      }));
    const { versions, inputs, outputs, properties } = reply;
    return {
      versions: versions.map(Number),
      inputs: specs(inputs),
      outputs: specs(outputs),
      properties,
    };
  }

  async isReady(options?: CallOptions): Promise<boolean> {
    return (await this.#driver.call(modelReady, this.#named(), options)).ready;
  }

  /**
   * Makes a version the live one on every replica, and returns its number. That is by default this
   * object's version, or else the highest below the live one.
   */
  async rollback(version = this.version, options?: CallOptions): Promise<number> {
    return (await this.#driver.call(rollBackModel, { name: this.name, version }, options)).version;
  }

  /**
   * Deletes versions from the store for good, and returns their numbers. That is by default this
   * object's version, or else every version.
   */
  async remove(version = this.version, options?: CallOptions): Promise<number[]> {
    return (await this.#driver.call(removeModel, { name: this.name, version }, options)).versions;
  }

  #named() {
    return { name: this.name, version: this.version?.toString() };
  }
}

/** A model on a lease. */
export abstract class Publishable extends Resource {
  /** @internal What a version records as its source, unless the caller says. */
  origin = "";

  /** Stores a copy, with the present weights, as the next version of a name, and serves it. */
  async publish(name: string, options: PublishOptions = {}): Promise<Published> {
    const operation = this.driver.begin(options);
    return publishOn(operation, name, this.origin, { model: this });
  }
}

export async function publishFiles(operation: Operation, name: string, path: string) {
  const model = isHubName(path)
    ? { pretrained: path }
    : { files: Object.fromEntries(await modelFiles(resolve(path))) };
  return operation.leased((leased) => publishOn(leased, name, sourceName(path), model));
}

async function publishOn(operation: Operation, name: string, origin: string, model: object) {
  const {
    author = thisUser(),
    source = origin,
    idempotencyKey,
    ...given
  } = operation.takeOptions();
  const settings = ifAny(given);
  const request = { ...model, name, author, source, settings, requestId: idempotencyKey };
  const { version, warnings } = await operation.call(publish, request);
  warn(`the published model ${name}`, warnings);
  return new Published(operation.driver, name, version);
}

/** Those that a models folder would count as the model's own, by their paths in the request. */
async function modelFiles(given: string): Promise<Archive> {
  const path = basename(given) === "saved_model.pb" ? dirname(given) : given;
  let [suffix, own]: [string, Iterable<[string, string]>] = ["", []];
  if ((await stat(path)).isDirectory()) {
    own = await filesIn(path);
  } else {
    const rules = FILE_NAMES.companions
      .split(" ")
      .map((rule) => rule.split(/[:,]/).filter(Boolean));
    const [ending = "", ...others] =
      rules.find(([end]) => path.toLowerCase().endsWith(end as string)) ?? [];
    const paths = [path, ...beside(path, ending, others), ...externalData(path)];
    [suffix, own] = [ending, paths.map((each) => [basename(each), each])];
  }
  const files: Archive = new Map(Array.from(own, ([name, each]) => [`model/${name}`, each]));
  for (const settings of beside(path, suffix, [".toml"])) files.set("model.toml", settings);
  return files;
}

function sequenceParameters({ sequenceId = 0, sequenceStart, sequenceEnd }: RunOptions) {
  return {
    sequence_id: { [typeof sequenceId === "string" ? "stringParam" : "uint64Param"]: sequenceId },
    sequence_start: { boolParam: sequenceStart ?? false },
    sequence_end: { boolParam: sequenceEnd ?? false },
  };
}

function listed<T>(items: readonly T[]): readonly T[] {
  return Array.isArray(items) ? items : [items as T];
}

function output<T>(outputs: Record<string, NdArray>, name: string): T {
  const found = outputs[name];
  if (found) return found.toArray<T>();
  throw invalid(`the model gives ${Object.keys(outputs).join(", ")}, and no ${name}; use run`);
}

function thisUser(): string {
  try {
    return `${userInfo().username}@${hostname()}`;
  } catch {
    return hostname(); // A container's user may have no name.
  }
}
