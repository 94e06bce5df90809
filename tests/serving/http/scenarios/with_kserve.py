"""KServe's REST client against a worker. It runs in an environment of its own."""

import asyncio
import sys

import httpx
import numpy as np
from kserve import InferenceRESTClient, InferInput, InferRequest, RESTConfig
from kserve.protocol.infer_type import RequestedOutput

URL, HEADERS = sys.argv[1], {"Authorization": "Bearer sesame"}


async def main():
    client = InferenceRESTClient(RESTConfig(protocol="v2", timeout=120))

    async def infer(model, request):
        return await client.infer(URL, request, model, headers=dict(HEADERS))

    assert await client.is_server_live(URL)
    assert await client.is_server_ready(URL)
    assert await client.is_model_ready(URL, "echo", headers=HEADERS)
    assert not await client.is_model_ready(URL, "absent", headers=HEADERS)

    for binary in (False, True):
        x = np.float32([[1, 2], [3, np.nan if binary else 4]])
        given = InferInput("x", [2, 2], "FP32")
        given.set_data_from_numpy(x, binary_data=binary)
        for wanted in (None, [RequestedOutput("output", {"binary_data": True})]):
            reply = await infer("echo", InferRequest("echo", [given], "7", request_outputs=wanted))
            assert reply.id == "7"
            np.testing.assert_array_equal(reply.outputs[0].as_numpy(), x)
    try:
        await infer("absent", InferRequest("absent", [given]))
    except httpx.HTTPStatusError as error:
        failure = error
    assert failure.response.status_code == 404
    assert "MODEL_NOT_FOUND" in str(failure)

    client = InferenceRESTClient(RESTConfig(protocol="v1", timeout=120))
    assert await infer("half", {"instances": [[2]]}) == {"predictions": [[4]]}


asyncio.run(main())
