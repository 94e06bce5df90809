"""Every route, on one PyTorch worker. ``call`` holds each exchange to the OpenAPI document."""

import base64
import gzip
import json
import math
import secrets
import subprocess
import warnings
import zlib
from pathlib import Path

import numpy as np
import openapi_spec_validator
import pytest
import torch

from outboard_workers.core.front.identity import Role
from outboard_workers.serving.http.offload import INLINE_BYTES
from outboard_workers.serving.http.routes import ROUTES
from tests.pytorch.conftest import exported
from tests.serving.http.client import TOKEN, VISITOR, HttpWorker, answer_on, head, tensor
from tests.serving.test_protocol import Arithmetic, Echo, Tally
from tests.support import eventually, installed, scrape, tool

SCENARIOS = Path(__file__).parent / "scenarios"
ECHO, PREDICT = "/v2/models/echo/infer", "/v1/models/arithmetic:predict"
PAIR = "".join(f'inputs.{name} = {{dtype = "float32", shape = [-1, 2]}}\n' for name in "ab")


class Half(torch.nn.Module):
    def __init__(self, plus):
        super().__init__()
        self.plus = plus

    def forward(self, x):
        return x / 2 + self.plus


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    modules = {
        "echo.pt": Echo(),
        "arithmetic.pt": Arithmetic(),
        "half/2/model.pt": Half(2),
        "half/3/model.pt": Half(3),
    }
    with warnings.catch_warnings(action="ignore"):
        for name, module in modules.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            torch.jit.save(torch.jit.script(module), folder / name)
    (folder / "arithmetic.toml").write_text(PAIR)
    (folder / "half.toml").write_text(
        'versions = 2\ninputs.x = {dtype = "float32", shape = [-1, 1]}'
    )
    flags = ("--models", folder, "--shared-memory", "--metrics-listen=127.0.0.1:0")
    served = HttpWorker("pytorch", *flags)
    served.folder = folder
    yield served
    served.stop()


def echoed(worker, given):
    (output,) = worker.call(ECHO, {"inputs": [given]})["outputs"]
    return output["datatype"], output["shape"], output["data"]


def test_flat_or_nested_data_with_or_without_its_type_and_shape(worker):
    for given in (
        tensor([1, 2, 3, 4], "FP32", [2, 2]),
        tensor([[1, 2], [3, 4]], "FP32", [2, 2]),
        tensor([[1, 2], [3, 4]]),
    ):
        assert echoed(worker, given) == ("FP32", [2, 2], [1, 2, 3, 4])
    assert echoed(worker, tensor([7], "INT8", [])) == ("INT8", [], [7])
    assert echoed(worker, tensor([], "FP16", [0, 3])) == ("FP16", [0, 3], [])
    assert echoed(worker, tensor([2**63 - 1, "-5"], "INT64"))[2] == [2**63 - 1, -5]
    assert echoed(worker, tensor([math.nan, "-Infinity"]))[2] == ["NaN", "-Infinity"]


def test_the_id_the_version_and_the_chosen_outputs(worker):
    inputs = [tensor([[1, 1]], name="b"), tensor([[3, 4]], "FP64", name="a", convert=True)]
    body = {"id": "é", "inputs": inputs, "outputs": [{"name": "difference"}]}
    assert worker.call("/v2/models/arithmetic/versions/1/infer", body) == {
        "model_name": "arithmetic",
        "model_version": "1",
        "id": "é",
        "outputs": [{"name": "difference", "datatype": "FP32", "shape": [1, 2], "data": [2, 3]}],
    }


