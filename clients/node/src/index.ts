/** Calls Outboard's workers: PyTorch, TensorFlow, TFLite and Caffe over gRPC. */

export type { Client } from "./client.js";
export type { CallOptions } from "./connection.js";
export type { Options, Tls } from "./endpoint.js";
export { LeaseLostError, OutboardError } from "./errors.js";
export { DataType, type Tensor } from "./gen/outboard/v1/tensor_pb.js";
export type { Lease, LeaseOptions } from "./lease.js";
export type { Reason } from "./reasons.js";
export { type Resource, type Scope, scope } from "./resource.js";
export { booleans, elements, named, strings, tensor } from "./tensor.js";
export { connect, type Worker } from "./worker.js";
