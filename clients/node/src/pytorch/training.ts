import { type Driver, type Operation, warn } from "../driver.js";
import { OutboardError } from "../errors.js";
import { type FileSource, isHubName, withExternalData } from "../files.js";
import { JobService, type JobSpec } from "../gen/outboard/pytorch/v1/jobs_pb.js";
import { DataSetService } from "../gen/outboard/v1/data_set_pb.js";
import type { Init } from "../plain.js";
import type { CallOptions, TransferOptions } from "../transport/connection.js";
import { DataSet, type DataSetOptions, storeDataSet } from "./dataset.js";
import { Job, type JobStatus } from "./job.js";
import { type ModelOptions, PyTorchModel, withModelOptions } from "./model.js";
import { type Loss, type OptimizerOptions, type Recipe, withRecipe } from "./options.js";

const { listJobs, submitJob } = JobService.method;
const { getDataSet, listDataSets } = DataSetService.method;

type Reshaped = "data" | "loss" | "optimizer" | "options" | "onnx" | "recipe" | keyof Recipe;

/** Only the data is required. The worker chooses the rest to suit the task. */
export interface JobOptions
  extends TransferOptions,
    Recipe,
    ModelOptions,
    Omit<Init<JobSpec>, Reshaped | "validationFraction" | "validationData"> {
  /** A data set, or its id. */
  data: DataSet | string;
  /** "hf:NAME[@REVISION]", a file, a folder, or a model on a lease. A table needs none. */
  model?: FileSource | PyTorchModel;
  loss?: Loss;
  optimizer?: OptimizerOptions;
  /** The share of the data to hold out, or another data set. The best epoch is then kept. */
  validation?: number | DataSet | string;
}

/** The PyTorch worker's data sets and jobs. They are in its store, so they outlive any client. */
export class Training {
  readonly #driver: Driver;

  /** @internal */
  constructor(driver: Driver) {
    this.#driver = driver;
  }

  /**
   * Stores CSV, TSV, JSON Lines, Parquet, .npz, or a folder or zip of pictures by class. A file that
   * the store has seen is not sent again.
   */
  dataset(source: FileSource, options?: DataSetOptions): Promise<DataSet> {
    return storeDataSet(this.#driver, source, options);
  }

  /** One that any client has sent. */
  async storedDataset(id: string, options?: CallOptions): Promise<DataSet> {
    return new DataSet(
      this.#driver,
      (await this.#driver.call(getDataSet, { id }, options)).dataSet,
    );
  }

  /** Oldest first, less their columns, classes and warnings. */
  async datasets(options?: CallOptions): Promise<DataSet[]> {
    const { dataSets } = await this.#driver.call(listDataSets, {}, options);
    return dataSets.map((each) => new DataSet(this.#driver, each));
  }

  /** Queues a job. The same name and options again give the same job. */
  async submit(name: string, { model, data, validation, ...options }: JobOptions): Promise<Job> {
    const driver = model instanceof PyTorchModel ? model.driver : this.#driver;
    const operation = driver.begin(withModelOptions(withRecipe(options)));
    const held = typeof validation === "number" ? "validationFraction" : "validationData";
    const spec = { ...operation.takeOptions(), data: idOf(data), [held]: idOf(validation) };
    const { status } = await submitOn(operation, { name, spec }, model);
    warn(`the job ${name}`, status?.warnings);
    return this.job(name);
  }

  /** Makes no call. */
  job(name: string): Job {
    return new Job(this.#driver, name);
  }

  /** Oldest first, without their histories. */
  async jobs(prefix?: string, options?: CallOptions): Promise<JobStatus[]> {
    return (await this.#driver.call(listJobs, { prefix }, options)).jobs;
  }
}

function submitOn(operation: Operation, request: object, model: JobOptions["model"]) {
  if (model instanceof PyTorchModel)
    return operation.call(submitJob, { ...request, handle: model });
  if (model === undefined || (isHubName(model) && !operation.context.onProgress)) {
    return operation.call(submitJob, { ...request, pretrained: model });
  }
  // So that the replica that has the model gets the job.
  return operation.leased(async (leased) => {
    if (!isHubName(model))
      return leased.call(submitJob, { ...request, file: withExternalData(model) });
    await leased.fetchModel(model).catch((error) => {
      // The submission tells what matters, and a repeated one needs no hub.
      if (!(error instanceof OutboardError)) throw error;
    });
    return leased.call(submitJob, { ...request, pretrained: model });
  });
}

function idOf(data: unknown): unknown {
  return data instanceof DataSet ? data.id : data;
}