def test_large_json_is_handled_outside_the_front_with_the_same_result(worker):
    x = np.random.default_rng(0).normal(size=INLINE_BYTES // 2).astype("float32")
    answer = worker.send("POST", ECHO, json.dumps({"inputs": [tensor(x.tolist())]}))
    np.testing.assert_array_equal(np.float32(answer.json["outputs"][0]["data"]), x)
    worker.refuses(ECHO, {"inputs": [tensor([*x.tolist(), 1e39])]}, "cannot hold")
    (helper,) = (each for each in worker.descendants() if "offload" in " ".join(each.cmdline()))
    assert TOKEN not in helper.environ().values()


@pytest.mark.parametrize(
    "pack", [("identity", bytes), ("gzip", gzip.compress), ("deflate", zlib.compress)]
)
def test_binary_tensors_beside_json(worker, pack):
    a = np.arange(600_000, dtype="float32").reshape(-1, 2)
    inputs = [tensor(None, "FP32", a.shape, name, binary_data_size=a.nbytes) for name in "ab"]
    text = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}}).encode()
    answer = worker.send(
        "POST",
        "/v2/models/arithmetic/infer",
        pack[1](text + (3 * a).tobytes() + a.tobytes()),
        inference_header_content_length=len(text),
        content_encoding=pack[0],
    )
    split = int(answer.headers["inference-header-content-length"])
    outputs = json.loads(answer.content[:split])["outputs"]
    assert [each["parameters"] for each in outputs] == [{"binary_data_size": a.nbytes}] * 2
    assert answer.content[split:] == (4 * a).tobytes() + (2 * a).tobytes()


def test_shared_memory(worker):
    path, region = Path(f"/dev/shm/test-{secrets.token_hex(8)}"), "/v2/systemsharedmemory/region/r"
    path.write_bytes(np.float32([1, 2, 0, 0]).tobytes())
    place = {"shared_memory_region": "r", "shared_memory_byte_size": 8}
    body = {
        "inputs": [tensor(None, "FP32", [2], **place)],
        "outputs": [{"name": "output", "parameters": {**place, "shared_memory_offset": 8}}],
    }
    try:
        worker.call(f"{region}/register", {"key": f"/{path.name}", "byte_size": 16})
        assert worker.call(f"{region}/status")[0]["byte_size"] == 16
        worker.call(ECHO, body, status=403, token=VISITOR)
        worker.call(ECHO, body)
        assert np.fromfile(path, "float32").tolist() == [1, 2, 1, 2]
    finally:
        path.unlink()
        worker.call(f"{region}/unregister", method="POST")
    assert worker.call("/v2/systemsharedmemory/status") == []


@pytest.mark.parametrize(
    ("body", "match"),
    [
        (b"", "not JSON"),
        (b"[]", "must be an object"),
        ({"input": []}, "unknown key 'input'"),
        ({"inputs": [{"name": "a"}]}, "needs one of 'data'"),
        ({"inputs": [tensor([[1, 2]], name="a")]}, "no tensor is given for 'b'"),
        ({"inputs": [tensor([[1, 2]], "INT8", name=name) for name in "ab"]}, "must be FP32"),
        ({"inputs": [tensor([1, 2, 3], "FP32", [2, 2])]}, r"shape \[2, 2\], and its data \[3\]"),
        ({"inputs": [tensor([[1, 2, 3]] * 2, "FP32", [3, 2])]}, r"its data \[2, 3\]"),
        ({"inputs": [tensor([300], "UINT8")]}, "cannot hold 300"),
        ({"inputs": [tensor([1], "FP32", [-1])]}, "negative"),
        ({"inputs": [tensor(None, "FP32", [1], binary_data_size=4)]}, "0 bytes follow"),
    ],
)
def test_a_wrong_request_is_told_why(worker, body, match):
    worker.refuses("/v2/models/arithmetic/infer", body, match)


def test_metadata_config_and_statistics_are_as_tritons(worker):
    assert "binary_tensor_data" in worker.call("/v2")["extensions"]
    assert worker.call("/v2/models/half/versions/2")["versions"] == ["2", "3"]
    assert worker.call("/v2/models/half/config")["input"] == [
        {"name": "x", "data_type": "TYPE_FP32", "dims": [-1, 1]}
    ]

    def count():
        return worker.call("/v2/models/half/versions/2/stats")["model_stats"][0]["inference_count"]

    before = count()
    worker.call("/v2/models/half/versions/2/infer", {"inputs": [tensor([[1]])]})
    assert count() == before + 1
    assert (
        worker.call("/v2/models/half/versions/9/ready", status=404)["reason"] == "MODEL_NOT_FOUND"
    )


