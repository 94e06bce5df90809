import { writeFile } from "node:fs/promises";
import { setTimeout as sleep } from "node:timers/promises";
import type { Driver } from "../driver.js";
import { hasReason, OutboardError, refuseUnknown } from "../errors.js";
import { JobService, type JobStatus as StatusMessage } from "../gen/outboard/pytorch/v1/jobs_pb.js";
import { type Plain, toMessage, toPlain } from "../plain.js";
import type { CallOptions, TransferOptions } from "../transport/connection.js";
import { POLICY } from "../transport/constants.js";
import { replaceFile } from "../transport/output.js";
import { checked, chunksOf } from "../transport/transfer.js";
import { outputFormat } from "./formats.js";

const { method } = JobService;

/** All that is known of a job. After a kill, its progress goes back to the last checkpoint. */
export type JobStatus = Plain<StatusMessage>;

/** A name. Any client may use it, through any replica. */
export class Job {
  readonly name: string;
  readonly #driver: Driver;

  /** @internal */
  constructor(driver: Driver, name: string) {
    this.#driver = driver;
    this.name = name;
  }

  async status(options?: CallOptions): Promise<JobStatus> {
    return this.#ask(method.getJob, {}, options);
  }

  /** The status once the job has ended, in whichever way: look at its `state`. */
  async wait(options?: CallOptions): Promise<JobStatus> {
    let latest: JobStatus | undefined;
    for await (latest of this.watch(options));
    return latest as JobStatus;
  }

  /**
   * The status now and at each change, until the job has ended. It goes on through another replica
   * if this one is lost. Leaving the loop, or aborting it, does not touch the job.
   */
  async *watch(options?: CallOptions): AsyncGenerator<JobStatus, void> {
    const operation = this.#driver.begin(options);
    const request = toMessage(
      method.watchJob.input,
      { ...operation.takeOptions(), name: this.name },
      [],
    );
    const call = operation.context;
    for (;;) {
      // Each outage gets its own time for retries.
      const connection = this.#driver.replicas.next();
      const [stream, first] = await connection.retrying(call, async () => {
        const opened = connection.stream(method.watchJob, [request], call);
        return [opened, await opened.next()] as const;
      });
      try {
        for (let next = first; !next.done; next = await stream.next()) {
          const status = toPlain(method.watchJob.output, next.value).status as JobStatus;
          yield status;
          if (status.endTime) return void (await stream.next().catch(() => {}));
        }
      } catch (error) {
        // A replica or a proxy that stops may end a stream with any status. One that lasts, or the
        // caller's own giving up, ends the next attempt too.
        if (!(error instanceof OutboardError) || hasReason(error, "JOB_NOT_FOUND")) throw error;
      } finally {
        await stream.return(undefined);
      }
      await sleep(POLICY.minReconnectBackoffMs);
    }
  }

  /** For every group, from one of the next steps on. */
  setLr(lr: number, options?: CallOptions): Promise<JobStatus> {
    return this.#ask(method.setJobLearningRate, { lr }, options);
  }

  /** Asks it to end early, and to keep and publish its result so far. Then `wait`. */
  stop(options?: CallOptions): Promise<JobStatus> {
    return this.#ask(method.stopJob, {}, options);
  }

  /** Ends it at once, with no result. */
  cancel(options?: CallOptions): Promise<JobStatus> {
    return this.#ask(method.cancelJob, {}, options);
  }

  /** Removes a job that has ended, and its result. What it published stays. */
  async delete(options?: CallOptions): Promise<void> {
    await this.#driver.call(method.deleteJob, { name: this.name }, options);
  }

  /** Writes the result as a bundle, which `load` and a models folder take. */
  save(path: string, options?: TransferOptions): Promise<void> {
    return this.#save(path, "bundle", "a job's whole model", options);
  }

  /** Writes the result's weights as a safetensors file. */
  saveWeights(path: string, options?: TransferOptions): Promise<void> {
    return this.#save(path, "safetensors", "weights alone", options);
  }

  async #save(path: string, format: string, what: string, options?: TransferOptions) {
    const operation = this.#driver.begin(options);
    refuseUnknown(operation.takeOptions(), "a download");
    await outputFormat(path, what, format);
    const [connection, call] = [this.#driver.replicas.next(), operation.context];
    const parts = () =>
      connection.stream(method.downloadJobResult, [{ name: this.name, format }], call);
    await replaceFile(path, (partial) =>
      connection.retrying(call, () =>
        writeFile(partial, chunksOf(checked(parts(), call)), { flush: true }),
      ),
    );
  }

  async #ask(
    rpc: (typeof method)["getJob" | "setJobLearningRate" | "stopJob" | "cancelJob"],
    fields: object,
    options?: CallOptions,
  ): Promise<JobStatus> {
    return (await this.#driver.call(rpc, { ...fields, name: this.name }, options))
      .status as JobStatus;
  }
}
