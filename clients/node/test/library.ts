// What is particular to the Node library, or has no scenario. tests/languages/test_node.py runs it.

import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { existsSync } from "node:fs";
import { mkdir, readdir, readFile, writeFile } from "node:fs/promises";
import { test } from "node:test";
import {
  adam,
  connect,
  type Lease,
  type NdArray,
  type Reason,
  sgd,
  tensor,
  type Worker,
} from "outboard";

const { FILES } = process.env;
const X = [
  [0.5, -1, 2, 0.25],
  [1.5, 0, -0.75, 1],
  [-2, 0.5, 1, -0.5],
];
const Y = [0, 2, 1];
const loss = "cross_entropy";

function on(kind: string, name: string, body: (lease: Lease, worker: Worker) => Promise<void>) {
  test(name, async () => {
    await using worker = connect(process.env[`OUTBOARD_${kind.toUpperCase()}`] as string);
    await body(await worker.openLease(), worker);
  });
}

const fails = (call: Promise<unknown>, message: RegExp, reason: Reason = "INVALID_ARGUMENT") =>
  assert.rejects(call, { reason, message });
const only = (outputs: Record<string, NdArray>) => Object.values(outputs)[0] as NdArray;

on("tflite", "arrays of every form come back as they went", async (lease) => {
  const back = async (value: Parameters<Lease["tensor"]>[0]) =>
    (await lease.tensor(value)).download();
  for (const value of [
    1.5,
    [],
    [[], []],
    X,
    [[true], [false]],
    ["é", ""],
    [2n ** 60n, -(2n ** 60n)],
    [2n ** 63n],
  ]) {
    assert.deepEqual((await back(value)).toArray(), value);
  }
  const rows = await back([Float32Array.of(1, 2), Float32Array.of(3, 4)]);
  assert.equal(JSON.stringify(await back(rows)), "[[1,2],[3,4]]");
  assert.deepEqual((await back(tensor(Int16Array.of(1, -2), [2, 1]))).data, Int16Array.of(1, -2));
  for (const dtype of ["float16", "bfloat16"] as const) {
    const half = await lease.zeros([4], dtype);
    await half.copyFrom([-1.5, 2 ** -20, Infinity, Number.NaN]);
    assert.deepEqual((await half.download()).data, Float32Array.of(-1.5, 2 ** -20, Infinity, NaN));
  }
  await fails(back([[1], 2]), /ragged/);
  await fails(back([1, [2]]), /all numbers/);
  await fails(back([1, "2"]), /all numbers/);
  await fails(back([2n ** 64n]), /64 bits/);
  await fails((await lease.zeros([1], "uint8")).fill(256), /cannot hold/);
});

on("tflite", "a view shares its tensor's memory", async (lease) => {
  const whole = await lease.tensor(Int32Array.of(1, 2, 3, 4));
  await (await whole.view({ position: 1, limit: 3, shape: [2, 1] })).zero();
  assert.deepEqual(await whole.compare([1, 0, 0, 5]), {
    equal: false,
    order: -1,
    firstDifference: 3,
  });
});

on("pytorch", "a wrong option is refused by name", async ({ pytorch }, worker) => {
  const model = await pytorch.load(`${FILES}/net.bundle`);
  const optimizer = await pytorch.optimizer(model, sgd());
  // @ts-expect-error
  await fails(optimizer.fit(X, Y, { loss, batch_size: 2 }), /"batch_size"/);
  // @ts-expect-error
  await fails(pytorch.optimizer(model, sgd({ betas: [1, 2] })), /"betas"/);
  // @ts-expect-error
  await fails(model.publish("x", { instance: 2 }), /"instance"/);
  // @ts-expect-error
  await fails(worker.published("x").run(X, { timeout: 5 }), /"timeout"/);
  // @ts-expect-error
  await fails(worker.pytorch.submit("x", { data: "0", epoch: 1 }), /"epoch"/);
  // @ts-expect-error
  await fails(worker.openLease({ ttl: 5 }), /"ttl"/);
  // @ts-expect-error
  assert.throws(() => connect("unix:/none", { timeout: 5 }), /"timeout"/);
  // @ts-expect-error
  await fails(pytorch.mode("fast"), /use trace, flops/);
  // @ts-expect-error
  await fails(optimizer.fit(X, Y, { loss, shuffle: "no" }), /shuffle/);
  await fails(optimizer.fit(X, Y, { loss, epochs: 1.5 }), /epochs/);
});

