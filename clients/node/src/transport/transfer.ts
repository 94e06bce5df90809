import { createReadStream } from "node:fs";
import { stat, writeFile } from "node:fs/promises";
import { Readable } from "node:stream";
import { buffer } from "node:stream/consumers";
import { crc32 } from "node:zlib";
import { create, type MessageInitShape } from "@bufbuild/protobuf";
import { status } from "@grpc/grpc-js";
import { invalid, OutboardError } from "../errors.js";
import type { Handle } from "../gen/outboard/v1/handle_pb.js";
import { type Tensor, TensorSchema } from "../gen/outboard/v1/tensor_pb.js";
import {
  type DownloadResponse,
  type File,
  type TransferHeader,
  type TransferHeaderSchema,
  TransferService,
} from "../gen/outboard/v1/transfer_pb.js";
import { type Call, only, type Request } from "./connection.js";
import { PROTOCOL } from "./constants.js";
import { idOf } from "./handles.js";
import type { Session } from "./session.js";

const { upload, download } = TransferService.method;

type Header = MessageInitShape<typeof TransferHeaderSchema>;
type Chunks = Iterable<Uint8Array> | AsyncIterable<Uint8Array>;

/** Chunked uploads and downloads. After a lost connection, each starts again from the beginning. */
export class Transfer {
  readonly #session: Session;
  readonly #call: Call;

  constructor(session: Session, call: Call) {
    this.#session = session;
    this.#call = call;
  }

  uploadTensor({ dtype, shape, data }: Tensor): Promise<Handle> {
    return this.#upload({ size: BigInt(data.length), tensor: { dtype, shape } }, () => split(data));
  }

  uploadContent(content: Uint8Array): Promise<Handle> {
    return this.#upload({ size: BigInt(content.length) }, () => split(content));
  }

  async uploadFile(path: string, dataSet = false): Promise<Handle> {
    const found = await stat(path, { bigint: true });
    if (!found.isFile()) {
      throw invalid(`${path} is not a regular file; send a folder as a zip archive`);
    }
    const chunks = () => createReadStream(path, { highWaterMark: PROTOCOL.chunkBytes });
    return this.#upload({ size: found.size, dataSet }, chunks);
  }

  read(handle: Handle): Promise<Tensor> {
    return this.#retrying(async () => {
      const tensor = create(TensorSchema);
      let filled = 0;
      for await (const part of this.#download(handle)) {
        if (part instanceof Uint8Array) {
          tensor.data.set(part, filled);
          filled += part.length;
        } else if (part.tensor) {
          tensor.dtype = part.tensor.dtype;
          tensor.shape = part.tensor.shape;
          tensor.data = new Uint8Array(Number(part.size));
        } else {
          throw invalid(`handle ${idOf(handle)} is a file, not a tensor`);
        }
      }
      return tensor;
    });
  }

  /** Writes straight to the path, which should be a temporary one. */
  write(file: File, path: string): Promise<void> {
    return this.#retrying(() => writeFile(path, this.#content(file), { flush: true }));
  }

  bytes(file: File): Promise<Uint8Array> {
    return this.#retrying(() => buffer(Readable.from(this.#content(file))));
  }

  #content({ source }: File): Chunks {
    if (source.case === "handle") return chunksOf(this.#download(source.value));
    return source.case === "content" ? [source.value] : [];
  }

  async #upload(header: Header, chunks: () => Chunks): Promise<Handle> {
    const { onProgress } = this.#call;
    async function* parts(): AsyncGenerator<Request<typeof upload>> {
      yield { part: { case: "header", value: header } };
      let checksum = 0;
      let done = 0;
      for await (const chunk of chunks()) {
        checksum = crc32(chunk, checksum);
        yield { part: { case: "chunk", value: chunk } };
        done += chunk.length;
        onProgress?.(done, Number(header.size));
      }
      yield { part: { case: "crc32", value: checksum } };
    }
    const reply = await this.#session.numbered(this.#call, (call) =>
      this.#retrying(() => only(this.#session.stream(upload, parts(), call))),
    );
    return reply.handle as Handle;
  }

  #download(handle: Handle) {
    return checked(this.#session.stream(download, [{ handle }], this.#call), this.#call);
  }

  #retrying<T>(attempt: () => Promise<T>): Promise<T> {
    return this.#session.connection.retrying(this.#call, attempt);
  }
}

/** A download's header, and then its chunks. */
export async function* checked(
  responses: AsyncIterable<Pick<DownloadResponse, "part">>,
  { onProgress }: Call,
): AsyncGenerator<TransferHeader | Uint8Array> {
  let [checksum, done, total] = [0, 0, 0];
  let intact = false;
  for await (const { part } of responses) {
    if (part.case === "header") total = Number(part.value.size);
    if (part.case === "chunk") {
      checksum = crc32(part.value, checksum);
      done += part.value.length;
      onProgress?.(done, total);
    }
    if (part.case === "crc32") intact = part.value === checksum;
    else if (part.value) yield part.value;
  }
  if (!intact) {
    const message = "the bytes changed on the way; download them again";
    throw new OutboardError("CHECKSUM_MISMATCH", message, { code: status.DATA_LOSS });
  }
}

function* split(data: Uint8Array): Generator<Uint8Array> {
  for (let start = 0; start < data.length; start += PROTOCOL.chunkBytes) {
    yield data.subarray(start, start + PROTOCOL.chunkBytes);
  }
}

export async function* chunksOf(parts: AsyncIterable<TransferHeader | Uint8Array>) {
  for await (const part of parts) if (part instanceof Uint8Array) yield part;
}
