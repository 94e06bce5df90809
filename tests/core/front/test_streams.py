"""A stream that waits for its client does not keep a lease."""

import queue
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import grpc
import pytest

from outboard.v1 import lease_pb2, tensor_pb2, worker_pb2
from outboard.v1.transfer_pb2 import (
    CopyAttachedRequest,
    DownloadRequest,
    TransferHeader,
    UploadRequest,
)
from tests.support import ROOT, Raw, eventually, is_gone, refused

LARGE = tensor_pb2.CreateTensorRequest(zeros={"dtype": "DATA_TYPE_UINT8", "shape": [64 << 20]})


@contextmanager
def stalled(raw, kind):
    if kind is DownloadRequest:
        request = DownloadRequest(handle=raw.call(LARGE).tensor.handle)
        next(call := raw.method(kind)(request, metadata=raw.metadata()))
        yield call
        return
    requests, method = queue.SimpleQueue(), raw.method(kind)
    if kind is UploadRequest:
        requests.put(UploadRequest(header=TransferHeader(size=100)))
        method = method.future
    try:
        yield method(iter(requests.get, None), metadata=raw.metadata())
    finally:
        requests.put(None)


@pytest.mark.parametrize("kind", [DownloadRequest, UploadRequest, CopyAttachedRequest])
def test_only_heartbeats_keep_the_lease_of_a_stalled_stream(workers, kind):
    with Raw(workers.addresses["tflite"]).open(ttl={"seconds": 1}) as raw:
        pid = raw.call(worker_pb2.GetInfoRequest()).lease_pid
        with stalled(raw, kind) as call:
            for _ in range(12):
                raw.call(lease_pb2.HeartbeatRequest())
                time.sleep(0.1)
            behind = raw.start(worker_pb2.GetInfoRequest())
            eventually(lambda: is_gone(pid))
            behind.exception()
            with refused("LEASE_EXPIRED"):
                raw.call(lease_pb2.HeartbeatRequest())
            with pytest.raises(grpc.RpcError):
                call.result() if kind is UploadRequest else list(call)


FROZEN = """
import os, signal, sys
from tests.core.front.test_streams import *
# With a window this large, the worker writes until the socket is full.
raw = Raw(sys.argv[1])
raw.channel = grpc.insecure_channel(sys.argv[1], [("grpc.http2.lookahead_bytes", 64 << 20)])
raw.open(ttl={"seconds": 1})
print(raw.call(worker_pb2.GetInfoRequest()).lease_pid, flush=True)
with stalled(raw, DownloadRequest) as call:
    next(call)
    os.kill(os.getpid(), signal.SIGSTOP)
"""


def test_a_frozen_client_on_a_socket_leaves_no_process_or_file(workers, ob):
    opened = Path(f"/proc/{ob.tflite.status().front_pid}/fd").iterdir()
    (scratch,) = {p.parent for fd in opened if (p := fd.resolve()).name == ".outboard-scratch"}
    before = set(scratch.iterdir())
    command = [sys.executable, "-c", FROZEN, workers.addresses["tflite"]]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=ROOT) as client:
        try:
            pid = int(client.stdout.readline())
            eventually(lambda: is_gone(pid) and set(scratch.iterdir()) <= before)
        finally:
            client.send_signal(signal.SIGKILL)


PAUSED = """
import os, signal, sys, outboard
ob = outboard.connect(tflite=sys.argv[1], options=outboard.Options(ttl=1))
tensor, pauses = ob.tflite.zeros(16 << 20), [signal.SIGSTOP]
print(ob.tflite.info().lease_pid, flush=True)
try:
    with outboard.transfer_progress(lambda *_: pauses and os.kill(os.getpid(), pauses.pop())):
        tensor.numpy()
except outboard.OutboardError as error:
    print(error.reason)
"""


def test_a_client_that_wakes_up_learns_that_its_lease_expired(workers):
    command = [sys.executable, "-c", PAUSED, workers.addresses["tflite"]]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as client:
        try:
            pid = int(client.stdout.readline())
            eventually(lambda: is_gone(pid))
        finally:
            client.send_signal(signal.SIGCONT)
        assert client.stdout.read() == "LEASE_EXPIRED\n"