on("pytorch", "groups, schedules and options are plain values", async ({ pytorch }) => {
  const model = await pytorch.build(4, [{ linear: { outFeatures: 3 } }]);
  const optimizer = await pytorch.optimizer(model, adam({ lr: 1, betas: [0.5, undefined] }), {
    groups: [{ patterns: "*bias", options: adam({ lr: 2 }) }],
    scheduler: { step: { stepSize: 1, gamma: 0.5 } },
    schedulerInterval: "step",
    clipNorm: 1,
  });
  assert.ok(
    (await optimizer.trainStep(X, Y, { loss: { name: loss, weight: [1, 2, 3] } })).gradNorm,
  );
  const [first, second] = [await optimizer.options(0), await optimizer.options(1)];
  assert.deepEqual([first.lr, second.lr, second.betas], [1, 0.5, [0.5, 0.999]]);
  first.assign(adam({ eps: 1 }));
  assert.deepEqual({ ...first }, { kind: "adam", eps: 1 });
});

on("pytorch", "a step by hand is a train step", async ({ pytorch }) => {
  const [a, b] = [
    await pytorch.load(`${FILES}/net.bundle`),
    await pytorch.load(`${FILES}/other.bundle`),
  ];
  await b.loadStateDict(await a.stateDict());
  await (await pytorch.optimizer(a, sgd({ lr: 1 }))).trainStep(X, Y, { loss });
  const optimizer = await pytorch.optimizer(b, sgd({ lr: 1 }));
  await pytorch.backward(await pytorch.loss((await b.forward(X)).output ?? [], Y, loss));
  await optimizer.step(await b.gradients());
  assert.deepEqual(only(await b.run(X)).data, only(await a.run(X)).data);
});

on("pytorch", "leaving or aborting a fit stops it, and frees it", async (lease) => {
  const model = await lease.pytorch.load(`${FILES}/net.bundle`);
  const optimizer = await lease.pytorch.optimizer(model, sgd());
  for await (const { epoch } of optimizer.fitting(X, Y, { loss, epochs: 1e9 })) {
    if (epoch === 2) break;
  }
  assert.equal((await optimizer.state()).epochs, 3);
  const signal = AbortSignal.timeout(100);
  await fails(optimizer.fit(X, Y, { loss, epochs: 1e9, signal }), /ancel/, "CANCELLED");
  assert.equal((await lease.memory()).liveHandles, 2);
});

on("pytorch", "what is large goes in chunks, with progress, and leaves nothing", async (lease) => {
  const reports: number[] = [];
  const onProgress = (done: number, total: number) => reports.push(done / total);
  const wide = await lease.pytorch.build(1000, [{ linear: { outFeatures: 1200 } }]);
  await wide.save("wide.bundle", { onProgress });
  const copy = await lease.pytorch.load("wide.bundle", { onProgress });
  assert.ok(reports.length > 8 && reports.filter((share) => share === 1).length === 2);
  const rows = Array.from({ length: 700 }, (_, i) => Array(1000).fill(i / 700));
  const running = copy.run(rows);
  const expected = only(await wide.run(rows));
  assert.deepEqual(only(await running).data, expected.data);
  assert.deepEqual(expected.shape, [700, 1200]);
  const stop = () => assert.fail("enough");
  await assert.rejects(lease.pytorch.load("wide.bundle", { onProgress: stop }), /enough/);
  await assert.rejects(wide.save("half.bundle", { onProgress: stop }), /enough/);
  assert.deepEqual([existsSync("half.bundle"), (await lease.memory()).liveHandles], [false, 2]);
});

