"""``python -m outboard_workers.probe`` exits 0 if the worker beside it is ready, and 1 if not.

It is the images' health check. It asks ``OUTBOARD_HEALTH_LISTEN``, which takes neither a token nor
TLS, and imports little, because it runs every few seconds.
"""

import os
import sys

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

_TIMEOUT_SECONDS = 5


def main() -> str | None:
    """Why the worker is not ready."""
    listen = os.getenv("OUTBOARD_HEALTH_LISTEN")
    if not listen:
        return "OUTBOARD_HEALTH_LISTEN is not set"
    host, _, port = listen.rpartition(":")
    address = f"localhost:{port}" if host in ("0.0.0.0", "[::]") else listen
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        check = health_pb2_grpc.HealthStub(channel).Check
        try:
            status = check(health_pb2.HealthCheckRequest(), timeout=_TIMEOUT_SECONDS).status
        except grpc.RpcError as failure:
            return f"{address} did not answer: {failure.details()}"
    serving = status == health_pb2.HealthCheckResponse.SERVING
    return None if serving else "the worker is starting or draining"


if __name__ == "__main__":
    sys.exit(main())
