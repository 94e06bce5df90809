import { create } from "@bufbuild/protobuf";
import { type Handle, HandleSchema } from "../gen/outboard/v1/handle_pb.js";

export function handleOf(id: bigint): Handle {
  return create(HandleSchema, { target: { case: "id", value: id } });
}

/** Zero for a handle that is absent. */
export function idOf(handle: Handle | undefined): bigint {
  return handle?.target.case === "id" ? handle.target.value : 0n;
}
