import { randomBytes } from "node:crypto";
import type { DescMethod } from "@bufbuild/protobuf";
import { durationFromMs } from "@bufbuild/protobuf/wkt";
import { closed, hasReason } from "../errors.js";
import { LeaseService } from "../gen/outboard/v1/lease_pb.js";
import { hasSequenceId } from "../inference.js";
import type { LeaseOptions } from "../lease.js";
import {
  type Call,
  Connection,
  EVERY_REPLICA,
  ONE_REPLICA,
  type Request,
  type Response,
} from "./connection.js";
import { POLICY } from "./constants.js";
import type { Endpoint } from "./endpoint.js";
import { Session } from "./session.js";

/** All that is open to one address: connections for calls with no lease, and leases' sessions. */
export class Replicas {
  readonly endpoint: Endpoint;
  readonly #connections: Connection[] = [];
  readonly #sessions = new Set<Session>();
  #pinned?: Connection;
  #turns = 0;
  #closed = false;

  constructor(endpoint: Endpoint) {
    this.endpoint = endpoint;
  }

  /** To any replica, or for a step of a model with state, always to the same. */
  async unary<M extends DescMethod>(method: M, request: Request<M>, call: Call) {
    const connection = hasSequenceId(request) ? this.#pin() : this.next();
    return (await connection.unary(method, request, call)) as Response<M>;
  }

  next(): Connection {
    if (this.#closed) throw closed();
    const turn = this.#turns++ % POLICY.poolSize;
    this.#connections[turn] ??= new Connection(this.endpoint, EVERY_REPLICA);
    return this.#connections[turn];
  }

  async openSession(options: LeaseOptions, call: Call): Promise<Session> {
    if (this.#closed) throw closed();
    const session = await this.#askForLease(options, call);
    if (this.#closed) {
      await session.close();
      throw closed();
    }
    this.#sessions.add(session);
    return session;
  }

  async closeSession(session: Session): Promise<void> {
    await session.close();
    this.#sessions.delete(session);
  }

  async close(): Promise<void> {
    this.#closed = true;
    for (const connection of this.#connections) connection.close();
    this.#pinned?.close();
    await Promise.all([...this.#sessions].map((session) => this.closeSession(session)));
  }

  #pin(): Connection {
    if (this.#closed) throw closed();
    this.#pinned ??= new Connection(this.endpoint, ONE_REPLICA);
    return this.#pinned;
  }

  /** From the first replica that has room. Each new connection may reach another. */
  async #askForLease(options: LeaseOptions, call: Call): Promise<Session> {
    const { endpoint } = this;
    const request = {
      ttl: options.ttlMs === undefined ? undefined : durationFromMs(options.ttlMs),
      maxBytes: options.maxBytes?.toString(),
      maxPhysicalBytes: options.maxPhysicalBytes?.toString(),
      maxHandles: BigInt(options.maxHandles ?? 0),
      idempotencyKey: randomBytes(16),
    };
    for (let tried = 1; ; tried++) {
      let connection = new Connection(endpoint, ONE_REPLICA);
      try {
        const grant = await connection.unary(LeaseService.method.openLease, request, call);
        const { address } = grant;
        if (address && address !== endpoint.address && !(await endpoint.isTunnelTo(address))) {
          connection.close();
          connection = new Connection(endpoint, ONE_REPLICA, address);
        }
        const session = new Session(connection, grant.leaseId);
        void session.keepAlive(grant, options.onDrain);
        return session;
      } catch (error) {
        connection.close();
        const full = hasReason(error, "DRAINING", "TOO_MANY_LEASES");
        if (!full || tried === POLICY.openLeaseAttempts) throw error;
      }
    }
  }
}
