import type { DescMethod, DescService } from "@bufbuild/protobuf";
import type { CallOptions, Request, Requests, Response } from "./connection.js";
import { snapshot } from "./snapshot.js";

/** A generated service's methods as functions. Those that stream their responses are iterated. */
export type Client<S extends DescService> = {
  [Name in keyof S["method"]]: Method<S["method"][Name]>;
};

type Method<M extends DescMethod> = M["methodKind"] extends "unary"
  ? (request: Request<M>, options?: CallOptions) => Promise<Response<M>>
  : M["methodKind"] extends "server_streaming"
    ? (request: Request<M>, options?: CallOptions) => AsyncGenerator<Response<M>>
    : (requests: Requests<M>, options?: CallOptions) => AsyncGenerator<Response<M>>;

type Any = DescMethod;

export interface Caller {
  unary(method: Any, request: Request<Any>, options?: CallOptions): Promise<Response<Any>>;
  stream(method: Any, requests: Requests<Any>, options?: CallOptions): AsyncIterable<Response<Any>>;
}

export function createClient<S extends DescService>(service: S, caller: Caller): Client<S> {
  const bind = (method: Any) => {
    switch (method.methodKind) {
      case "unary":
        return (request: Request<Any>, options?: CallOptions) =>
          caller.unary(method, snapshot(request), options);
      case "server_streaming":
        return (request: Request<Any>, options?: CallOptions) =>
          caller.stream(method, [snapshot(request)], options);
      default:
        return (requests: Requests<Any>, options?: CallOptions) =>
          caller.stream(method, requests, options);
    }
  };
  return Object.fromEntries(service.methods.map((m) => [m.localName, bind(m)])) as Client<S>;
}
