"""The floors that Outboard is measured against. Each prints its port and serves until EOF."""

import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc

from outboard.v1.tensor_pb2 import ReadTensorRequest, ReadTensorResponse

UPLOAD_BYTES = 64 << 20


def bare_grpc() -> None:
    """Echoes a tensor in its own process, with no token, lease or retry record."""
    echo = grpc.unary_unary_rpc_method_handler(
        lambda request, _: ReadTensorResponse(tensor=request.tensor),
        ReadTensorRequest.FromString,
        ReadTensorResponse.SerializeToString,
    )
    service = grpc.method_handlers_generic_handler(
        "outboard.v1.TensorService", {"ReadTensor": echo}
    )
    server = grpc.server(ThreadPoolExecutor(4), [service])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    print(port, flush=True)
    sys.stdin.read()


def raw_tcp() -> None:
    """Receives into one reused buffer, and acknowledges each upload with a byte."""
    listener = socket.create_server(("127.0.0.1", 0))

    def receive() -> None:
        connection, _ = listener.accept()
        buffer = bytearray(UPLOAD_BYTES)
        while connection.recv_into(buffer, UPLOAD_BYTES, socket.MSG_WAITALL):
            connection.send(b"!")

    threading.Thread(target=receive, daemon=True).start()
    print(listener.getsockname()[1], flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    {"grpc": bare_grpc, "tcp": raw_tcp}[sys.argv[1]]()