def test_the_repository(worker):
    content = base64.b64encode((worker.folder / "echo.pt").read_bytes()).decode()
    name = "a%20b%2Fc"
    worker.call(f"/v2/repository/models/{name}/load", {"parameters": {"file:4/model.pt": content}})
    entry = {"name": "a b/c", "version": "4", "state": "READY", "reason": ""}
    assert entry in worker.call("/v2/repository/index", {"ready": True})
    assert worker.call(f"/v1/models/{name}:predict", {"inputs": 1.5}) == {"outputs": 1.5}
    worker.call(
        f"/v2/repository/models/{name}/unload", {"parameters": {"unload_dependents": False}}
    )
    worker.call(f"/v2/models/{name}/ready", status=404)


def test_predict_as_tensorflow_servings_manual_shows(worker):
    assert worker.call("/v1/models/half/versions/3") == {
        "model_version_status": [
            {
                "version": "3",
                "state": "AVAILABLE",
                "status": {"error_code": "OK", "error_message": ""},
            }
        ]
    }
    rows = {"instances": [1.0, 2.0, 5.0]}
    assert worker.call("/v1/models/half:predict", rows) == {"predictions": [3.5, 4.0, 5.5]}
    assert worker.call("/v1/models/half/versions/2:predict", rows) == {"predictions": [2.5, 3, 4.5]}
    assert worker.call("/v1/models/half:predict", {"inputs": {"x": [[1]]}}) == {"outputs": [[3.5]]}
    assert worker.call("/v1/models/absent:predict", rows, 404)["error"]


def test_predict_in_rows_and_columns(worker):
    rows = [{"a": [1, 2], "b": [1, 1]}, {"b": [0, 0], "a": [5, 6]}]
    assert worker.call(PREDICT, {"instances": rows, "signature_name": "serving_default"}) == {
        "predictions": [
            {"sum": [2, 3], "difference": [0, 1]},
            {"sum": [5, 6], "difference": [5, 6]},
        ]
    }
    assert worker.call(PREDICT, {"inputs": {"a": [[1, 2]], "b": [[1, 1]]}}) == {
        "outputs": {"sum": [[2, 3]], "difference": [[0, 1]]}
    }
    answer = worker.send("POST", "/v1/models/echo:predict", '{"instances": [NaN, -Infinity]}')
    assert answer.content == b'{"predictions":[NaN,-Infinity]}'
    worker.refuses(PREDICT, {"instances": [[1, 2]]}, "by name")
    worker.refuses(PREDICT, {"instances": [*rows, {"a": [1, 2]}]}, "instance 2")
    worker.refuses(PREDICT, {"instances": rows, "inputs": {}}, "either")
    worker.refuses(PREDICT, {"instances": rows, "signature_name": "x"}, "signature", "UNSUPPORTED")


def test_a_signature_is_tensorflows_message(worker):
    described = worker.call("/v1/models/half/metadata")
    assert described["model_spec"] == {"name": "half", "signature_name": "", "version": "3"}
    signature = described["metadata"]["signature_def"]["signature_def"]["serving_default"]
    sizes = [{"size": "-1", "name": ""}, {"size": "1", "name": ""}]
    assert signature["inputs"] == {
        "x": {
            "dtype": "DT_FLOAT",
            "tensor_shape": {"dim": sizes, "unknown_rank": False},
            "name": "x",
        }
    }


def test_the_document_is_valid_and_lists_exactly_the_routes(worker):
    openapi_spec_validator.validate(worker.document)
    listed = {(m.upper(), path) for path, each in worker.document["paths"].items() for m in each}
    assert listed == {(route.method, route.path) for route in ROUTES}
    assert worker.send("POST", "/v1/models/half:classify").status == 404
    wrong = worker.send("GET", PREDICT)
    assert (wrong.status, wrong.headers["allow"]) == (405, "POST")


@pytest.mark.parametrize("route", ROUTES, ids=lambda route: route.pattern)
def test_each_route_admits_its_role_and_no_lesser(worker, route):
    name = "absent" if route.role is Role.USER else "half"
    path = route.path.format(name=name, version=3)
    for role, token, status in ((Role.STRANGER, "guess", 401), (Role.INFERENCE, VISITOR, 403)):
        if role < route.role:
            worker.call(path, method=route.method, status=status, token=token)
    token = {Role.STRANGER: None, Role.INFERENCE: VISITOR, Role.USER: TOKEN}[route.role]
    answer = worker.send(route.method, path, token=token)
    assert answer.reason in (None, "INVALID_ARGUMENT", "MODEL_NOT_FOUND")
    assert answer.status == 200 or route.takes or name == "absent"
    worker.call(path, method=route.method, status=answer.status, token=token)


