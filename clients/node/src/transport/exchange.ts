import type { ClientDuplexStream, StatusObject } from "@grpc/grpc-js";

/**
 * A gRPC stream as two asynchronous loops, each of which waits for the other end. Node's own
 * iterator would drop the responses that came before a failure.
 */
export class Exchange {
  readonly #duplex: ClientDuplexStream<Buffer, Buffer>;
  readonly #arrived: Buffer[] = [];
  #status?: StatusObject;
  #sendFailure?: { error: unknown };
  #wakeSender = () => {};
  #wakeReceiver = () => {};

  constructor(duplex: ClientDuplexStream<Buffer, Buffer>, readAhead = false) {
    this.#duplex = duplex;
    duplex.on("error", () => {}); // The status says the same.
    duplex.on("readable", () => {
      if (readAhead) for (let b = duplex.read(); b; b = duplex.read()) this.#arrived.push(b);
      this.#wakeReceiver();
    });
    duplex.on("status", (status: StatusObject) => {
      this.#status = status;
      this.#wakeSender();
      this.#wakeReceiver();
    });
  }

  readonly cancel = (): void => this.#duplex.cancel();

  /** Stops early if the server has answered. A failure cancels the call, and is its outcome. */
  async send<T>(requests: Iterable<T> | AsyncIterable<T>, encode: (request: T) => Buffer) {
    try {
      for await (const request of requests) {
        if (this.#status) return;
        await new Promise<void>((resolve) => {
          this.#wakeSender = resolve;
          this.#duplex.write(encode(request), () => resolve());
        });
      }
      this.#duplex.end();
    } catch (error) {
      this.#sendFailure = { error };
      this.cancel();
    }
  }

  async *receive(): AsyncGenerator<Buffer> {
    for (;;) {
      const bytes: Buffer | null = this.#arrived.shift() ?? this.#duplex.read();
      if (bytes) yield bytes;
      else if (this.#status) return;
      else {
        await new Promise<void>((resolve) => {
          this.#wakeReceiver = resolve;
        });
      }
    }
  }

  /** After `receive` has ended. */
  outcome(): StatusObject {
    if (this.#sendFailure) throw this.#sendFailure.error;
    return this.#status as StatusObject;
  }
}
