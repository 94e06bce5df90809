/**
 * Messages as plain objects. A 64-bit integer is a number, an enum is its name in lower case, the
 * arms of a oneof are optional fields, a timestamp is a Date, and a duration is milliseconds.
 *
 * Options and results are converted by their descriptors, so that the protos are the only list of
 * their fields, and a field that is misspelt is refused.
 */

import {
  create,
  type DescEnum,
  type DescField,
  type DescMessage,
  fromJson,
  isMessage,
  type JsonValue,
  type Message,
  type MessageShape,
} from "@bufbuild/protobuf";
import { type ReflectMessage, reflect } from "@bufbuild/protobuf/reflect";
import {
  type Duration,
  durationFromMs,
  FeatureSet_FieldPresence,
  StructSchema,
  type Timestamp,
  timestampDate,
} from "@bufbuild/protobuf/wkt";
import { isRecord, type TensorLike, toTensor } from "./arrays.js";
import { invalid, OutboardError } from "./errors.js";
import type { FileSource } from "./files.js";
import type { Severity } from "./gen/outboard/caffe/v1/caffe_pb.js";
import type { Format } from "./gen/outboard/caffe/v1/messages_pb.js";
import type { JobState } from "./gen/outboard/pytorch/v1/jobs_pb.js";
import type { ModeKind } from "./gen/outboard/pytorch/v1/modes_pb.js";
import type { Tuple } from "./gen/outboard/pytorch/v1/optimizers_pb.js";
import type { ModelMode } from "./gen/outboard/pytorch/v1/pytorch_pb.js";
import type { SchedulerInterval } from "./gen/outboard/pytorch/v1/schedulers_pb.js";
import type { Quantization } from "./gen/outboard/tensorflow/v1/tensorflow_pb.js";
import type {
  Evidence,
  NodeSubset_Type,
  PartitionMode,
} from "./gen/outboard/tflite/v1/partition_pb.js";
import type { DataSetKind } from "./gen/outboard/v1/data_set_pb.js";
import type { Handle } from "./gen/outboard/v1/handle_pb.js";
import type { VersionOrigin, VersionState } from "./gen/outboard/v1/publish_pb.js";
import type { DataType, Shape, Tensor } from "./gen/outboard/v1/tensor_pb.js";
import { type File, FileSchema } from "./gen/outboard/v1/transfer_pb.js";
import { Resource } from "./resource.js";

type Enums = [
  typeof DataSetKind,
  typeof DataType,
  typeof Evidence,
  typeof Format,
  typeof JobState,
  typeof ModeKind,
  typeof ModelMode,
  typeof NodeSubset_Type,
  typeof PartitionMode,
  typeof Quantization,
  typeof SchedulerInterval,
  typeof Severity,
  typeof VersionOrigin,
  typeof VersionState,
][number];

type NameIn<E, V> = E extends unknown
  ? [V] extends [E[keyof E & string]]
    ? Lowercase<Exclude<keyof E & string, "UNSPECIFIED">>
    : never
  : never;
type Name<V> = [NameIn<Enums, V>] extends [never] ? string : NameIn<Enums, V>;
type Numeric<V extends number> = `${number}` extends `${V}` ? number : Name<V>;

type Oneof = { case: string | undefined };
type Arms<M> = Extract<M[keyof M], { case: string; value: unknown }>;
type Flat<M> = {
  [K in keyof M as K extends `$${string}` ? never : M[K] extends Oneof ? never : K]: M[K];
} & { [A in Arms<M> as A["case"]]?: A["value"] };

/** A result. Tensors, files and handles stay messages, for the library to fetch or own. */
export type Plain<T> = T extends Tensor | File | Handle | Uint8Array | string | boolean | undefined
  ? T
  : T extends bigint | Duration
    ? number
    : T extends number
      ? Numeric<T>
      : T extends Timestamp
        ? Date
        : T extends Shape
          ? number[]
          : T extends Tuple
            ? (number | undefined)[]
            : T extends readonly (infer Item)[]
              ? Plain<Item>[]
              : { [K in keyof Flat<T>]: Plain<Flat<T>[K]> };

/** Options. What is left out is the worker's to choose. */
export type Init<T> = T extends Uint8Array | string | boolean | undefined
  ? T
  : T extends bigint
    ? number | bigint
    : T extends number
      ? Numeric<T>
      : T extends Tensor
        ? TensorLike
        : T extends File
          ? FileSource
          : T extends Shape | Tuple
            ? readonly (number | undefined)[]
            : T extends readonly string[]
              ? string | readonly string[]
              : T extends readonly (infer Item)[]
                ? readonly Init<Item>[]
                : { [K in keyof Flat<T>]?: Init<Flat<T>[K]> };

/** A file of a request that has yet to be read. */
export type Unread = [file: File, source: FileSource];

// biome-ignore lint/suspicious/noExplicitAny: each takes its own kind of value, and is given that.
type Conversions = Record<string, ((value: any) => unknown) | undefined>;

