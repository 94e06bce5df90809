// Does what tests/languages/puppet.py tells it to, through the library's public interface.

import { createInterface } from "node:readline";
import {
  type DescMessage,
  type DescService,
  fromBinary,
  type MessageShape,
  toBinary,
} from "@bufbuild/protobuf";
import * as outboard from "outboard";
import { CaffeService } from "outboard/caffe/v1/caffe";
import { GRPCInferenceService } from "outboard/inference/v1/inference";
import { DispatchModeService } from "outboard/pytorch/v1/modes";
import { PyTorchService } from "outboard/pytorch/v1/pytorch";
import { TrainingService } from "outboard/pytorch/v1/training";
import { BatchService } from "outboard/v1/batch";
import { HandleSchema, HandleService } from "outboard/v1/handle";
import { PublishService } from "outboard/v1/publish";
import { TensorSchema, TensorService } from "outboard/v1/tensor";
import { FileSchema, TransferService } from "outboard/v1/transfer";
import { WorkerService } from "outboard/v1/worker";

const SERVICES: DescService[] = [
  BatchService,
  CaffeService,
  DispatchModeService,
  GRPCInferenceService,
  HandleService,
  PublishService,
  PyTorchService,
  TensorService,
  TrainingService,
  TransferService,
  WorkerService,
];
const ARRAYS = {
  int8: Int8Array,
  int16: Int16Array,
  int32: Int32Array,
  int64: BigInt64Array,
  uint8: Uint8Array,
  uint16: Uint16Array,
  uint32: Uint32Array,
  uint64: BigUint64Array,
  float32: Float32Array,
  float64: Float64Array,
};

const lines = createInterface({ input: process.stdin })[Symbol.asyncIterator]();
const resources = new Map<string, outboard.Resource>();
let settings: Record<string, string | undefined> = {};
let worker: outboard.Worker;
let lease: outboard.Lease;
let drains: number[] = [];

const decode = <D extends DescMessage>(schema: D, text: string) =>
  fromBinary(schema, Buffer.from(text, "base64"));
const encode = <D extends DescMessage>(schema: D, message: MessageShape<D>) =>
  Buffer.from(toBinary(schema, message)).toString("base64");
const number = (setting: string) => (settings[setting] ? Number(settings[setting]) : undefined);
const held = (id: string) => resources.get(id) as outboard.Resource;

function hold(resource: outboard.Resource): string {
  const id = String(resource.handle.target.value);
  resources.set(id, resource);
  return id;
}

function connect(address: string, pairs: string[]): void {
  settings = Object.fromEntries(pairs.map((pair) => pair.split(/=(.*)/)));
  const { token, ca, cert, key } = settings;
  const tls = ca ? { ca, cert, key } : undefined;
  worker = outboard.connect(address, {
    token,
    tls,
    timeoutMs: number("timeout"),
    retryForMs: number("retry_for"),
  });
}

async function call(
  through: outboard.Lease | outboard.Worker,
  name: string,
  text: string,
  limit = 1,
  signal?: AbortSignal,
  nested: string[] = [],
): Promise<string[]> {
  const methods = SERVICES.flatMap((service) => service.methods);
  const method = methods.find((each) => `${each.parent.typeName}.${each.name}` === name);
  if (!method) throw new Error("no such method");
  const invoke = through.client(method.parent)[method.localName] as CallableFunction;
  const request = decode(method.input, text);
  const before = encode(method.input, request);
  const sent = method.methodKind === "bidi_streaming" ? Array(limit).fill(request) : request;
  const result = invoke(sent, { requestId: settings.request_id, signal });
  const replies: string[] = [];
  for await (const reply of method.methodKind === "unary" ? [result] : result) {
    const command: string | undefined = nested[replies.length];
    if (command) await run(undefined, command.split(" "));
    if (replies.push(encode(method.output, reply)) === limit) break;
  }
  if (encode(method.input, request) !== before) throw new Error("the call changed its request");
  return replies;
}

function reversed(type: string, tensor: outboard.Tensor) {
  if (type === "bool") return outboard.booleans(tensor).reverse();
  if (type === "string") return outboard.strings(tensor).reverse();
  if (type === "plain") return [...outboard.elements(tensor, Float64Array)].reverse();
  return outboard.elements(tensor, ARRAYS[type as keyof typeof ARRAYS]).reverse();
}

async function run(scope: outboard.Scope | undefined, words: string[]): Promise<unknown> {
  const [command, first = "", second = "", third = ""] = words;
  switch (command) {
    case "connect":
      return connect(first, words.slice(2));
    case "disconnect":
      return worker.close();
    case "open":
      drains = [];
      lease = await worker.openLease({
        ttlMs: number("ttl"),
        maxBytes: settings.max_bytes,
        onDrain: (left) => drains.push(left),
      });
      return;
    case "close":
      return lease.close();
    case "is_open":
      return lease.isOpen;
    case "drains":
      return drains;
    case "call":
      return call(lease, first, second);
    case "unleased":
      return call(worker, first, second);
    case "cancel":
      return call(lease, first, second, 1, AbortSignal.timeout(200));
    case "burst":
      return Promise.all(Array.from({ length: Number(third) }, () => call(lease, first, second)));
    case "stream":
    case "converse":
      return call(lease, first, second, Number(third), undefined, words.slice(4));
    case "own":
      return hold(lease.own(decode(HandleSchema, first)));
    case "upload": {
      const tensor = decode(TensorSchema, first);
      const uploading = lease.upload(tensor);
      tensor.data.fill(0); // A caller may reuse its array as soon as the call has begun.
      return hold(await uploading);
    }
    case "upload_file":
      return hold(await lease.uploadFile(first));
    case "read":
      return encode(TensorSchema, await held(first).read());
    case "fetch":
      return encode(TensorSchema, await lease.fetch(decode(TensorSchema, first)));
    case "save":
      return lease.save(decode(FileSchema, first), second);
    case "retain":
      return held(first).retain().referenceCount;
    case "release":
      await held(first).release();
      return held(first).referenceCount;
    case "deallocate":
      return held(first).deallocate();
    case "enter":
      console.log("ok");
      return outboard.scope(obey);
    case "keep":
      return void scope?.keep(held(first));
    case "infer": {
      const outputs = await worker.infer(first, [decode(TensorSchema, third)], { version: second });
      return outputs.map((output) => encode(TensorSchema, output));
    }
    case "reverse": {
      const tensor = decode(TensorSchema, second);
      const made = outboard.tensor(reversed(first, tensor), tensor.shape);
      return encode(TensorSchema, outboard.named("reversed", made));
    }
    default:
      throw new Error("no such command");
  }
}

function describe(error: unknown): unknown[] {
  if (!(error instanceof outboard.OutboardError)) return ["NATIVE", false, 0, "", "", error];
  const lost = error instanceof outboard.LeaseLostError;
  return [error.reason, lost, error.code, error.requestId, error.metadata.step, error.message];
}

/** Answers commands until the scope is left. */
async function obey(scope?: outboard.Scope): Promise<void> {
  for (;;) {
    const { value: line, done } = await lines.next();
    if (done || line === "leave") return;
    const reply = await run(scope, line.split("\t")).then(
      (result) => ["ok", result ?? []].flat(2),
      describe,
    );
    console.log(reply.join("\t").replaceAll("\n", " "));
  }
}

await obey();
