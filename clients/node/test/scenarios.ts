// Node's column of the table in tests/languages/scenarios, whose program.py has the protocol.

import { existsSync } from "node:fs";
import { readFile } from "node:fs/promises";
import { createInterface } from "node:readline";
import {
  adamW,
  type Classification,
  connect,
  type NdArray,
  OutboardError,
  scope,
  sgd,
  tensor,
} from "outboard";

type Setup = Record<
  "pytorch" | "tensorflow" | "tflite" | "caffe" | "files" | "out" | "name",
  string
>;

const X = [
  [0.5, -1, 2, 0.25],
  [1.5, 0, -0.75, 1],
  [-2, 0.5, 1, -0.5],
];
const Y = [0, 2, 1];
const CE = { loss: "cross_entropy" };
const TEXTS = ["Where is my refund?", "the parcel is late, très late"];

const lines = createInterface({ input: process.stdin })[Symbol.asyncIterator]();

async function ask(action: string, pid = 0): Promise<void> {
  console.log(JSON.stringify({ ask: action, pid }));
  await lines.next();
}

const flat = (array: NdArray) => [array.toArray<unknown>()].flat(9);
const only = (outputs: Record<string, NdArray>) => Object.values(outputs).flatMap(flat);
const answers = (all: Classification[]) => all.map((each) => [each.label, each.score, each.scores]);
const times = <T>(count: number, items: T[]) => Array.from({ length: count }, () => items).flat();

function reason(call: Promise<unknown>): Promise<string> {
  const explain = (error: unknown) => (error instanceof OutboardError ? error.reason : `${error}`);
  return call.then(() => "", explain);
}