/** For a value that is not a record of its message's fields. */
const SHORTHANDS: Conversions = {
  "google.protobuf.Duration": durationFromMs,
  "google.protobuf.FieldMask": (paths) => ({ paths }),
  "outboard.v1.Handle": (owner) => (owner instanceof Resource ? owner.handle : owner),
  "outboard.v1.Shape": (dims) => ({ dims }),
  "outboard.pytorch.v1.Loss": (name) => ({ name }),
  "outboard.pytorch.v1.OptimizerOptions": ({ kind, ...fields }) => ({ [kind]: fields }),
  "outboard.pytorch.v1.Tuple": ([first, second, third, ...rest]) =>
    rest.length ? undefined : { first, second, third },
};

const RESULTS: Conversions = {
  "google.protobuf.Duration": ({ seconds, nanos }) => Number(seconds) * 1e3 + nanos / 1e6,
  "google.protobuf.Timestamp": timestampDate,
  "outboard.v1.File": (file) => file,
  "outboard.v1.Handle": (handle) => handle,
  "outboard.v1.Shape": ({ dims }) => dims.map(Number),
  "outboard.v1.Tensor": (tensor) => tensor,
  "outboard.pytorch.v1.Tuple": ({ first, second, third }) =>
    third === undefined ? [first, second] : [first, second, third],
};

/** Copies every array at once. Files are only noted in `unread`. */
export function toMessage<D extends DescMessage>(schema: D, fields: object, unread: Unread[]) {
  const message = reflect(schema);
  for (const [name, value] of Object.entries(fields)) {
    if (value === undefined) continue;
    const field = schema.field[name];
    if (!Object.hasOwn(schema.field, name) || !field) {
      throw invalid(`there is no option ${JSON.stringify(name)} in a ${schema.name}`);
    }
    try {
      assign(message, field, value, (each) => toValue(field, each, unread));
    } catch (error) {
      if (error instanceof OutboardError) throw error;
      throw invalid(`${name} is not valid: ${(error as Error).message}`);
    }
  }
  return message.message as MessageShape<D>;
}

function assign(
  to: ReflectMessage,
  field: DescField,
  value: object,
  convert: (v: unknown) => unknown,
) {
  const rival = field.oneof && to.oneofCase(field.oneof);
  if (rival) throw invalid(`give ${rival.localName} or ${field.localName}, not both`);
  if (field.fieldKind === "list") {
    for (const item of Array.isArray(value) ? value : [value]) to.get(field).add(convert(item));
  } else if (field.fieldKind === "map") {
    for (const [key, item] of Object.entries(value)) to.get(field).set(key, convert(item));
  } else {
    to.set(field, convert(value));
  }
}

function toValue(field: DescField, value: unknown, unread: Unread[]): unknown {
  if (field.enum) return numberOf(field.enum, value);
  const schema = field.message;
  if (!schema) return value;
  if (schema.typeName === "outboard.v1.Tensor")
    return reflect(schema, toTensor(value as TensorLike));
  if (isMessage(value)) return reflect(schema, value);
  if (schema === StructSchema) return reflect(schema, fromJson(schema, value as JsonValue));
  if (schema === FileSchema) {
    const file = create(FileSchema);
    unread.push([
      file,
      value instanceof Uint8Array ? new Uint8Array(value) : (value as FileSource),
    ]);
    return reflect(schema, file);
  }
  const fields = isRecord(value) ? value : SHORTHANDS[schema.typeName]?.(value);
  if (isMessage(fields)) return reflect(schema, fields);
  if (!isRecord(fields)) throw new Error(`it is no ${schema.name}`);
  return reflect(schema, toMessage(schema, fields, unread));
}

function numberOf({ values }: DescEnum, name: unknown): number {
  const known = values.filter((each) => each.localName !== "UNSPECIFIED");
  const found = known.find((each) => each.localName === String(name).toUpperCase());
  if (found) return found.number;
  throw new Error(`use ${known.map((each) => each.localName.toLowerCase()).join(", ")}`);
}

export function toPlain<D extends DescMessage>(
  schema: D,
  message: Message,
): Plain<MessageShape<D>> {
  const special = RESULTS[schema.typeName];
  if (special) return special(message) as Plain<MessageShape<D>>;
  const [reflected, plain] = [reflect<DescMessage>(schema, message), {} as Record<string, unknown>];
  for (const field of schema.fields) {
    const convert = (value: unknown) => {
      if (field.message) return toPlain(field.message, (value as ReflectMessage).message);
      if (field.enum) return field.enum.value[value as number]?.localName.toLowerCase();
      return typeof value === "bigint" ? Number(value) : value;
    };
    if (field.fieldKind === "list") {
      plain[field.localName] = Array.from(reflected.get(field), convert);
    } else if (field.fieldKind === "map") {
      const entries = Array.from(reflected.get(field), ([key, item]) => [key, convert(item)]);
      plain[field.localName] = Object.fromEntries(entries);
    } else if (field.presence === FeatureSet_FieldPresence.IMPLICIT || reflected.isSet(field)) {
      plain[field.localName] = convert(reflected.get(field));
    }
  }
  return plain as Plain<MessageShape<D>>;
}

/** A worker may tell a message that is absent from one that is empty. */
export function ifAny<T extends object>(fields: T): T | undefined {
  return Object.values(fields).some((each) => each !== undefined) ? fields : undefined;
}
