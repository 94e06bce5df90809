// Tunes a text classifier on a CSV with the columns "body" and "team", and then answers each POST
// of a ticket with its team. Arguments: the worker's address, the CSV, the base model, and a port.

import { createServer } from "node:http";
import type { AddressInfo } from "node:net";
import { text } from "node:stream/consumers";
import { connect } from "outboard";

const [address = "", csv = "", model, port] = process.argv.slice(2);
const worker = connect(address);
const data = await worker.pytorch.dataset(csv, { text: "body", label: "team" });

// The name makes this safe to run again: a restart finds the same job, wherever it has got to.
const options = { model, data, task: "text-classification", epochs: 3, publish: "router" };
const job = await worker.pytorch.submit(`router-${data.id}`, options);
for await (const { state, step, steps, error } of job.watch()) {
  console.log(`${state}: step ${step} of ${steps}`);
  if (state === "failed" || state === "cancelled") throw new Error(error?.message ?? state);
}

const router = worker.published("router");
const server = createServer(async (request, response) => {
  try {
    const [answer] = await router.classify([await text(request)], { timeoutMs: 30_000 });
    response.end(`${answer?.label}\n`);
  } catch (error) {
    response.writeHead(502).end(`${error}\n`);
  }
});
server.listen(Number(port), "127.0.0.1", () => {
  console.log(`listening on port ${(server.address() as AddressInfo).port}`);
});
