"""The floor: grpcio and protobuf, with nothing checked.

The work is done in the handler, or with ``--hop`` in a child process, through shared memory.
"""

import mmap
import os
import queue
import socket
import struct
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import grpc
import numpy as np

from benchmarks.serving.rivals.work import cnn
from outboard.inference.v1 import inference_pb2 as pb
from outboard.wire.tensors import Array

_HALF = 64 << 20


def infer(request: pb.ModelInferRequest, _: object) -> pb.ModelInferResponse:
    x = np.frombuffer(request.raw_input_contents[0], np.float32).reshape(request.inputs[0].shape)
    return _response(request, cnn(x) if request.model_name == "cnn" else x)


def _response(request: pb.ModelInferRequest, y: Array) -> pb.ModelInferResponse:
    return pb.ModelInferResponse(
        model_name=request.model_name,
        outputs=[pb.InferTensor(name="output", datatype="FP32", shape=y.shape)],
        raw_output_contents=[y.tobytes()],
    )


class Child:
    """The input goes in the first half of its memory, and the output in the second."""

    def __init__(self) -> None:
        self._memory = mmap.mmap(-1, 2 * _HALF)
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        if not os.fork():
            self._socket.close()
            while message := theirs.recv(64):
                x = self._array(message, 0)
                y = cnn(x) if x.ndim == 4 else x
                self._array(message := _pack(y.shape), _HALF)[...] = y
                theirs.send(message)
            os._exit(0)

    def infer(self, request: pb.ModelInferRequest) -> pb.ModelInferResponse:
        elements = request.raw_input_contents[0]
        self._memory[: len(elements)] = elements
        self._socket.send(_pack(request.inputs[0].shape))
        return _response(request, self._array(self._socket.recv(64), _HALF))

    def _array(self, message: bytes, offset: int) -> Array:
        shape = memoryview(message).cast("q")
        return np.ndarray(tuple(shape), np.float32, self._memory, offset)


def _pack(shape: Sequence[int]) -> bytes:
    return struct.pack(f"{len(shape)}q", *shape)


def infer_in_child(
    idle: queue.LifoQueue[Child], request: pb.ModelInferRequest, _: object
) -> pb.ModelInferResponse:
    child = idle.get()
    try:
        return child.infer(request)
    finally:
        idle.put(child)


if __name__ == "__main__":
    children = queue.LifoQueue[Child]()
    for _ in range(2 * (hop := "--hop" in sys.argv)):
        children.put(Child())
    handler = grpc.unary_unary_rpc_method_handler(
        partial(infer_in_child, children) if hop else infer,
        pb.ModelInferRequest.FromString,
        pb.ModelInferResponse.SerializeToString,
    )
    service = grpc.method_handlers_generic_handler(
        "inference.GRPCInferenceService", {"ModelInfer": handler}
    )
    options = [("grpc.max_receive_message_length", -1)]
    server = grpc.server(ThreadPoolExecutor(2), [service], options=options)
    server.add_insecure_port(f"127.0.0.1:{sys.argv[1]}")
    server.start()
    threading.Event().wait()
