import { lookup } from "node:dns/promises";
import { readFileSync } from "node:fs";
import { type ChannelCredentials, credentials, type Interceptor } from "@grpc/grpc-js";
import { invalid } from "../errors.js";
import { POLICY } from "./constants.js";

/** Paths of PEM files. `ca` defaults to the public roots; mutual TLS needs the other two. */
export interface Tls {
  ca?: string;
  cert?: string;
  key?: string;
}

/** How to be let in by a worker, and how long to wait for it. */
export interface Options {
  /** Defaults to the content of OUTBOARD_TOKEN_FILE, or else OUTBOARD_TOKEN. */
  token?: string;
  /** Defaults to what the OUTBOARD_TLS variables say, or else to none. */
  tls?: Tls;
  /** The longest that a call or transfer may take, with its retries. Defaults to no limit. */
  timeoutMs?: number;
  /** How long to keep retrying a worker that is unreachable or busy. Defaults to 5,000. */
  retryForMs?: number;
  /** Added to every connection. */
  interceptors?: Interceptor[];
}

/** A worker's first address, and its options with nothing left to the environment. */
export class Endpoint {
  readonly address: string;
  readonly credentials: ChannelCredentials;
  readonly timeoutMs: number;
  readonly retryForMs: number;
  readonly interceptors: Interceptor[];
  /** With TLS, the name that every replica's certificate has. */
  readonly serverName?: string;
  // Private, so that logging a worker or a lease does not print it.
  readonly #token: string;

  constructor(address: string, options: Options) {
    if (!/^((dns:(\/\/[^/]*\/)?)?[^/\s]+:\d{1,5}|unix:.+)$/.test(address)) {
      throw invalid(`an address is HOST:PORT, not ${JSON.stringify(address)}`);
    }
    this.address = address;
    this.#token = (options.token ?? tokenFromEnvironment()).trim(); // trim takes a BOM too.
    if (/[^ -~]/.test(this.#token)) throw invalid("a token must be one line of ASCII text");
    const tls = options.tls ?? tlsFromEnvironment();
    this.credentials = tls ? secure(tls) : credentials.createInsecure();
    this.serverName = tls && address.replace(/^dns:(\/\/[^/]*\/)?|:\d+$|[[\]]/g, "");
    this.timeoutMs = options.timeoutMs ?? Infinity;
    this.retryForMs = options.retryForMs ?? POLICY.retryForMs;
    this.interceptors = options.interceptors ?? [];
  }

  headers(): Record<string, string> {
    return this.#token ? { authorization: `Bearer ${this.#token}` } : {};
  }

  /** Whether this is a forwarded port of a replica whose name means nothing outside its cluster. */
  async isTunnelTo(advertised: string): Promise<boolean> {
    const host = /^\[?([^/]+?)]?:\d+$/.exec(advertised)?.[1];
    if (!host || !isLocal(this.address)) return false;
    return lookup(host).then(
      () => false,
      () => true,
    );
  }
}

export function isLocal(address: string): boolean {
  return /^(unix:|127\.|localhost:|\[::1])/.test(address);
}

function secure({ ca, cert, key }: Tls): ChannelCredentials {
  if (!cert !== !key) throw invalid("mutual TLS needs both a certificate and its key");
  const [roots, secret, chain] = [ca, key, cert].map((path) => (path ? readPem(path) : null));
  try {
    return credentials.createSsl(roots, secret, chain);
  } catch (error) {
    throw invalid(`cannot use the files for TLS: ${error}`);
  }
}

function readPem(path: string): Buffer {
  const content = read(path);
  if (!content.includes("-----BEGIN ")) throw invalid(`${path} is not a PEM file`);
  return content;
}

function read(path: string): Buffer {
  try {
    return readFileSync(path);
  } catch (error) {
    throw invalid(`cannot read ${path}: ${error}`);
  }
}

function tokenFromEnvironment(): string {
  const { OUTBOARD_TOKEN_FILE: path, OUTBOARD_TOKEN: token } = process.env;
  return path ? read(path).toString() : (token ?? "");
}

function tlsFromEnvironment(): Tls | undefined {
  const { OUTBOARD_TLS_CA: ca, OUTBOARD_TLS_CLIENT_CERT: cert } = process.env;
  const { OUTBOARD_TLS_CLIENT_KEY: key, OUTBOARD_TLS: on = "" } = process.env;
  // Only a clear no means plaintext, so that a misspelt yes cannot expose the token.
  return ca || cert || key || !/^(|0|false|no|off)$/i.test(on.trim())
    ? { ca, cert, key }
    : undefined;
}
