/** Any Caffe message, read and edited by the worker. */

import { writeFile } from "node:fs/promises";
import type { NdArray } from "../arrays.js";
import type { Driver, Operation } from "../driver.js";
import { invalid } from "../errors.js";
import { checkName } from "../files.js";
import {
  type Document,
  MessageService,
  type ReadMessageResponse,
} from "../gen/outboard/caffe/v1/messages_pb.js";
import type { Plain } from "../plain.js";
import type { CallOptions } from "../transport/connection.js";
import { replaceFile } from "../transport/output.js";

const { decodeBlobs, editMessage, readMessage, swapMessages } = MessageService.method;

export type Format = "text" | "binary" | "json";
export type Names = string | readonly string[];
/** A message, or its text form. */
export type MessageLike = CaffeMessage | string;
/** By path, as in "batch_norm_param.eps". A string is a value's text form, and null clears. */
export type FieldValues = Readonly<
  Record<string, string | number | boolean | readonly (string | number)[] | null>
>;

/** Edits of a net may name layers, and their paths then start at each such layer. */
export interface EditOptions extends CallOptions {
  layers?: Names;
  layerTypes?: Names;
}

/** The format of each suffix, and the one type of message that it may promise too. */
const SUFFIXES: Record<string, [Format, string?]> = {
  ".prototxt": ["text"],
  ".pbtxt": ["text"],
  ".txt": ["text"],
  ".json": ["json"],
  ".binaryproto": ["binary"],
  ".pb": ["binary"],
  ".caffemodel": ["binary", "NetParameter"],
  ".solverstate": ["binary", "SolverState"],
};

/** It holds its own bytes and no handle. Each edit is one call, and says if anything changed. */
export class CaffeMessage {
  readonly type: string;
  /** As a file would hold it, in the format that it came in. */
  content: Uint8Array;
  readonly #driver: Driver;

  /** @internal */
  constructor(driver: Driver, type: string, content: Uint8Array) {
    this.#driver = driver;
    this.type = type;
    this.content = content;
  }

  copy(): CaffeMessage {
    return new CaffeMessage(this.#driver, this.type, this.content);
  }

  /** Its `fields` with their presence and defaults, `unknownFields`, `byteSize` and `text`. */
  read(path?: string, options?: CallOptions): Promise<Plain<ReadMessageResponse>> {
    return this.#driver.call(readMessage, { message: documentOf(this), path }, options);
  }

  set(values: FieldValues, { layers, layerTypes, ...options }: EditOptions = {}): Promise<boolean> {
    return this.#edit(assignments(values, { layers, layerTypes }), options);
  }

  /** Gives the masked fields their values in `source`, and clears those that it lacks. */
  setFrom(source: MessageLike, mask: Names, options?: CallOptions): Promise<boolean> {
    return this.#edit([{ set: { mask, values: documentOf(source) } }], options);
  }

  /** Makes fields absent, or by default all of them. */
  clear(mask: Names = [], { layers, layerTypes, ...options }: EditOptions = {}): Promise<boolean> {
    return this.#edit([{ clear: mask, layers, layerTypes }], options);
  }

  mergeFrom(source: MessageLike, options?: CallOptions): Promise<boolean> {
    return this.#edit([{ mergeFrom: documentOf(source) }], options);
  }

  copyFrom(source: MessageLike, options?: CallOptions): Promise<boolean> {
    return this.#edit([{ copyFrom: documentOf(source) }], options);
  }

  discardUnknownFields(options?: CallOptions): Promise<boolean> {
    return this.#edit([{ discardUnknown: true }], options);
  }

  /** Brings a net or a solver to the current format, as Caffe's tools do. */
  upgrade(options?: CallOptions): Promise<boolean> {
    return this.#edit([{ upgrade: true }], options);
  }

  /** Exchanges the masked fields with another message, or by default everything. */
  async swap(other: CaffeMessage, mask: Names = [], options?: CallOptions): Promise<void> {
    const operation = this.#driver.begin(options);
    const request = { first: documentOf(this), second: documentOf(other), mask };
    const { first, second } = await operation.call(swapMessages, request);
    const swapped = [contentOf(operation, first), contentOf(operation, second)] as const;
    [this.content, other.content] = await Promise.all(swapped);
  }

  async serialize(format: Format = "binary", options?: CallOptions): Promise<Buffer> {
    const operation = this.#driver.begin(options);
    const { message } = await operation.call(editMessage, { message: documentOf(this), format });
    return Buffer.from(await contentOf(operation, message));
  }

  /** In the format that the name says, or else `format`, or else the one that it came in. */
  async save(
    path: string,
    { format, ...options }: CallOptions & { format?: Format } = {},
  ): Promise<void> {
    const chosen = formatFor(path, format, this.type);
    const content = chosen ? await this.serialize(chosen, options) : this.content;
    await replaceFile(path, (partial) => writeFile(partial, content, { flush: true }));
  }

  /** The blobs of a mean file or a solver state. */
  async arrays(options?: CallOptions): Promise<NdArray[]> {
    const operation = this.#driver.begin(options);
    return operation.fetch(
      (await operation.call(decodeBlobs, { message: documentOf(this) })).blobs,
    );
  }

  async #edit(edits: object[], options?: CallOptions): Promise<boolean> {
    const operation = this.#driver.begin(options);
    const { message, changed } = await operation.call(editMessage, {
      message: documentOf(this),
      edits,
    });
    this.content = await contentOf(operation, message);
    return changed;
  }
}

export function documentOf(source: MessageLike): object {
  if (!(source instanceof CaffeMessage)) return { text: source };
  return { type: source.type, file: source.content.length ? source.content : undefined };
}

export async function contentOf(operation: Operation, result: Plain<Document> = { type: "" }) {
  if (result.file) return operation.bytes(result.file);
  return result.binary ?? Buffer.from(result.text ?? result.json ?? "");
}

export function assignments(
  values: FieldValues,
  where: Pick<EditOptions, "layers" | "layerTypes">,
) {
  return Object.entries(values).map(([path, value]) => {
    if (value === null) return { ...where, clear: path };
    return {
      ...where,
      assign: { path, value: Array.isArray(value) ? JSON.stringify(value) : String(value) },
    };
  });
}

/** The format in which to write a message, or with no type, a net's definition. */
export function formatFor(path: string, asked?: Format, type = ""): Format | undefined {
  const fitting = Object.keys(SUFFIXES).filter(
    (suffix) => (SUFFIXES[suffix]?.[1] ?? type) === type,
  );
  const named = SUFFIXES[checkName(path, `a ${type || "definition"}`, ...fitting)]?.[0];
  if (asked && named && asked !== named) {
    throw invalid(`cannot write ${asked} to ${path}, whose name says ${named}`);
  }
  return asked ?? named;
}
