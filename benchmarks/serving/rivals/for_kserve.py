"""KServe's own gRPC service, without its logging, and on loopback: it binds every interface."""

import asyncio
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
import kserve
import uvloop
from kserve.protocol.dataplane import DataPlane
from kserve.protocol.grpc.grpc_predict_v2_pb2_grpc import add_GRPCInferenceServiceServicer_to_server
from kserve.protocol.grpc.servicer import InferenceServicer
from kserve.protocol.model_repository_extension import ModelRepositoryExtension

from benchmarks.serving.rivals.work import cnn

_COPIES = ThreadPoolExecutor(2)


class Model(kserve.Model):  # type: ignore[misc]
    async def predict(self, payload: Any, headers: Any = None) -> Any:
        x = payload.inputs[0].as_numpy()
        if self.name == "cnn":
            x = await asyncio.wrap_future(_COPIES.submit(cnn, x))
        output = kserve.InferOutput("output", list(x.shape), "FP32")
        output.set_data_from_numpy(x, binary_data=True)
        return kserve.InferResponse(payload.id or "", self.name, [output])


async def serve(port: str, served: list[kserve.Model]) -> None:
    models = kserve.ModelRepository()
    for model in served:
        models.update(model)
        model.ready = True
    server = grpc.aio.server(options=[("grpc.max_receive_message_length", -1)])
    servicer = InferenceServicer(DataPlane(models), ModelRepositoryExtension(models))
    add_GRPCInferenceServiceServicer_to_server(servicer, server)
    server.add_insecure_port(f"127.0.0.1:{port}")
    await server.start()
    await server.wait_for_termination()


if __name__ == "__main__":
    uvloop.run(serve(sys.argv[1], [Model("identity"), Model("cnn")]))
