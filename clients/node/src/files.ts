/** The user's files: their names, and folders as zip archives. */

import { createReadStream, createWriteStream, existsSync, openAsBlob } from "node:fs";
import * as fs from "node:fs/promises";
import { tmpdir } from "node:os";
import { basename, dirname, extname, join, resolve, sep } from "node:path";
import { Readable, Writable } from "node:stream";
import { invalid } from "./errors.js";
import { type Call, checkCancelled } from "./transport/connection.js";
import { FILE_NAMES } from "./transport/constants.js";

/** The path of a file or a folder, or a file's content. A model may also be "hf:NAME[@REVISION]". */
export type FileSource = string | Uint8Array | Archive;

/** Files to send as one zip archive: the path of each, by its name there. */
export type Archive = Map<string, string>;

// A Hugging Face model's own files are at most one folder deep, and not a trainer's checkpoints.
const PRETRAINED_PATH = /^(?!checkpoint-\d+\/)([^/]+\/)?[^/]+$/;
// So that the same files make the same archive, which a store that has it need not be sent.
const ZIP_OPTIONS = { level: 0, lastModDate: new Date(2000, 0), extendedTimestamp: false };

export function isHubName(source: unknown): source is `hf:${string}` {
  return typeof source === "string" && source.startsWith("hf:");
}

/** What a version or a data set records as its origin. */
export function sourceName(...sources: (FileSource | undefined)[]): string {
  const paths = sources.filter((each) => typeof each === "string");
  return paths.map((path) => (isHubName(path) ? path : basename(resolve(path)))).join(", ");
}

/** The path's suffix if that promises a format, and else "". */
export function formatSuffix(path: string): string {
  const suffix = extname(path).toLowerCase();
  return FILE_NAMES.formats.split(" ").includes(suffix) ? suffix : "";
}

/** Like `formatSuffix`, but refuses the name of a format that is not among `suffixes`. */
export function checkName(path: string, what: string, ...suffixes: string[]): string {
  const suffix = formatSuffix(path);
  if (!suffix || suffixes.includes(suffix)) return suffix;
  const advice = `end the name in ${suffixes.join(" or ")}`;
  throw invalid(
    `cannot write ${what} to ${path}, which is the name of a ${suffix} file; ${advice}`,
  );
}

/** An ONNX file with the weights that its exporter put beside it. Anything else as it is. */
export function withExternalData<T>(source: T): T | Archive {
  const data = typeof source === "string" ? externalData(source) : [];
  if (data.length === 0) return source;
  return new Map([source as string, ...data].map((path) => [basename(path), path]));
}

export function externalData(path: string): string[] {
  if (extname(path).toLowerCase() !== ".onnx") return [];
  return beside(path, ".onnx", FILE_NAMES.onnxData.split(" "));
}

/** The files that exist, and have the path's name with one of the `others` for its `suffix`. */
export function beside(path: string, suffix: string, others: string[]): string[] {
  return others
    .map((other) => path.slice(0, path.length - suffix.length) + other)
    .filter(existsSync);
}

/** A folder's visible files in order, through links. Of a pretrained model, those that it needs. */
export async function filesIn(folder: string): Promise<Archive> {
  const files: Archive = new Map();
  const walk = async (path: string, prefix: string) => {
    const entries = await fs.readdir(path, { withFileTypes: true });
    for (const entry of entries.sort((a, b) => (a.name < b.name ? -1 : 1))) {
      if (entry.name.startsWith(".")) continue;
      const inner = join(path, entry.name);
      const found = entry.isSymbolicLink() ? await fs.stat(inner) : entry;
      if (found.isDirectory()) await walk(inner, `${prefix}${entry.name}/`);
      else if (found.isFile()) files.set(prefix + entry.name, inner);
    }
  };
  await walk(await snapshot(folder), "");
  const has = (...names: string[]) => names.some((name) => files.has(name));
  if (!has("config.json", "modules.json")) return files;
  if (!has("model.safetensors", "model.safetensors.index.json")) return files;
  const suffixes = FILE_NAMES.pretrained.split(" ");
  const isNeeded = (name: string) => PRETRAINED_PATH.test(name) && suffixes.includes(extname(name));
  return new Map([...files].filter(([name]) => isNeeded(name)));
}

/** Gives `use` a regular file with the source's bytes: a temporary one, unless it is one already. */
export async function asRegularFile<T>(
  source: FileSource,
  call: Call,
  use: (path: string) => Promise<T>,
) {
  let content: FileSource | Readable = source;
  if (typeof source === "string") {
    const found = await fs.stat(source);
    if (found.isFile()) return use(source);
    content = found.isDirectory() ? await filesIn(source) : createReadStream(source);
  } else if (!(source instanceof Map || source instanceof Uint8Array)) {
    throw invalid("a file is a path or a Uint8Array");
  }
  return inTemporaryFolder(tmpdir(), async (folder) => {
    const copy = join(folder, "copy");
    await (content instanceof Map ? zip(content, copy, call) : fs.writeFile(copy, content));
    return use(copy);
  });
}

/** Makes the folder if it is missing. Nothing is put in it until all of the archive is unpacked. */
export async function unzipInto(folder: string, write: (archive: string) => Promise<void>) {
  const { BlobReader, ZipReader } = await import("@zip.js/zip.js");
  await fs.mkdir(dirname(resolve(folder)), { recursive: true });
  await inTemporaryFolder(existsSync(folder) ? folder : dirname(resolve(folder)), async (work) => {
    const [archive, unpacked] = [resolve(work, "archive"), resolve(work, "unpacked")];
    await write(archive);
    const reader = new ZipReader(new BlobReader(await openAsBlob(archive)), {
      useWebWorkers: false,
    });
    const tops = new Set<string>();
    for (const entry of await reader.getEntries()) {
      const path = resolve(unpacked, entry.filename);
      if (!path.startsWith(unpacked + sep)) throw invalid(`${entry.filename} is outside ${folder}`);
      tops.add(path.slice(unpacked.length + 1).split(sep)[0] as string);
      await fs.mkdir(entry.directory ? path : dirname(path), { recursive: true });
      if (!entry.directory) await entry.getData(Writable.toWeb(createWriteStream(path)));
    }
    if (!existsSync(folder)) return fs.rename(unpacked, folder);
    // A manifest comes first, and is put last.
    for (const top of [...tops].reverse()) await fs.rename(join(unpacked, top), join(folder, top));
  });
}

/** For a model's folder in the hub's cache, the one that has its files. */
async function snapshot(folder: string): Promise<string> {
  const commit = await fs.readFile(join(folder, "refs", "main"), "utf8").catch(() => "");
  return commit ? join(folder, "snapshots", commit.trim()) : folder;
}

async function zip(files: Archive, destination: string, call: Call): Promise<void> {
  const { ZipWriter } = await import("@zip.js/zip.js"); // Most programs never need it.
  const output = createWriteStream(destination);
  const writer = new ZipWriter(Writable.toWeb(output), { ...ZIP_OPTIONS, useWebWorkers: false });
  try {
    for (const [name, path] of files) {
      checkCancelled(call);
      const { size } = await fs.stat(path);
      const reader = { readable: Readable.toWeb(createReadStream(path)) as ReadableStream, size };
      await writer.add(name, reader);
    }
    await writer.close();
  } finally {
    output.destroy();
  }
}

async function inTemporaryFolder<T>(parent: string, use: (folder: string) => Promise<T>) {
  const folder = await fs.mkdtemp(join(parent, ".outboard-"));
  try {
    return await use(folder);
  } finally {
    await fs.rm(folder, { recursive: true, force: true });
  }
}
