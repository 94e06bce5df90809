import { createHash } from "node:crypto";
import { createReadStream } from "node:fs";
import { create } from "@bufbuild/protobuf";
import { type Driver, warn } from "../driver.js";
import { asRegularFile, type FileSource, sourceName } from "../files.js";
import {
  type DataSetInfo,
  DataSetService,
  type DataSetOptions as OptionsMessage,
} from "../gen/outboard/v1/data_set_pb.js";
import { FileSchema } from "../gen/outboard/v1/transfer_pb.js";
import type { Init, Plain } from "../plain.js";
import { type CallOptions, checkCancelled, type TransferOptions } from "../transport/connection.js";
import { PROTOCOL } from "../transport/constants.js";

const { createDataSet, deleteDataSet, findDataSet } = DataSetService.method;

export interface DataSetOptions extends TransferOptions, Init<OptionsMessage> {}

/** Rows in the store, for jobs to train on. They stay until someone deletes them. */
export class DataSet {
  /** Made from the rows, so the same rows have the same id. */
  readonly id: string;
  readonly rows: number;
  /** The label's among them. */
  readonly columns: string[];
  /** The name of the label's column, or "". */
  readonly label: string;
  /** The rows of each class. */
  readonly classes: Record<string, number>;
  /** The whole reply, with its warnings, and each column's type and missing values. */
  readonly info: Plain<DataSetInfo>;
  readonly #driver: Driver;

  /** @internal */
  constructor(driver: Driver, described: Plain<DataSetInfo> | undefined) {
    const info = described as Plain<DataSetInfo>;
    this.#driver = driver;
    this.id = info.id;
    this.rows = info.rows;
    this.columns = info.columns.map(({ name }) => name);
    this.label = info.label;
    this.classes = Object.fromEntries(info.classes.map(({ name, rows }) => [name, rows]));
    this.info = info;
  }

  /** Fails with DATA_SET_IN_USE while a job that is queued or running has it. */
  async delete(options?: CallOptions): Promise<void> {
    await this.#driver.call(deleteDataSet, { id: this.id }, options);
  }
}

export async function storeDataSet(driver: Driver, source: FileSource, given?: DataSetOptions) {
  const operation = driver.begin(given);
  const [options, name] = [operation.takeOptions(), sourceName(source)];
  const { dataSet } = await asRegularFile(source, operation.context, async (path) => {
    const hash = createHash("sha256");
    for await (const chunk of createReadStream(path, { highWaterMark: PROTOCOL.chunkBytes })) {
      checkCancelled(operation.context);
      hash.update(chunk);
    }
    const found = await operation.call(findDataSet, { sha256: hash.digest("hex"), options });
    if (found.dataSet) return found;
    return operation.leased(async (leased) => {
      const value = await leased.transfer.uploadFile(path, true);
      const file = create(FileSchema, { source: { case: "handle", value } });
      return leased.call(createDataSet, { file, options, source: name });
    });
  });
  warn(name || "the data set", dataSet?.warnings);
  return new DataSet(driver, dataSet);
}
