import { create, type DescMessage, isMessage, type MessageInitShape } from "@bufbuild/protobuf";
import type { Handle } from "../gen/outboard/v1/handle_pb.js";
import { TensorSchema } from "../gen/outboard/v1/tensor_pb.js";
import { FileSchema } from "../gen/outboard/v1/transfer_pb.js";
import { PROTOCOL } from "./constants.js";
import { idOf } from "./handles.js";
import { isContainer } from "./snapshot.js";
import type { Transfer } from "./transfer.js";

/** Uploads the tensors and files that do not fit in a request. */
export class Spill {
  /** To release after the call. */
  readonly uploads: bigint[] = [];
  readonly #transfer: Transfer;

  constructor(transfer: Transfer) {
    this.#transfer = transfer;
  }

  /** Changes the request, which is a snapshot, to name uploads in place of what does not fit. */
  async apply<D extends DescMessage>(schema: D, request: MessageInitShape<D>) {
    const slim = create(schema, request);
    let left = PROTOCOL.inlineBytes;
    const fits = ({ length }: Uint8Array) => {
      if (length > left) return false;
      left -= length;
      return true;
    };
    for (const part of objectsIn(slim)) {
      if (isMessage(part, TensorSchema) && !fits(part.data)) {
        part.handle = this.#own(await this.#transfer.uploadTensor(part));
        part.data = new Uint8Array();
      } else if (
        isMessage(part, FileSchema) &&
        part.source.case === "content" &&
        !fits(part.source.value)
      ) {
        const value = this.#own(await this.#transfer.uploadContent(part.source.value));
        part.source = { case: "handle", value };
      }
    }
    return slim;
  }

  #own(upload: Handle): Handle {
    this.uploads.push(idOf(upload));
    return upload;
  }
}

function* objectsIn(value: object): Generator<object> {
  yield value;
  for (const each of Object.values(value)) if (isContainer(each)) yield* objectsIn(each);
}
