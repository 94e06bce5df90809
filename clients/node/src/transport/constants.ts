import { create } from "@bufbuild/protobuf";
import {
  ClientPolicySchema,
  FileNamesSchema,
  ProtocolSchema,
} from "../gen/outboard/v1/constants_pb.js";

export const PROTOCOL = create(ProtocolSchema);
export const POLICY = create(ClientPolicySchema);
export const FILE_NAMES = create(FileNamesSchema);
