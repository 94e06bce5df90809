/** What every method of the library is made of: calls in plain objects, with tensors and files. */

import { readFile, stat } from "node:fs/promises";
import type { DescMethod } from "@bufbuild/protobuf";
import { NdArray } from "./arrays.js";
import { invalid } from "./errors.js";
import { asRegularFile, type FileSource, isHubName, unzipInto } from "./files.js";
import { HubService } from "./gen/outboard/v1/hub_pb.js";
import type { Tensor } from "./gen/outboard/v1/tensor_pb.js";
import type { File } from "./gen/outboard/v1/transfer_pb.js";
import { type Plain, toMessage, toPlain, type Unread } from "./plain.js";
import {
  begin,
  type Call,
  type Request,
  type Response,
  type TransferOptions,
} from "./transport/connection.js";
import { PROTOCOL } from "./transport/constants.js";
import { idOf } from "./transport/handles.js";
import { replaceFile } from "./transport/output.js";
import type { Replicas } from "./transport/replicas.js";
import type { Session } from "./transport/session.js";
import { Spill } from "./transport/spill.js";
import { Transfer } from "./transport/transfer.js";

export type Reply<M extends DescMethod> = Plain<Response<M>>;

/** A worker's address, and perhaps one lease on it. */
export class Driver {
  readonly replicas: Replicas;
  readonly #session?: Session;

  constructor(replicas: Replicas, session?: Session) {
    this.replicas = replicas;
    this.#session = session;
  }

  get isLeased(): boolean {
    return this.#session !== undefined;
  }

  get session(): Session {
    if (!this.#session) throw invalid("this call needs a lease");
    return this.#session;
  }

  /** The same worker with no lease, for what outlives one. */
  get unleased(): Driver {
    return new Driver(this.replicas);
  }

  begin(options: TransferOptions = {}): Operation {
    const { timeoutMs, signal, requestId, onProgress, ...fields } = options;
    const call = begin(this.replicas.endpoint, { timeoutMs, signal, requestId, onProgress });
    return new Operation(this, call, fields);
  }

  /** An operation of one call. */
  async call<M extends DescMethod>(method: M, fields: object, options?: TransferOptions) {
    return this.begin(options).call(method, fields);
  }
}

/** The calls and transfers of one method of the library, under one deadline and signal. */
export class Operation {
  readonly driver: Driver;
  readonly context: Call;
  #options: object;

  /** The first call takes the `options` as fields of its request, and refuses unknown ones. */
  constructor(driver: Driver, context: Call, options: object = {}) {
    this.driver = driver;
    this.context = context;
    this.#options = options;
  }

  get transfer(): Transfer {
    return new Transfer(this.driver.session, this.context);
  }

  /** The options, for a method that puts them elsewhere than at the top of its first request. */
  takeOptions(): Record<string, unknown> {
    const options = { ...this.#options };
    this.#options = {};
    return options;
  }

  async call<M extends DescMethod>(method: M, fields: object): Promise<Reply<M>> {
    const unread: Unread[] = [];
    const request = toMessage(method.input, { ...this.takeOptions(), ...fields }, unread);
    return toPlain(
      method.output,
      await this.send(method, request as Request<M>, unread),
    ) as Reply<M>;
  }

  /** What does not fit in the request is uploaded for the length of the call. */
  async send<M extends DescMethod>(method: M, request: Request<M>, unread: Unread[] = []) {
    if (!this.driver.isLeased) return this.driver.replicas.unary(method, request, this.context);
    const [{ session }, spill] = [this.driver, new Spill(this.transfer)];
    try {
      let left = PROTOCOL.inlineBytes;
      for (const [file, source] of unread) {
        file.source = await this.#read(source, left);
        if (file.source.case === "content") left -= file.source.value.length;
        if (file.source.case === "handle") spill.uploads.push(idOf(file.source.value));
      }
      const slim = (await spill.apply(method.input, request)) as Request<M>;
      return await session.unary(method, slim, this.context);
    } finally {
      await session.release(spill.uploads);
    }
  }

  /** Goes on with a lease of its own, which ends with `use`. */
  async leased<T>(use: (leased: Operation) => Promise<T>): Promise<T> {
    const { replicas } = this.driver;
    const session = await replicas.openSession({}, this.context);
    try {
      return await use(
        new Operation(new Driver(replicas, session), this.context, this.takeOptions()),
      );
    } finally {
      await replicas.closeSession(session);
    }
  }

  /** A response's tensors. Those that came by handle are downloaded and released. */
  async fetch(tensors: Tensor[]): Promise<NdArray[]> {
    try {
      const arrays = [];
      for (const each of tensors) {
        arrays.push(new NdArray(each.handle ? await this.transfer.read(each.handle) : each));
      }
      return arrays;
    } finally {
      await this.driver.session.release(tensors.map(({ handle }) => idOf(handle)).filter(Boolean));
    }
  }

  async fetchOne(tensor: Tensor | undefined): Promise<NdArray> {
    if (!tensor) throw invalid("there is no tensor to fetch");
    return (await this.fetch([tensor]))[0] as NdArray;
  }

  async fetchNamed(tensors: Tensor[]): Promise<Record<string, NdArray>> {
    const arrays = await this.fetch(tensors);
    return Object.fromEntries(tensors.map(({ name }, i) => [name, arrays[i] as NdArray]));
  }

  /** Writes a response's file, whole or not at all. `then` runs before it takes the path. */
  save(file: File | undefined, path: string, then?: () => Promise<void>): Promise<void> {
    return this.#using(file, (found) =>
      replaceFile(path, (partial) => this.transfer.write(found, partial).then(then)),
    );
  }

  saveFolder(archive: File | undefined, folder: string): Promise<void> {
    return this.#using(archive, (found) =>
      unzipInto(folder, (path) => this.transfer.write(found, path)),
    );
  }

  bytes(file: File | undefined): Promise<Uint8Array> {
    return this.#using(file, (found) => this.transfer.bytes(found));
  }

  async release(file: File | undefined): Promise<void> {
    if (file?.source.case === "handle")
      await this.driver.session.release([idOf(file.source.value)]);
  }

  async #using<T>(file: File | undefined, use: (file: File) => Promise<T>): Promise<T> {
    if (!file) throw invalid("there is no file to save");
    return use(file).finally(() => this.release(file));
  }

  async #read(source: FileSource, room: number): Promise<File["source"]> {
    if (source instanceof Uint8Array) return { case: "content", value: source };
    if (isHubName(source)) return { case: "hub", value: await this.fetchModel(source) };
    return asRegularFile<File["source"]>(source, this.context, async (path) => {
      const { size } = await stat(path);
      if (size > room) return { case: "handle", value: await this.transfer.uploadFile(path) };
      this.context.onProgress?.(size, size);
      return { case: "content", value: await readFile(path) };
    });
  }

  /** A request would download it too, but could not report its progress. */
  async fetchModel(name: string): Promise<string> {
    const [{ connection }, call] = [this.driver.session, this.context];
    if (!call.onProgress) return name;
    return connection.retrying(call, async () => {
      let pinned = name;
      for await (const each of connection.stream(HubService.method.fetchModel, [{ name }], call)) {
        if (each.totalBytes) call.onProgress?.(Number(each.doneBytes), Number(each.totalBytes));
        pinned = each.source || pinned;
      }
      return pinned;
    });
  }
}

/** Passes on what a worker wants its user to know, as Node's own warnings. */
export function warn(subject: string, warnings: readonly string[] = []): void {
  for (const each of warnings) process.emitWarning(`${subject}: ${each}`, "OutboardWarning");
}
