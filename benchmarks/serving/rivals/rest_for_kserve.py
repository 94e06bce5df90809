"""KServe's own REST server, without its logging, and on loopback: it binds every interface."""

import sys
from typing import Any

import kserve
from kserve.protocol.dataplane import DataPlane
from kserve.protocol.model_repository_extension import ModelRepositoryExtension
from kserve.protocol.rest.server import RESTServer


class Identity(kserve.Model):  # type: ignore[misc]
    async def predict(self, payload: Any, headers: Any = None) -> Any:
        x = payload.inputs[0].as_numpy()
        output = kserve.InferOutput("output", list(x.shape), "FP32", x)
        return kserve.InferResponse(
            payload.id or "", self.name, [output], requested_outputs=payload.request_outputs
        )


if __name__ == "__main__":
    models = kserve.ModelRepository()
    models.update(model := Identity("identity"))
    model.ready = True
    plane, extension = DataPlane(models), ModelRepositoryExtension(models)
    server = RESTServer("kserve.model_server:app", plane, extension, int(sys.argv[1]))
    server.config.host, server.config.access_log = "127.0.0.1", False
    server.run()
