"""The front's own way of serving unary calls, against grpcio's."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import psutil
import pytest

from outboard.v1 import tensor_pb2, worker_pb2
from outboard.wire.methods import method_for
from outboard_workers.core.front import fast_unary
from tests.support import Raw, eventually

READ = method_for(tensor_pb2.ReadTensorRequest).path
REQUEST = tensor_pb2.ReadTensorRequest(tensor={"numbers": [1]}).SerializeToString()


def test_the_pinned_grpcio_is_the_one_that_it_was_written_for():
    assert fast_unary.is_usable(), "check fast_unary.py against this grpcio, and move its version"


def test_another_grpcio_turns_it_off_and_the_log_says_so(serve):
    start = "import grpc, runpy, sys; grpc.__version__ = '1.860.0'; del sys.argv[1]; "
    command = [sys.executable, "-c", start + "runpy.run_module('outboard_workers', {}, '__main__')"]
    worker = serve("tflite", command=command)
    assert "slower public API, as this is grpcio 1.860.0" in worker.log
    with Raw(worker.address) as raw:
        assert raw.call(worker_pb2.GetStatusRequest()).ready


def test_a_caller_cannot_tell_the_two_apart(serve):
    def outcomes(worker):
        with Raw(worker.address, authorization="Bearer sesame").open() as raw:
            headers = [*raw.metadata(), ("x-request-id", "1")]
            unary, streamed = raw.channel.unary_unary(READ), raw.channel.stream_unary(READ)
            calls = [
                unary.future(REQUEST, metadata=headers),
                unary.future(REQUEST, metadata=headers, compression=grpc.Compression.Gzip),
                unary.future(b"\xff", metadata=headers),
                unary.future(REQUEST, metadata=headers[1:]),
                streamed.future(iter([]), metadata=headers),
                unary.future(bytes((128 << 20) + 1), metadata=headers),
            ]
            return [
                (call.code(), call.trailing_metadata(), None if call.exception() else call.result())
                for call in calls
            ]

    ours, plain = (outcomes(serve("tflite", *f, token="sesame")) for f in ([], ["--plain-grpc"]))
    assert ours == plain
    assert [code.name for code, *_ in ours] == [
        "OK",
        "OK",
        "INVALID_ARGUMENT",
        "UNAUTHENTICATED",
        "UNIMPLEMENTED",
        "RESOURCE_EXHAUSTED",
    ]


@pytest.mark.parametrize("token", ["sesame", "wrong"])
def test_calls_that_never_send_their_message_hold_up_nobody(serve, token):
    worker = serve("tflite", token="sesame")
    front, silence = psutil.Process(worker.process.pid), threading.Event()
    before = front.num_threads()
    with (
        Raw(worker.address, authorization=f"Bearer {token}") as slow,
        Raw(worker.address, authorization="Bearer sesame") as other,
        ThreadPoolExecutor(8) as threads,
    ):
        begin = slow.channel.stream_unary(READ).future
        calls = [begin(iter(silence.wait, True), metadata=slow.metadata()) for _ in range(60)]
        if token == "wrong":
            assert {call.code() for call in calls} == {grpc.StatusCode.UNAUTHENTICATED}
        else:
            eventually(lambda: front.num_threads() > before + 50)
        statuses = threads.map(other.call, [worker_pb2.GetStatusRequest()] * 50)
        assert all(status.ready for status in statuses)
        for call in calls:
            call.cancel()
        silence.set()
    eventually(lambda: front.num_threads() < before + 25)
