// A job for each worker. OUTBOARD_PYTORCH and its like give their addresses, and the argument is a
// .tflite file.

import { clone, fromBinary, isFieldSet, toBinary } from "@bufbuild/protobuf";
import { connect, elements, type Lease, type Resource, scope, tensor, type Worker } from "outboard";
import { Format, MessageService } from "outboard/caffe/v1/messages";
import { BatchNormParameterSchema } from "outboard/caffe/v1/schema";
import { DispatchModeService, ModeKind } from "outboard/pytorch/v1/modes";
import { SgdOptionsSchema } from "outboard/pytorch/v1/optimizers";
import { PyTorchService } from "outboard/pytorch/v1/pytorch";
import { TrainingService } from "outboard/pytorch/v1/training";
import { DeviceContextService } from "outboard/tensorflow/v1/devices";
import { StreamService } from "outboard/tensorflow/v1/streams";
import { PartitionService } from "outboard/tflite/v1/partition";
import { DeviceService } from "outboard/v1/device";

const x = tensor(Float32Array.of(0.5, -1, 2, 0.25, 1.5, 0, -0.75, 1, -2, 0.5, 1, -0.5), [3, 4]);
const y = tensor(BigInt64Array.of(0n, 2n, 1n));

const print = (...words: unknown[]) => console.log(words.flat().join(" "));

async function build(lease: Lease): Promise<Resource> {
  const torch = lease.client(PyTorchService);
  await torch.seed({ seed: 7n });
  const { info } = await torch.buildModel({
    inputShape: [4n],
    layers: [
      { kind: { case: "linear", value: { outFeatures: 8 } } },
      { kind: { case: "activation", value: { name: "relu" } } },
      { kind: { case: "linear", value: { outFeatures: 3 } } },
    ],
  });
  return lease.own(info?.model);
}

async function train(lease: Lease, model: Resource): Promise<void> {
  const training = lease.client(TrainingService);
  const created = await training.createOptimizer({
    model: model.handle,
    options: { kind: { case: "sgd", value: { lr: 0.1, momentum: 0.9 } } },
  });
  const optimizer = lease.own(created.optimizer).handle;
  const inputs = [(await lease.upload(x)).tensor];
  const group = async () => (await training.getOptimizerState({ optimizer })).groups[0];
  const twoSteps = async () => {
    for (let i = 0; i < 2; i++) {
      const lr = (await group())?.lr;
      const step = { optimizer, inputs, target: y, loss: { name: "cross_entropy" } };
      print("step", lr, (await training.trainStep(step)).loss);
    }
  };
  await twoSteps();

  const options = (await group())?.options?.kind;
  if (options?.case !== "sgd") throw new Error("the optimizer is not SGD");
  const copy = Object.assign(clone(SgdOptionsSchema, options.value), { lr: 0.05, nesterov: true });
  print("clone", copy.lr, copy.momentum);
  await twoSteps(); // The clone has no effect until it is assigned.
  await training.assignOptions({ optimizer, options: { kind: { case: "sgd", value: copy } } });
  await twoSteps();

  await training.setLearningRate({ optimizer, lr: 0.01 });
  await twoSteps();
}

async function stashMode(lease: Lease, model: Resource): Promise<void> {
  const modes = lease.client(DispatchModeService);
  const run = () => lease.client(PyTorchService).runModel({ model: model.handle, inputs: [x] });
  await using trace = lease.own((await modes.pushMode({ kind: ModeKind.TRACE })).mode?.handle);
  await run();
  {
    const stash = await modes.stashModes({});
    await using _guard = lease.own(stash.guard);
    print(
      "stashed",
      stash.modes.map(({ kind }) => `MODE_KIND_${ModeKind[kind]}`),
    );
    await run(); // The trace does not see this one.
  }
  const output = await lease.fetch((await run()).outputs[0]);
  await modes.popMode({});
  print("output", ...elements(output, Float32Array));

  const { report } = await modes.getModeReport({ mode: trace.handle });
  print(
    "traced",
    report?.ops.map((op) => op.name),
  );
}

async function waitForEvent(lease: Lease): Promise<void> {
  const { devices } = await lease.client(DeviceService).listDevices({});
  for (const device of devices) print("device", device.name, device.gpuId);

  const streams = lease.client(StreamService);
  const stream = lease.own((await streams.createStream({ device: "CPU:0" })).stream).handle;
  const op = { name: "Softmax", inputs: [x], stream };
  const [pending] = (await lease.client(DeviceContextService).callOp(op)).outputs;
  const event = lease.own((await streams.recordEvent({ stream })).event).handle;

  print("event", (await streams.waitEvent({ event, timeout: { seconds: 60n } })).done);
  print("softmax", ...elements(await lease.fetch(pending), Float32Array));
}

async function partition(lease: Lease, path: string): Promise<void> {
  await using stored = await lease.uploadFile(path);
  const { plan } = await lease.client(PartitionService).partition({
    question: { source: { case: "file", value: stored.file }, support: { delegate: "xnnpack" } },
  });
  for (const subset of plan?.subsets ?? []) {
    print("subset", subset.type, "nodes", subset.nodes);
    print("inputs", subset.inputTensors, "outputs", subset.outputTensors);
  }
}

/** Needs no lease. */
async function editBatchNorm(caffe: Worker): Promise<void> {
  const text = "use_global_stats: true moving_average_fraction: 0.9";
  const { message: edited } = await caffe.client(MessageService).editMessage({
    message: { type: "BatchNormParameter", content: { case: "text", value: text } },
    edits: [
      { change: { case: "assign", value: { path: "eps", value: "0.001" } } },
      { change: { case: "clear", value: { paths: ["moving_average_fraction"] } } },
    ],
    format: Format.BINARY,
  });
  if (edited?.content.case !== "binary") throw new Error("the message is not binary");

  const message = fromBinary(BatchNormParameterSchema, edited.content.value);
  const { eps, movingAverageFraction } = BatchNormParameterSchema.field;
  print("eps", isFieldSet(message, eps), message.eps);
  print("fraction", isFieldSet(message, movingAverageFraction), message.movingAverageFraction);
  print("bytes", toBinary(BatchNormParameterSchema, message).length);
}

await using pytorch = connect(process.env.OUTBOARD_PYTORCH ?? "");
await using tensorflow = connect(process.env.OUTBOARD_TENSORFLOW ?? "");
await using tflite = connect(process.env.OUTBOARD_TFLITE ?? "");
await using caffe = connect(process.env.OUTBOARD_CAFFE ?? "");

const torch = await pytorch.openLease();
const model = await build(torch);
await scope(() => train(torch, model));
await stashMode(torch, model);
await scope(async () => waitForEvent(await tensorflow.openLease()));
await partition(await tflite.openLease(), process.argv[2] ?? "");
await editBatchNorm(caffe);
