"""Triton's HTTP client against a worker. It runs in an environment of its own."""

import sys
from pathlib import Path

import numpy as np
from tritonclient import http as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype, shared_memory

client = triton.InferenceServerClient(sys.argv[1].removeprefix("http://"), concurrency=4)


def auth():
    """New each time, since the client adds the headers of a request to those that it is given."""
    return {"headers": {"Authorization": "Bearer sesame"}}


def given(array, name="x", binary=True):
    described = triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype))
    return described.set_data_from_numpy(array, binary_data=binary)


def refusal(call):
    try:
        call()
    except InferenceServerException as error:
        return error.status(), error.message().rpartition(" ")[2]
    raise AssertionError("it was not refused")


assert client.is_server_live()
assert client.is_server_ready()
assert client.is_model_ready("half", "2", **auth())
assert not client.is_model_ready("absent", **auth())
assert client.get_server_metadata(**auth())["name"] == "outboard-pytorch"
assert client.get_model_metadata("half", **auth())["inputs"][0]["shape"] == [-1, 1]
assert client.get_model_config("half", "2", **auth())["max_batch_size"] == 0

for dtype in ("bool", "uint8", "int32", "int64", "uint64", "float16", "float32", "float64"):
    for shape in ((), (0, 3), (2, 3)):
        for binary in (True, False):
            x = (np.arange(np.prod(shape, dtype=int)) + 1).reshape(shape).astype(dtype)
            outputs = [triton.InferRequestedOutput("output", binary_data=binary)]
            result = client.infer("echo", [given(x, binary=binary)], outputs=outputs, **auth())
            np.testing.assert_array_equal(result.as_numpy("output"), x, strict=True)

odd = np.float32([np.nan, np.inf, -np.inf, 0.1])
in_json = [triton.InferRequestedOutput("output", binary_data=False)]
result = client.infer("echo", [given(odd, binary=False)], outputs=in_json, **auth())
np.testing.assert_array_equal(result.as_numpy("output"), odd)

a = np.float32([[1, 2]])
for algorithm in ("gzip", "deflate"):
    result = client.infer(
        "arithmetic",
        [given(a, "b", binary=False), given(3 * a, "a")],
        outputs=[
            triton.InferRequestedOutput("sum", False),
            triton.InferRequestedOutput("difference"),
        ],
        request_id="7",
        request_compression_algorithm=algorithm,
        response_compression_algorithm=algorithm,
        **auth(),
    )
    assert result.get_response()["id"] == "7"
    assert result.as_numpy("sum").tolist() == [[4, 8]]
    assert result.as_numpy("difference").tolist() == [[2, 4]]

pending = [client.async_infer("echo", [given(a + n)], **auth()) for n in range(8)]
assert [each.get_result().as_numpy("output")[0, 0] for each in pending] == [*range(1, 9)]
assert client.get_inference_statistics("echo", **auth())["model_stats"][0]["inference_count"] > 8

region = shared_memory.create_shared_memory_region("r", "/outboard-http-scenario", 8)
try:
    shared_memory.set_shared_memory_region(region, [a])
    client.register_system_shared_memory("r", "/outboard-http-scenario", 8, **auth())
    placed = triton.InferInput("x", [1, 2], "FP32").set_shared_memory("r", 8)
    assert client.infer("echo", [placed], **auth()).as_numpy("output").tolist() == [[1, 2]]
    client.unregister_system_shared_memory(**auth())
    client.unregister_cuda_shared_memory(**auth())
finally:
    shared_memory.destroy_shared_memory_region(region)

files = {"file:1/model.pt": Path(sys.argv[2]).read_bytes()}
client.load_model("sent", config='{"instance_group": [{"count": 1}]}', files=files, **auth())
assert "sent" in [each["name"] for each in client.get_model_repository_index(**auth())]
client.unload_model("sent", **auth())
assert not client.is_model_ready("sent", **auth())

assert refusal(lambda: client.infer("absent", [given(a)], **auth())) == ("404", "(MODEL_NOT_FOUND)")
assert refusal(lambda: client.infer("half", [given(a)], **auth())) == ("400", "(INVALID_ARGUMENT)")
assert refusal(lambda: client.infer("echo", [given(a)])) == ("401", "(UNAUTHENTICATED)")
assert client.is_server_live()
