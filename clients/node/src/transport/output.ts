import { constants, createReadStream, type Stats } from "node:fs";
import * as fs from "node:fs/promises";
import { tmpdir } from "node:os";
import { basename, dirname, isAbsolute, join, sep } from "node:path";

/**
 * Gives a path what `fill` writes, whole or not at all. A file keeps its mode and owner, a symbolic
 * link stays, and a FIFO or a device is written to.
 */
export async function replaceFile(path: string, fill: (partial: string) => Promise<void>) {
  const old = await fs.stat(path).catch((error) => {
    if (error.code !== "ENOENT") throw error;
  });
  if (old) await fs.access(path, constants.W_OK); // A rename would ignore its write protection.
  if (old?.isDirectory()) await fs.open(path, "w"); // For its EISDIR, before any other work.
  const target = old && !old.isFile() ? undefined : await followLinks(path);
  // In a private folder, so that a new file has the usual mode and an old one's content is hidden.
  const folder = await fs.mkdtemp(join(target ? dirname(target) : tmpdir(), ".outboard-"));
  const partial = join(folder, "partial");
  try {
    await fill(partial);
    if (!target) return await fs.writeFile(path, createReadStream(partial));
    if (old) await copyPermissions(old, partial);
    await fs.rename(partial, target);
  } finally {
    await fs.rm(folder, { recursive: true, force: true });
  }
}

/** Like `realpath`, but the file at the end need not exist. */
async function followLinks(path: string): Promise<string> {
  const folder = await fs.realpath(dirname(path));
  const link = await fs.readlink(path).catch(() => {});
  if (!link) return join(folder, basename(path));
  return followLinks(isAbsolute(link) ? link : folder + sep + link);
}

/** The mode, and the group and owner as far as this user may give them. */
async function copyPermissions({ mode, uid, gid }: Stats, path: string): Promise<void> {
  const ignore = () => {};
  await fs.chown(path, -1, gid).catch(ignore);
  await fs.chown(path, uid, -1).catch(ignore);
  // Another group gets only what everyone had.
  const group = (await fs.stat(path)).gid === gid ? mode & 0o70 : (mode & 0o7) << 3;
  await fs.chmod(path, (mode & 0o707) | group).catch(ignore); // Some file systems have no modes.
}
