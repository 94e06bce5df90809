"""The floors that Outboard is measured against. Each prints its port and serves until EOF."""

import socket
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
import numpy as np
from google.protobuf.message import Message

from outboard.inference.v1.inference_pb2 import ModelInferRequest, ModelInferResponse
from outboard.pytorch.v1.training_pb2 import TrainStepRequest, TrainStepResponse
from outboard.v1.tensor_pb2 import ReadTensorRequest, ReadTensorResponse, Tensor
from outboard.wire.methods import method_for
from outboard.wire.tensors import decode

UPLOAD_BYTES = 64 << 20


def bare_grpc() -> None:
    """Echoes a tensor in its own process, with no token, lease or retry record."""
    _serve(ReadTensorRequest, lambda request: ReadTensorResponse(tensor=request.tensor))


def bare_training() -> None:
    """Takes the MLP's step inside the handler: the least that a call through grpcio can cost."""
    import torch

    from benchmarks import torch_rpc

    def tensor(message: Tensor) -> torch.Tensor:
        return torch.tensor(decode(message.dtype, tuple(message.shape), message.data))

    def step(request: TrainStepRequest) -> TrainStepResponse:
        loss = torch_rpc.remote_step(tensor(request.inputs[0]), tensor(request.target))
        return TrainStepResponse(loss=loss)

    _serve(TrainStepRequest, step)


def bare_onnx(file: str, threads: str) -> None:
    """Runs a model of integers in the handler. Between runs its threads leave the cores free."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = int(threads)
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(file, options)

    def infer(request: ModelInferRequest) -> ModelInferResponse:
        given = zip(request.inputs, request.raw_input_contents, strict=True)
        inputs = {x.name: np.frombuffer(data, np.int64).reshape(x.shape) for x, data in given}
        outputs = session.run(None, inputs)
        return ModelInferResponse(raw_output_contents=[each.tobytes() for each in outputs])

    _serve(ModelInferRequest, infer)


def _serve(request: type[Message], respond: Callable[[Any], Message]) -> None:
    method = method_for(request)
    handler = grpc.unary_unary_rpc_method_handler(
        lambda message, _: respond(message), request.FromString, method.response.SerializeToString
    )
    service = grpc.method_handlers_generic_handler(method.service, {method.name: handler})
    server = grpc.server(ThreadPoolExecutor(1), [service])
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
    peers: dict[str, Callable[..., None]] = {
        "grpc": bare_grpc,
        "training": bare_training,
        "onnx": bare_onnx,
        "tcp": raw_tcp,
    }
    peers[sys.argv[1]](*sys.argv[2:])
