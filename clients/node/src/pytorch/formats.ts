/** The format that an output's name asks for. No file of another format is replaced. */

import { openAsBlob } from "node:fs";
import { stat } from "node:fs/promises";
import { basename, extname } from "node:path";
import { invalid } from "../errors.js";
import { checkName } from "../files.js";

/** The member by which an archive's format is known. A bundle may hold the others. */
const MEMBERS = [
  ["outboard.json", "bundle"],
  ["archive_format", "pt2"],
  ["constants.pkl", "pt"],
  ["data.pkl", "torch.save"],
] as const;

/** One of `writable`: the first, for a name with no known suffix. */
export async function outputFormat(path: string, what: string, ...writable: string[]) {
  const suffixes = writable.flatMap((each) => (each === "pt" ? [".pt", ".pth"] : `.${each}`));
  const named = checkName(path, what, ...suffixes).slice(1);
  return refusingOthers(path, named.replace("pth", "pt") || (writable[0] as string));
}

/** It is a safetensors file, under any of the names that PyTorch's users give a checkpoint. */
export async function checkCheckpointName(path: string): Promise<void> {
  checkName(path, "a checkpoint", ".safetensors", ".ckpt", ".pt", ".pth");
  await refusingOthers(path, "safetensors");
}

async function refusingOthers(path: string, wanted: string): Promise<string> {
  const existing = await formatOf(path).catch(() => {}); // Writing reports what matters.
  if (!existing || existing === wanted) return wanted;
  const advice = "choose another name, or remove it first";
  throw invalid(
    `${path} is a ${existing} file, and would be replaced by a ${wanted} file; ${advice}`,
  );
}

async function formatOf(path: string): Promise<string | undefined> {
  if (!(await stat(path)).isFile()) return undefined;
  const file = await openAsBlob(path);
  const head = Buffer.from(await file.slice(0, 10).arrayBuffer()).toString("hex");
  if (head.slice(14) === "007b22") return "safetensors"; // The end of a header's length, then {".
  // The IR version, then any later field of a model.
  if (/^08(0[3-9a-f]|[1-3].)(12|1a|22|28|32|3a|42)/.test(head)) return "onnx";
  if (!head.startsWith("504b")) return undefined; // PK
  const { BlobReader, ZipReader } = await import("@zip.js/zip.js");
  const entries = await new ZipReader(new BlobReader(file), { useWebWorkers: false }).getEntries();
  const names = entries.map(({ filename }) => basename(filename));
  const holdsOnnx = names.some((name) => extname(name).toLowerCase() === ".onnx");
  return (
    MEMBERS.find(([member]) => names.includes(member))?.[1] ?? (holdsOnnx ? "onnx" : undefined)
  );
}
