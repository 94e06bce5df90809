import type { Driver } from "../driver.js";
import { type FileSource, sourceName } from "../files.js";
import { type Graph, PartitionService } from "../gen/outboard/tflite/v1/partition_pb.js";
import { type InterpreterOptions, TfLiteService } from "../gen/outboard/tflite/v1/tflite_pb.js";
import type { Init } from "../plain.js";
import type { TransferOptions } from "../transport/connection.js";
import { makePlan, type PartitionOptions, Pieces, type Plan, TfLiteModel } from "./model.js";

export interface TfLiteLoadOptions extends TransferOptions, Init<InterpreterOptions> {}

/** The TFLite worker, as one lease sees it. */
export class TfLite {
  readonly #driver: Driver;

  /** @internal */
  constructor(driver: Driver) {
    this.#driver = driver;
  }

  async load(file: FileSource, options?: TfLiteLoadOptions): Promise<TfLiteModel> {
    const operation = this.#driver.begin(options);
    const request = { file, options: operation.takeOptions() };
    const loaded = await operation.call(TfLiteService.method.loadModel, request);
    return new TfLiteModel(this.#driver, loaded, sourceName(file));
  }

  /** Loads what `Pieces.save` wrote. */
  async loadPieces(archive: FileSource, options?: TfLiteLoadOptions): Promise<Pieces> {
    const operation = this.#driver.begin(options);
    const request = { archive, options: operation.takeOptions() };
    return new Pieces(
      this.#driver,
      await operation.call(PartitionService.method.importPieces, request),
    );
  }

  /** Like a model's `partition`, for a graph with no model behind it. */
  partitionGraph(graph: Init<Graph>, options: PartitionOptions): Promise<Plan> {
    return makePlan(this.#driver, { graph: structuredClone(graph) }, options);
  }
}