const scenarios: Record<string, (s: Setup) => Promise<unknown>> = {
  async pytorch_model(s) {
    await using worker = connect(s.pytorch);
    const { pytorch } = await worker.openLease();
    const model = await pytorch.load(`${s.files}/net.bundle`);
    await model.save(`${s.out}/copy.bundle`);
    return {
      inputs: model.inputs.map(({ name, dtype, shape }) => [name, dtype, shape]),
      output: only(await model.run(X)),
      saved: only(await (await pytorch.load(`${s.out}/copy.bundle`)).run(X)),
      published: only(await (await model.publish(s.name)).run(X)),
      misnamed: await reason(model.save(`${s.out}/copy.csv`)),
    };
  },

  async tensorflow_model(s) {
    await using worker = connect(s.tensorflow);
    const { tensorflow } = await worker.openLease();
    const model = await tensorflow.load(`${s.files}/net.onnx`);
    await model.save(`${s.out}/folder`);
    return {
      output: only(await model.run(X)),
      saved: only(await (await tensorflow.load(`${s.out}/folder`)).run(X)),
      published: only(await (await model.publish(s.name)).run(X)),
    };
  },

  async tflite_model(s) {
    await using worker = connect(s.tflite);
    const model = await (await worker.openLease()).tflite.load(`${s.files}/net.tflite`);
    const served = await model.publish(s.name);
    const origin = (await worker.listModels(s.name)).models[0]?.versions[0]?.provenance;
    return {
      output: only(await model.run(X)),
      published: only(await served.run(X)),
      provenance: [origin?.source, origin?.author],
    };
  },

  async caffe_net(s) {
    await using worker = connect(s.caffe);
    const { caffe } = await worker.openLease();
    const net = await caffe.load(`${s.files}/net.prototxt`, `${s.files}/net.caffemodel`);
    const edited = await net.edit({ eps: 0.5 }, { layers: "norm" });
    const saved = [`${s.out}/copy.prototxt`, `${s.out}/copy.caffemodel`] as const;
    await edited.save(...saved);
    return {
      layers: net.layers.map(({ name, type }) => [name, type]),
      eps: (await edited.batchNorms()).norm?.eps,
      output: only(await net.run(X)),
      saved: only(await (await caffe.load(...saved)).run(X)),
      published: only(await (await net.publish(s.name)).run(X)),
      from_files: only(await (await worker.publish(s.name, saved[0])).run(X)),
    };
  },

  async plain_numbers(s) {
    await using worker = connect(s.pytorch);
    const model = await (await worker.openLease()).pytorch.load(`${s.files}/lookup.bundle`);
    const served = await model.publish(s.name);
    return {
      leased: only(await model.run([[2, 0]])),
      published: only(await served.run([[2, 0]])),
      fraction: [await reason(model.run([[2.5, 0]])), await reason(served.run([[2.5, 0]]))],
      booleans: only(await served.run([[true, false]])),
      ragged: await reason(served.run([[2, 0], [1]])),
    };
  },

  async conversions(s) {
    await using pytorchWorker = connect(s.pytorch);
    await using tensorflowWorker = connect(s.tensorflow);
    await using tfliteWorker = connect(s.tflite);
    await using caffeWorker = connect(s.caffe);
    const { pytorch } = await pytorchWorker.openLease();
    await (await pytorch.load(`${s.files}/split.onnx`)).toOnnx(`${s.out}/torch.onnx`);
    const { tensorflow } = await tensorflowWorker.openLease();
    const model = await tensorflow.load(`${s.files}/split.onnx`);
    const variables = await (await tensorflow.load(`${s.files}/other.onnx`)).readVariables();
    await model.assignVariables(variables);
    await model.toTflite(`${s.out}/other.tflite`, { inputShapes: { input: [3, 4] } });
    const { tflite } = await tfliteWorker.openLease();
    const { caffe } = await caffeWorker.openLease();
    const net = await caffe.load(`${s.files}/net.prototxt`, `${s.files}/net.caffemodel`);
    const folded = await (await net.deploy()).foldBatchNorm();
    await folded.toOnnx(`${s.out}/caffe.onnx`);
    return {
      torch: only(await (await pytorch.load(`${s.out}/torch.onnx`)).run(X)),
      variables: Object.keys(variables).length,
      assigned: only(await model.run(X, { signature: model.defaultSignature })),
      tflite: only(await (await tflite.load(`${s.out}/other.tflite`)).run(X)),
      folded: [folded.layers.length, only(await folded.run(X))],
      written: existsSync(`${s.out}/caffe.onnx`),
    };
  },

  async protected_files(s) {
    await using worker = connect(s.pytorch);
    await using caffeWorker = connect(s.caffe);
    const { pytorch } = await worker.openLease();
    const model = await pytorch.load(`${s.files}/net.bundle`);
    const optimizer = await pytorch.optimizer(model, sgd({ lr: 0.1 }));
    const reasons = [
      await reason(model.save(`${s.out}/model`)),
      await reason(model.save(`${s.out}/model`)),
      await reason(optimizer.saveCheckpoint(`${s.out}/run.pt`)),
      await reason(optimizer.saveCheckpoint(`${s.out}/run.pt`)),
      await reason(model.toOnnx(`${s.out}/exported`)),
      await reason(model.saveWeights(`${s.out}/model`)),
      await reason(optimizer.saveCheckpoint(`${s.out}/model`)),
      await reason(model.save(`${s.out}/exported`)),
    ];
    const { caffe } = await caffeWorker.openLease();
    const net = await caffe.load(`${s.files}/net.prototxt`, `${s.files}/net.caffemodel`);
    const failure = await reason(net.save(`${s.out}/none/net.prototxt`, `${s.out}/net.caffemodel`));
    return { reasons, net: [failure !== "", existsSync(`${s.out}/net.caffemodel`)] };
  },

  async fit(s) {
    await using worker = connect(s.pytorch);
    const { pytorch } = await worker.openLease();
    const model = await pytorch.load(`${s.files}/net.bundle`);
    const optimizer = await pytorch.optimizer(model, adamW({ lr: 0.01, betas: [0.8, 0.9] }));
    await pytorch.seed(7);
    const [first] = await optimizer.fit(times(15, X), times(15, Y), CE);
    await optimizer.saveCheckpoint(`${s.out}/run.ckpt`);
    const options = { ...CE, epochs: 2, batchSize: 0, shuffle: false, validation: [X, Y] as const };
    const later = await optimizer.fit(times(15, X), times(15, Y), options);
    const trained = await model.evaluate(X, Y, CE);
    await optimizer.loadCheckpoint(`${s.out}/run.ckpt`);
    return {
      first: [first?.batches, first?.loss],
      later: later.map((each) => [each.batches, each.loss, each.validation?.loss]),
      trained: [trained.loss, trained.accuracy],
      restored: [(await optimizer.state()).steps, (await model.evaluate(X, Y, CE)).loss],
    };
  },

  async optimizer_options(s) {
    await using worker = connect(s.pytorch);
    const { pytorch } = await worker.openLease();
    const model = await pytorch.load(`${s.files}/net.bundle`);
    const optimizer = await pytorch.optimizer(model, sgd({ lr: 0.1, momentum: 0.9 }));
    const steps: number[][] = [];
    const step = async () =>
      steps.push([await optimizer.getLr(), (await optimizer.trainStep(X, Y, CE)).loss]);
    await step();
    const options = await optimizer.options();
    const clone = options.clone();
    clone.setLr(0.05);
    clone.nesterov = true;
    await step();
    await optimizer.setOptions(clone);
    await step();
    await optimizer.setLr(0.01);
    await step();
    await step();
    return { steps, options: [options.getLr(), clone.getLr(), clone.momentum] };
  },

  async stash_guard(s) {
    await using worker = connect(s.pytorch);
    const { pytorch } = await worker.openLease();
    const model = await pytorch.load(`${s.files}/net.bundle`);
    const result = { stashed: "", stacks: [] as string[][], ops: [""] };
    const look = async () => result.stacks.push((await pytorch.modes()).map(({ kind }) => kind));
    {
      await using _flops = await pytorch.mode("flops");
      await using trace = await pytorch.mode("trace");
      await model.run(X);
      {
        await using guard = await pytorch.stashMode();
        result.stashed = guard.mode.kind;
        await look();
        await model.run(X);
      }
      await look();
      result.ops = (await trace.report()).ops.map(({ name }) => name);
    }
    await look();
    return result;
  },

  async closed_fake_mode(s) {
    await using worker = connect(s.pytorch);
    const { pytorch } = await worker.openLease();
    const model = await pytorch.load(`${s.files}/net.bundle`);
    const optimizer = await pytorch.optimizer(model, sgd({ lr: 0.1 }));
    const fake = await pytorch.mode("fake");
    const dry = await optimizer.trainStep(X, Y, CE);
    await fake.release();
    const first = await optimizer.trainStep(X, Y, CE);
    await scope(() => pytorch.mode("fake"));
    const second = await optimizer.trainStep(X, Y, CE);
    return { updated: [dry.updated, first.updated], losses: [first.loss, second.loss] };
  },

  async streams_and_events(s) {
    await using worker = connect(s.tensorflow);
    const { tensorflow } = await worker.openLease();
    const devices = await tensorflow.configure({ cpus: 2 });
    const [first, second] = [await tensorflow.stream("CPU:0"), await tensorflow.stream("CPU:1")];
    const x = await tensorflow.context("CPU:0").upload(tensor(Float32Array.from(X.flat()), [3, 4]));
    const [product] = await first.op("MatMul", [x, x], { transpose_b: true });
    const multiplied = await first.record("multiplied");
    await second.waitFor(multiplied);
    const [pending] = await second.op("Softmax", [await second.copy(product, "CPU:1")]);
    const event = await second.record("done");
    await event.wait();
    const watched = [];
    for await (const { label } of tensorflow.watch()) watched.push(label);
    return {
      devices: devices.map(({ name, gpuId }) => [name, gpuId]),
      done: (await event.query()).done,
      later: (await event.secondsSince(multiplied)) > 0,
      watched,
      softmax: flat(await pending.download()),
    };
  },

  async node_subsets(s) {
    await using worker = connect(s.tflite);
    const { tflite } = await worker.openLease();
    const model = await tflite.load(`${s.files}/net.tflite`);
    const plan = await model.partition({ ops: ["FULLY_CONNECTED"] });
    await (await plan.split()).save(`${s.out}/pieces`);
    const pieces = await tflite.loadPieces(`${s.out}/pieces`);
    return {
      subsets: plan.subsets.map((each) => [
        each.type === "partition",
        each.nodes,
        each.inputTensors,
        each.outputTensors,
      ]),
      on_cpu: (await plan.explain()).cpuNodes.map(({ op }) => op),
      pieces: pieces.pieces.length,
      cut: (await model.split({ at: plan.subsets[0]?.outputTensors })).pieces.length,
      output: only(await pieces.run(X)),
    };
  },

  async caffe_message(s) {
    await using worker = connect(s.caffe);
    const { caffe } = await worker.openLease();
    const text = "use_global_stats: true moving_average_fraction: 0.9";
    const original = await caffe.message("BatchNormParameter", text);
    const edited = original.copy();
    await edited.set({ eps: 0.001 });
    await edited.clear("moving_average_fraction");
    const state = await edited.read();
    await original.swap(edited, "eps");
    await edited.mergeFrom("moving_average_fraction: 0.5");
    return {
      fields: state.fields.map(({ name, present, value }) => [name, present, value]),
      byte_size: state.byteSize,
      original: (await original.serialize("text")).toString(),
      edited: (await edited.serialize()).toString("hex"),
    };
  },

  async versions(s) {
    await using worker = connect(s.tflite);
    const publish = async (file: string) =>
      (await worker.publish(s.name, `${s.files}/${file}`)).version;
    const served = worker.published(s.name);
    const list = async () => {
      const [listed] = (await worker.listModels(s.name)).models;
      return [listed?.liveVersion, listed?.versions.map(({ version }) => version)];
    };
    return {
      numbers: [await publish("net.tflite"), await publish("other.tflite")],
      newest: only(await served.run(X)),
      rolled_back: await served.rollback(),
      live: only(await served.run(X)),
      named: only(await worker.published(s.name, 2).run(X)),
      listed: await list(),
      removed: await served.remove(),
      gone: await reason(served.run(X)),
    };
  },

  async sequence(s) {
    await using worker = connect(s.pytorch);
    const step = async (sequenceStart: boolean, sequenceEnd: boolean) =>
      only(
        await worker.published("sum").run([1], { sequenceId: s.name, sequenceStart, sequenceEnd }),
      );
    return [
      await step(true, false),
      await step(false, false),
      await step(false, true),
      await step(true, true),
    ];
  },

  async replica_dies(s) {
    await using worker = connect(s.tflite);
    const outputs = [];
    while (outputs.length < 8) outputs.push(only(await worker.published("net").run(X)));
    await ask("check that both answered");
    await ask("kill one");
    while (outputs.length < 16) outputs.push(only(await worker.published("net").run(X)));
    return outputs;
  },

  async tasks(s) {
    await using worker = connect(s.pytorch);
    const embedder = await worker.publish(s.name, `${s.files}/embedder`, { engine: "eager" });
    const pictures = ["cat/0.png", "dog/0.png"].map((each) => readFile(`${s.files}/pets/${each}`));
    const result = {
      embed: (await embedder.embed(TEXTS)).flat(),
      classify: answers(await worker.published("classifier").classify(TEXTS)),
      rerank: await worker.published("reranker").rerank("my refund", TEXTS),
      pictures: answers(await worker.published("pictures").classify(await Promise.all(pictures))),
      wrong_task: await reason(embedder.classify(TEXTS)),
      no_table: await reason(embedder.run({ text: ["a", null] })),
    };
    await embedder.remove();
    return result;
  },

  async hub(s) {
    await using worker = connect(s.pytorch);
    const reports: boolean[] = [];
    const onProgress = (done: number, total: number) => reports.push(done === total);
    const data = await worker.pytorch.dataset(`${s.files}/tickets.csv`, {
      text: "body",
      label: "team",
    });
    const { pytorch } = await worker.openLease();
    const cached = only(await (await pytorch.load(`${s.files}/cached`)).run(TEXTS));
    const loaded = only(
      await (await pytorch.load(`hf:loaded/${s.name}`, { onProgress })).run(TEXTS),
    );
    const first = reports.splice(0).at(-1);
    const options = { model: `hf:tuned/${s.name}`, task: "text-classification", data, onProgress };
    await (await worker.pytorch.submit(s.name, options)).cancel();
    return { cached, loaded, reported: [first, reports.at(-1)] };
  },

  async picture_data_set(s) {
    await using worker = connect(s.pytorch);
    const reports: boolean[] = [];
    const onProgress = (done: number, total: number) => reports.push(done === total);
    const send = () => worker.pytorch.dataset(`${s.files}/pets`, { onProgress });
    const data = await send();
    const sent = reports.splice(0).at(-1);
    const same = (await send()).id === data.id;
    await data.delete();
    const deleted = await reason(worker.pytorch.storedDataset(data.id));
    const { id, rows, classes } = data;
    return { id, rows, classes, sent, same, sent_again: reports.length > 0, deleted };
  },

  async table_job(s) {
    await using worker = connect(s.pytorch);
    const { pytorch } = worker;
    const data = await pytorch.dataset(`${s.files}/churn.csv`, { label: "churned" });
    const recipe = { epochs: 2, batchSize: 8, validation: 0.25, seed: 1, threads: 1 };
    const options = { ...recipe, data, optimizer: adamW({ lr: 0.01 }), publish: s.name };
    await pytorch.submit(s.name, options);
    const status = await pytorch.job(s.name).wait();
    await (await pytorch.submit(s.name, options)).save(`${s.out}/tuned.bundle`);
    const rows = { age: [25, null, 60], plan: ["gold", "basic", null] };
    const saved = await (await worker.openLease()).pytorch.load(`${s.out}/tuned.bundle`);
    return {
      status: [status.state, status.step, status.publishedVersion],
      losses: status.history.map(({ loss }) => loss),
      accuracy: status.validation?.accuracy,
      listed: (await pytorch.jobs(s.name)).map(({ name }) => name).join() === s.name,
      another: await reason(pytorch.submit(s.name, { data, epochs: 3 })),
      published: answers(await worker.published(s.name).classify(rows)),
      no_plan: answers(await worker.published(s.name).classify([{ age: 1, plan: null }])),
      misnamed: await reason(pytorch.job(s.name).save(`${s.out}/tuned.safetensors`)),
      saved: flat((await saved.run(rows)).scores as NdArray),
    };
  },

  async stopped_job(s) {
    await using worker = connect(s.pytorch);
    const data = await worker.pytorch.dataset(`${s.files}/arrays.npz`);
    const options = { model: `${s.files}/net.bundle`, optimizer: sgd({ lr: 0.1 }), epochs: 1e7 };
    const job = await worker.pytorch.submit(s.name, { data, ...options, ...CE });
    let cutAt = 0;
    for await (const { step } of job.watch()) {
      if (!cutAt && step) {
        cutAt = step;
        await ask("cut the connections");
      } else if (cutAt && step > cutAt) await job.stop();
    }
    const { state, stopped } = await job.wait();
    await job.delete();
    return { status: [state, stopped], deleted: await reason(job.status()) };
  },

  async interrupted_watch(s) {
    await using worker = connect(s.pytorch);
    const states = [];
    for await (const { state } of worker.pytorch.job(s.name).watch()) states.push(state);
    return states;
  },

  async restart(s) {
    await using worker = connect(s.tflite);
    const load = async () => (await worker.openLease()).tflite.load(`${s.files}/net.tflite`);
    const model = await load();
    const served = await model.publish(s.name);
    await ask("restart");
    return {
      published: only(await served.run(X)),
      old_lease: await reason(model.run(X)),
      new_lease: only(await (await load()).run(X)),
    };
  },

  async lost_reply(s) {
    await using worker = connect(s.pytorch);
    const { pytorch } = await worker.openLease();
    const model = await pytorch.load(`${s.files}/net.bundle`);
    const optimizer = await pytorch.optimizer(model, sgd({ lr: 0.1 }));
    await ask("lose a reply");
    const { loss } = await optimizer.trainStep(X, Y, CE);
    await ask("lose a reply");
    const { version } = await model.publish(s.name);
    return { loss, steps: (await optimizer.state()).steps, version };
  },

  async timed_out_call(s) {
    await using worker = connect(s.tflite);
    const lease = await worker.openLease();
    const { leasePid } = await lease.info();
    await ask("freeze", leasePid);
    const failure = await reason(lease.tflite.load(`${s.files}/net.tflite`, { timeoutMs: 300 }));
    await ask("thaw", leasePid);
    return { reason: failure, handles: (await lease.memory()).liveHandles };
  },

  async long_call(s) {
    await using worker = connect(s.tflite, { retryForMs: 0 });
    const lease = await worker.openLease();
    const model = await lease.tflite.load(`${s.files}/net.tflite`);
    await ask("freeze for a while", (await lease.info()).leasePid);
    return only(await model.run(X));
  },
};

for (let line = await lines.next(); !line.done; line = await lines.next()) {
  const { scenario, ...setup } = JSON.parse(line.value);
  try {
    if (!scenarios[scenario]) throw new Error("there is no such scenario");
    console.log(JSON.stringify({ result: await scenarios[scenario](setup) }));
  } catch (error) {
    console.log(JSON.stringify({ error: (error as Error).stack }));
  }
}
