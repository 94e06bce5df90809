/** Calls Outboard's workers: PyTorch, TensorFlow, TFLite and Caffe over gRPC. */

export { type DType, type Inputs, NdArray, type Nested, type TensorLike } from "./arrays.js";
export type { Caffe, NetLike, NetOptions, Solver } from "./caffe/caffe.js";
export type {
  CaffeMessage,
  EditOptions,
  FieldValues,
  Format,
  MessageLike,
} from "./caffe/message.js";
export type { BatchNorm, CaffeLayer, Net, NetExportOptions, Problem } from "./caffe/net.js";
export type { Cell, Columns } from "./columns.js";
export { LeaseLostError, OutboardError } from "./errors.js";
export type { FileSource } from "./files.js";
export { DataType, type Tensor } from "./gen/outboard/v1/tensor_pb.js";
export type { Device, Lease, LeaseOptions, MemoryStats } from "./lease.js";
export type {
  Classification,
  ModelSettings,
  Published,
  PublishedInfo,
  PublishOptions,
  RunOptions,
} from "./published.js";
export type { DataSet, DataSetOptions } from "./pytorch/dataset.js";
export type { Job, JobStatus } from "./pytorch/job.js";
export type {
  EvaluateOptions,
  Metrics,
  ModelOptions,
  PyTorchModel,
  Spec,
  WeightsOptions,
} from "./pytorch/model.js";
export type { Mode, ModeKind, ModeReport, StashGuard } from "./pytorch/modes.js";
export type {
  FitOptions,
  FitReport,
  Optimizer,
  OptimizerState,
  StepOptions,
  StepResult,
} from "./pytorch/optimizer.js";
export {
  adadelta,
  adafactor,
  adagrad,
  adam,
  adamax,
  adamW,
  asgd,
  type Loss,
  lbfgs,
  muon,
  nAdam,
  type OptimizerArguments,
  type OptimizerKind,
  type OptimizerOptions,
  type Recipe,
  rAdam,
  rmsProp,
  rprop,
  sgd,
  sparseAdam,
} from "./pytorch/options.js";
export type { Layer, PyTorch, PyTorchLoadOptions } from "./pytorch/pytorch.js";
export type { JobOptions, Training } from "./pytorch/training.js";
export type { Reason } from "./reasons.js";
export type { ResidentTensor, ViewOptions } from "./resident.js";
export { type Resource, type Scope, scope } from "./resource.js";
export { booleans, elements, named, strings, tensor } from "./tensor.js";
export type {
  InputShapes,
  SignatureOptions,
  TensorFlowModel,
  TfLiteConversionOptions,
} from "./tensorflow/model.js";
export type {
  DeviceContext,
  DeviceTensor,
  EventStatus,
  Pending,
  Stream,
  StreamEvent,
} from "./tensorflow/streams.js";
export type { TensorFlow, TensorFlowLoadOptions, WatchOptions } from "./tensorflow/tensorflow.js";
export type {
  NodeSubset,
  PartitionOptions,
  Pieces,
  Plan,
  TfLiteModel,
  TfLiteRunOptions,
} from "./tflite/model.js";
export type { TfLite, TfLiteLoadOptions } from "./tflite/tflite.js";
export type { Client } from "./transport/client.js";
export type { CallOptions, TransferOptions } from "./transport/connection.js";
export type { Options, Tls } from "./transport/endpoint.js";
export type { Verification, VerifyOptions } from "./verification.js";
export { connect, type Worker } from "./worker.js";