def test_a_stranger_is_refused_before_its_body_and_gets_no_cors(worker):
    with worker.dial() as connection:
        connection.sendall(head(ECHO, 1 << 20, token="guess", expect="100-continue"))
        assert connection.recv(12) == b"HTTP/1.1 401"
    assert worker.send("POST", ECHO, bytes(8 << 20), token=None).status == 401
    for method in ("OPTIONS", "GET"):
        answer = worker.send(method, "/v2", origin="http://page.test")
        assert not [name for name in answer.headers if name.lower().startswith("access-control")]


def test_requests_in_chunks_and_in_a_row_on_one_connection(worker):
    body = b'{"instances": [2]}'
    with worker.dial() as connection:
        for _ in range(2):
            connection.sendall(head("/v1/models/half:predict", None, transfer_encoding="chunked"))
            connection.sendall(b"%x\r\n%s\r\n0\r\n\r\n" % (len(body), body))
            assert answer_on(connection).json == {"predictions": [4]}


def test_a_large_request_may_follow_a_large_reply_at_once(worker):
    size = 3 << 20
    given = tensor(None, "UINT8", [size], binary_data_size=size)
    text = json.dumps({"inputs": [given], "parameters": {"binary_data_output": True}}).encode()
    start = head(ECHO, len(text) + size, inference_header_content_length=len(text))
    with worker.dial() as connection:
        for _ in range(10):
            connection.sendall(start + text + bytes(size))
            assert answer_on(connection).content.endswith(bytes(size))


def test_calls_are_counted_and_failures_logged(worker):
    key = ("outboard_calls_total", "NOT_FOUND", "HTTP/GetModelStatus")
    before = scrape(worker).get(key, 0)
    answer = worker.send("GET", "/v1/models/private-name", x_request_id="abc-1")
    assert answer.headers["x-request-id"] == "abc-1"
    line = worker.logged(r"(request_id=abc-1 .*)")
    assert "method=HTTP/GetModelStatus model=private-name caller=full-token " in line
    assert "status=404 code=NOT_FOUND reason=MODEL_NOT_FOUND" in line
    eventually(lambda: scrape(worker).get(key) == before + 1)


@pytest.mark.large
def test_a_sequence_keeps_its_state(worker):
    with worker.connect() as ob:
        ob.pytorch.load(exported(Tally(), torch.ones(2))).publish("tally")
    for start, total in ((True, 3), (False, 6), (True, 3)):
        parameters = {"sequence_id": 7, "sequence_start": start}
        body = {"inputs": [tensor([1, 2])], "parameters": parameters}
        assert worker.call("/v2/models/tally/infer", body)["outputs"][0]["data"] == [total]


@pytest.mark.large
@pytest.mark.parametrize("client", ["triton", "kserve"])
def test_another_projects_client_works_unmodified(worker, client):
    python = installed("inference-clients/bin/python")
    command = [python, SCENARIOS / f"with_{client}.py", worker.url, worker.folder / "echo.pt"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.mark.large
@pytest.mark.parametrize("program", ["curl", "node", "java"])
def test_a_languages_own_client_works_with_its_defaults(worker, program, tmp_path):
    def post(path, body, token=TOKEN):
        (file := tmp_path / "body").write_text(json.dumps(body))
        arguments = {
            "curl": ["-s", "-w", "\n%{http_code}", "-d", f"@{file}", "--oauth2-bearer", token],
            "node": [SCENARIOS / "post.mjs", file, token],
            "java": [SCENARIOS / "Post.java", file, token],
        }[program]
        command = [tool(program), *arguments, worker.url + path]
        text, status = subprocess.check_output(command, text=True).rsplit(maxsplit=1)
        return int(status), json.loads(text)

    many = [1.5] * 500_000
    assert post(ECHO, {"inputs": [tensor(many)]})[1]["outputs"][0]["data"] == many
    assert post("/v1/models/half:predict", {"instances": [1]}) == (200, {"predictions": [3.5]})
    status, refusal = post(ECHO, {"inputs": [tensor(many)]}, "guess")
    assert (status, refusal["reason"]) == (401, "UNAUTHENTICATED")
