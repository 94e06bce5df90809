"""Run by test_protocol.py, in an environment that has KServe's client."""

import asyncio
import sys

import numpy as np
from kserve import InferenceGRPCClient, InferInput, InferRequest
from kserve.protocol.grpc import grpc_predict_v2_pb2 as theirs
from kserve.protocol.infer_type import RequestedOutput

auth = {"headers": [("authorization", "Bearer sesame")]}
a, b = np.arange(8, dtype="float32").reshape(2, 4), np.ones((2, 4), "float32")


def tensor(name, array, raw):
    made = InferInput(name, list(array.shape), "FP32")
    made.set_data_from_numpy(array, binary_data=raw)
    return made


async def main():
    async with InferenceGRPCClient(sys.argv[1]) as client:
        assert await client.is_server_live(**auth)
        assert not await client.is_server_ready(**auth)  # The model "training" is refused.
        assert await client.is_model_ready("arithmetic", **auth)
        for raw in (True, False):
            inputs = [tensor("a", a, raw), tensor("b", b, raw)]
            wanted = [RequestedOutput("difference")]
            request = InferRequest("arithmetic", inputs, request_id="7", request_outputs=wanted)
            response = await client.infer(request, **auth)
            assert response.id == "7"
            np.testing.assert_array_equal(
                response.get_output_by_name("difference").as_numpy(), a - b
            )

        # Its library has these two only as stubs, with fields of its own.
        stub, metadata = client._client_stub, auth["headers"]
        unload = theirs.RepositoryModelUnloadRequest(model_name="arithmetic")
        assert (await stub.RepositoryModelUnload(unload, metadata=metadata)).isUnloaded
        assert not await client.is_model_ready("arithmetic", **auth)
        load = theirs.RepositoryModelLoadRequest(model_name="arithmetic")
        assert (await stub.RepositoryModelLoad(load, metadata=metadata)).isLoaded
        assert await client.is_model_ready("arithmetic", **auth)


asyncio.run(main())
