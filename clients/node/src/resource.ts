import { AsyncLocalStorage } from "node:async_hooks";
import { create } from "@bufbuild/protobuf";
import type { Driver } from "./driver.js";
import { LeaseLostError } from "./errors.js";
import { type Handle, HandleService } from "./gen/outboard/v1/handle_pb.js";
import { type Tensor, TensorSchema } from "./gen/outboard/v1/tensor_pb.js";
import { type File, FileSchema } from "./gen/outboard/v1/transfer_pb.js";
import type { CallOptions } from "./transport/connection.js";
import { handleOf, idOf } from "./transport/handles.js";
import type { Session } from "./transport/session.js";

/** What a scope needs of its members, and their users do not. */
interface Share {
  readonly session: Session;
  readonly id: bigint;
  references: number;
  group?: Group;
}

interface Group {
  readonly members: Map<Resource, Share>;
  open: boolean;
}

const innermost = new AsyncLocalStorage<Group>();

/** Owns a handle. It starts with one reference, which `release`, `await using` or its scope gives up. */
export class Resource implements AsyncDisposable {
  /** @internal */
  readonly driver: Driver;
  readonly #share: Share;

  /** Use `Lease.own`. */
  constructor(driver: Driver, handle: Handle | undefined) {
    const [session, id] = [driver.session, idOf(handle)];
    this.driver = driver;
    this.#share = { session, id, references: id ? 1 : 0 }; // An absent handle has nothing to release.
    if (id) adopt(innermost.getStore(), this, this.#share);
  }

  /** Names the object in a request. */
  get handle(): Handle {
    return handleOf(this.#share.id);
  }

  /** Names a resident tensor in a request. */
  get tensor(): Tensor {
    return create(TensorSchema, { handle: this.handle });
  }

  /** Names a stored file in a request. */
  get file(): File {
    return create(FileSchema, { source: { case: "handle", value: this.handle } });
  }

  /** At zero the handle is released. */
  get referenceCount(): number {
    return this.#share.references;
  }

  /** A resident tensor by value. */
  read(options?: CallOptions): Promise<Tensor> {
    return this.driver.begin(options).transfer.read(this.handle);
  }

  /** Adds a reference, which takes one more `release`. Makes no call. */
  retain(): this {
    if (this.#share.references) this.#share.references++;
    return this;
  }

  /** Gives up a reference, and with the last one the handle. After that it does nothing. */
  async release(): Promise<void> {
    if (drop(this, this.#share)) await this.#share.session.release([this.#share.id]);
  }

  /** Frees the object now, whatever still refers to it, with all that depends on it. */
  async deallocate(options?: CallOptions): Promise<void> {
    try {
      await this.driver.call(HandleService.method.deallocate, { handle: this }, options);
    } catch (error) {
      if (!(error instanceof LeaseLostError)) throw error;
    }
    this.#share.references = 0;
    this.#share.group?.members.delete(this);
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.release();
  }
}

export interface Scope {
  /** Hands a member to the enclosing scope, or to the caller if there is none. */
  keep<R extends Resource>(resource: R): R;
}

/**
 * Runs `body`, and then gives up one reference to each resource that it made: newest first, in one
 * call for each lease. Scopes nest, and those that run at the same time do not mix.
 */
export async function scope<T>(body: (scope: Scope) => T | Promise<T>): Promise<T> {
  const outer = innermost.getStore();
  const group: Group = { members: new Map(), open: true };
  const keep = <R extends Resource>(resource: R) => {
    const share = group.members.get(resource);
    group.members.delete(resource);
    if (share) adopt(outer, resource, share);
    return resource;
  };
  try {
    return await innermost.run(group, body, { keep });
  } finally {
    await close(group);
  }
}

async function close(group: Group): Promise<void> {
  group.open = false;
  const unused = new Map<Session, bigint[]>();
  for (const [resource, share] of [...group.members].reverse()) {
    if (!drop(resource, share)) continue;
    const ids = unused.get(share.session) ?? [];
    ids.push(share.id);
    unused.set(share.session, ids);
  }
  group.members.clear();
  await Promise.all([...unused].map(([session, ids]) => session.release(ids)));
}

function adopt(group: Group | undefined, resource: Resource, share: Share): void {
  // A task started in a scope inherits it, and may outlast it.
  share.group = group?.open ? group : undefined;
  share.group?.members.set(resource, share);
}

/** Whether that was the last reference. */
function drop(resource: Resource, share: Share): boolean {
  if (share.references === 0 || --share.references > 0) return false;
  share.group?.members.delete(resource);
  return true;
}
