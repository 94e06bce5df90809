import base64
import json
import subprocess

import pytest
from google.rpc import error_details_pb2, status_pb2

from outboard.caffe.v1 import caffe_pb2
from outboard.errors import OutboardError
from outboard.v1 import handle_pb2, tensor_pb2
from outboard.wire import WORKERS
from outboard_workers.core.spec import WorkerSpec
from tests.support import Raw, refused, tool


def grpcurl(address, *arguments, request=None, lease=None):
    command = [tool("grpcurl"), "-plaintext"]
    if request is not None:
        command += ["-d", json.dumps(request)]
    if lease:
        command += ["-H", f"outboard-lease: {lease}"]
    done = subprocess.run([*command, address, *arguments], capture_output=True, text=True)
    return json.loads(done.stdout) if done.stdout.startswith("{") else done.stdout + done.stderr


@pytest.mark.parametrize("worker", WORKERS)
def test_grpcurl_finds_every_method_with_no_files(workers, worker):
    address = workers.addresses[worker]
    described = grpcurl(address, "describe")
    for method in WorkerSpec.named(worker).methods:
        assert f"rpc {method.name} (" in described
    assert grpcurl(address, "grpc.health.v1.Health/Check") == {"status": "SERVING"}


def test_grpcurl_parses_a_net_in_one_call(workers):
    content = base64.b64encode(b'input: "x" input_shape { dim: 7 }').decode()
    reply = grpcurl(
        workers.addresses["caffe"],
        "outboard.caffe.v1.CaffeService/InspectNet",
        request={"source": {"definition": {"content": content}}},
    )
    assert reply["net"]["blobs"][0]["shape"] == ["7"]


def test_grpcurl_runs_a_batch_and_reads_an_error(workers):
    address = workers.addresses["caffe"]
    lease = grpcurl(address, "outboard.v1.LeaseService/OpenLease", request={"ttl": "9s"})[
        "lease_id"
    ]
    prefix = "type.googleapis.com/outboard.v1."
    numbers = {"dtype": "DATA_TYPE_UINT8", "shape": [2], "numbers": [104, 105]}
    steps = [
        {"@type": prefix + "CreateTensorRequest", "copy_of": numbers},
        {"@type": prefix + "ReadTensorRequest", "tensor": {"handle": {"from_step": {}}}},
    ]
    method = "outboard.v1.BatchService/RunBatch"
    reply = grpcurl(address, method, request={"steps": steps}, lease=lease)
    assert base64.b64decode(reply["results"][1]["tensor"]["data"]) == b"hi"
    assert '"reason": "LEASE_REQUIRED"' in grpcurl(address, method, request={})


def test_an_error_has_a_canonical_code_and_an_error_info(raw):
    with refused("HANDLE_UNKNOWN") as caught:
        raw.call(handle_pb2.RetainRequest(handle={"id": 2**60}))
    status = status_pb2.Status.FromString(
        dict(caught.value.trailing_metadata())["grpc-status-details-bin"]
    )
    info = error_details_pb2.ErrorInfo()
    assert status.details[0].Unpack(info)
    assert (caught.value.code().name, status.code) == ("NOT_FOUND", 5)
    assert (info.reason, info.domain) == ("HANDLE_UNKNOWN", "outboard")


def test_a_long_message_with_control_characters_arrives_as_one_line(ob):
    net = ob.caffe.load(b'input: "x" input_shape { dim: 7 }')
    with pytest.raises(OutboardError, match="no layer") as caught:
        net.params("\x1b[2J\n" + "\u2603" * 100_000)
    assert caught.value.reason == "INVALID_ARGUMENT"
    assert caught.value.message.isprintable()


def test_bytes_that_are_no_request_and_another_workers_method(raw):
    for path in ("/outboard.v1.TensorService/CreateTensor", "/outboard.v1.LeaseService/OpenLease"):
        with refused("INVALID_ARGUMENT", "does not parse"):
            raw.channel.unary_unary(path)(b"\xff\xff", metadata=raw.metadata())
    with refused("UNSUPPORTED", "this is the tflite worker"):
        raw.call(caffe_pb2.InspectNetRequest())
    raw.call(tensor_pb2.CreateTensorRequest(copy_of={"numbers": [1]}))


@pytest.mark.parametrize("worker", WORKERS)
def test_an_empty_request_is_never_the_workers_fault(workers, worker):
    with Raw(workers.addresses[worker]).open() as raw:
        for method in WorkerSpec.named(worker).methods:
            if "Lease" not in method.name and not (
                method.client_streaming or method.server_streaming
            ):
                error = raw.start(method.request()).exception()
                assert not error or error.code().name == "INVALID_ARGUMENT", error.details()