on("pytorch", "a table is classified by rows or by columns, with holes", async (_, worker) => {
  const name = randomBytes(8).toString("hex");
  const data = await worker.pytorch.dataset(await readFile(`${FILES}/churn.csv`), {
    label: "churned",
  });
  const status = await (
    await worker.pytorch.submit(name, { data, epochs: 1, publish: name })
  ).wait();
  assert.ok(status.state === "succeeded" && status.endTime instanceof Date);
  const served = worker.published(name);
  const [row] = await served.classify([{ age: 30, plan: null }]);
  const [first] = await served.classify({ age: [30, null], plan: [null, "gold"] });
  assert.ok(Math.abs((row?.score ?? 0) - (first?.score ?? 9)) < 1e-6);
  assert.deepEqual(await served.classify([]), []);
  assert.deepEqual(
    (await served.info()).inputs.map(({ name }) => name),
    ["age", "plan"],
  );
});

on("tensorflow", "a conversion is verified, and a folder is not overwritten", async (lease) => {
  const model = await lease.tensorflow.load(`${FILES}/net.onnx`, {
    inputShapes: { input: [3, 4] },
  });
  const { verification } = await model.toTflite("net.tflite", {
    quantize: "float16",
    samples: [X],
  });
  assert.ok(verification.samples === 1 && verification.difference < 0.01);
  await model.save("deep/saved");
  assert.deepEqual(await readdir("deep"), ["saved"]);
  await fails(model.save("deep/saved"), /exists/);
  const stream = await lease.tensorflow.stream();
  const start = await stream.record();
  const [pending] = Object.values(await stream.run(model, X));
  const end = await stream.record();
  await stream.synchronize();
  assert.ok((await end.secondsSince(start)) > 0);
  assert.deepEqual((await pending?.download())?.data, only(await model.run(X)).data);
});

on("tflite", "pieces replace pieces, and no other manifest", async ({ tflite }) => {
  const model = await tflite.load(await readFile(`${FILES}/net.tflite`));
  const pieces = await model.split({ segments: 2 });
  for (const path of ["pieces", "pieces", "pieces.zip"]) {
    await pieces.save(path);
    assert.deepEqual((await tflite.loadPieces(path)).manifest, pieces.manifest);
  }
  await mkdir("app");
  await writeFile("app/manifest.json", "{}");
  await fails(pieces.save("app"), /not that of pieces/);
  await fails(model.split({ segments: 2, at: [1] }), /not both/);
  const rules = { ops: [{ op: "TANH" }] };
  assert.equal((await model.partition({ rules, mode: "in_order" })).evidence, "rules");
  const graph = { nodes: [{ inputs: [0], outputs: [1] }], outputs: [1] };
  assert.equal((await tflite.partitionGraph(graph, { nodes: [0] })).partitions, 1);
});

on("caffe", "nets are saved whole or not at all, compared and translated", async ({ caffe }) => {
  const files = [`${FILES}/net.prototxt`, `${FILES}/net.caffemodel`] as const;
  const net = await caffe.load(...files, { inputShapes: { x: [5, 4] } });
  assert.deepEqual(
    [net.blobShapes.z, net.layers[1]?.definition.innerProductParam],
    [[5, 2], { numOutput: 2 }],
  );
  await assert.rejects(net.save("net.prototxt", "missing/net.caffemodel"), { code: "ENOENT" });
  assert.ok(!existsSync("net.prototxt"));
  const edited = await (await caffe.load(...files)).edit({ eps: 0.5 }, { layerTypes: "BatchNorm" });
  assert.deepEqual(
    (await caffe.diff(files, edited)).map(({ layer }) => layer),
    ["norm"],
  );
  assert.equal((await net.foldBatchNorm()).folds[0]?.into, "dense");
  const { options } = await caffe.solver(Buffer.from('base_lr: 0.5 lr_policy: "fixed"'));
  assert.deepEqual([options.kind, options.getLr()], ["sgd", 0.5]);
  await (await caffe.blob(X)).save("mean.binaryproto");
  assert.deepEqual((await (await caffe.open("mean.binaryproto")).arrays())[0]?.toArray(), X);
  assert.equal((await caffe.descriptor("BatchNormParameter")).field?.[2]?.name, "eps");
});
