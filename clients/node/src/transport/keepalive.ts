/**
 * The one use of grpc-js's private API.
 *
 * After a graceful GOAWAY, Node's HTTP/2 session finishes its calls but can send no ping. grpc-js
 * pings all the same, takes the refusal for a dead peer, and drops those calls. So on our channels
 * the pings stop with the session, and from then on TCP's keepalive notices a peer that vanished.
 */

import type { ClientHttp2Session } from "node:http2";
import type { Socket } from "node:net";
import { Http2SubchannelConnector } from "@grpc/grpc-js/build/src/transport.js";
import { POLICY } from "./constants.js";

const OURS = "outboard.keepalive";

export const KEEPALIVE_OPTIONS = {
  "grpc.keepalive_time_ms": POLICY.keepaliveTimeMs,
  "grpc.keepalive_timeout_ms": POLICY.keepaliveTimeoutMs,
  [OURS]: 1,
};

interface Transport {
  readonly session: ClientHttp2Session;
  canSendPing(): boolean;
}

const { connect } = Http2SubchannelConnector.prototype;

Http2SubchannelConnector.prototype.connect = async function (address, connector, options) {
  if (!options[OURS]) return connect.call(this, address, connector, options);
  const probing = Object.assign(Object.create(connector), {
    connect: (socket: Socket) =>
      connector.connect(socket.setKeepAlive(true, POLICY.keepaliveTimeMs)),
  });
  const made = await connect.call(this, address, probing, options);
  const transport = made as unknown as Transport;
  const { canSendPing } = transport;
  transport.canSendPing = () => !transport.session.closed && canSendPing.call(transport);
  return made;
};
