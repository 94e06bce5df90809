"""The floor: grpcio and protobuf, with the work done in the handler, and nothing checked."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np

from benchmarks.serving.rivals.work import cnn
from outboard.inference.v1 import inference_pb2 as pb


def infer(request: pb.ModelInferRequest, _: object) -> pb.ModelInferResponse:
    x = np.frombuffer(request.raw_input_contents[0], np.float32).reshape(request.inputs[0].shape)
    if request.model_name == "cnn":
        x = cnn(x)
    return pb.ModelInferResponse(
        model_name=request.model_name,
        outputs=[pb.InferTensor(name="output", datatype="FP32", shape=x.shape)],
        raw_output_contents=[x.tobytes()],
    )


if __name__ == "__main__":
    handler = grpc.unary_unary_rpc_method_handler(
        infer, pb.ModelInferRequest.FromString, pb.ModelInferResponse.SerializeToString
    )
    service = grpc.method_handlers_generic_handler(
        "inference.GRPCInferenceService", {"ModelInfer": handler}
    )
    options = [("grpc.max_receive_message_length", -1)]
    server = grpc.server(ThreadPoolExecutor(2), [service], options=options)
    server.add_insecure_port(f"127.0.0.1:{sys.argv[1]}")
    server.start()
    threading.Event().wait()
