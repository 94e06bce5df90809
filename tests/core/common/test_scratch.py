"""A cleaner deletes a running worker's temporary files."""

import os
import shutil
import signal
import tempfile
from pathlib import Path

import grpc
import numpy as np
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import outboard
from outboard.tflite.v1.tflite_pb2 import LoadModelRequest
from outboard.v1.transfer_pb2 import TransferHeader, UploadRequest
from tests.hostile.packing import packed
from tests.hostile.samples import chain_of_nodes
from tests.support import Raw, eventually, refused

NEGATE = packed(chain_of_nodes(1))


@pytest.fixture
def folder(monkeypatch):
    """The temporary folder of a client and its workers, with a path short enough for a socket."""
    with tempfile.TemporaryDirectory() as name, monkeypatch.context() as patch:
        patch.setenv("TMPDIR", name)
        patch.setattr(tempfile, "tempdir", name)
        yield Path(name)


def is_ready(address):
    with grpc.insecure_channel(address) as channel:
        reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    return reply.status == reply.SERVING


def delete_all(folder):
    for each in folder.iterdir():
        shutil.rmtree(each, ignore_errors=True)


def delete_files(folder):
    for each in list(folder.rglob("*")):
        if not each.is_dir():
            each.unlink()


def test_a_local_worker_and_its_models_outlast_cleaning(folder):
    with outboard.local("tflite") as ob:
        socket = Path(ob.addresses["tflite"].removeprefix("unix:"))
        model = ob.tflite.load(NEGATE)
        model.publish("negate")
        front = psutil.Process(ob.tflite.status().front_pid)
        for clean in (delete_all, delete_files):
            clean(folder)
            assert list(ob.tflite.load(NEGATE).run([1]).values()) == [-1]
            model.publish(clean.__name__)
            ob.tflite.published(clean.__name__).unload()
            for process in front.children()[0].children():
                if process.pid != ob.tflite.info().lease_pid:
                    os.kill(process.pid, signal.SIGKILL)
            eventually(lambda: not ob.tflite.published("negate").is_ready())
            eventually(lambda: ob.tflite.published("negate").is_ready() and socket.exists())
            with Raw(ob.addresses["tflite"]).open(), ob.new_client() as other:
                assert list(other.tflite.published("negate").run(np.float32([2])).values()) == [-2]
    assert not list(folder.iterdir())


def test_what_cannot_be_put_back_is_reported(serve, tmp_path):
    worker = serve("tflite", env={"TMPDIR": str(tmp_path)})
    (scratch,) = tmp_path.glob("outboard-*")
    with Raw(worker.address).open() as raw:
        parts = [UploadRequest(header=TransferHeader(size=0)), UploadRequest(crc32=0)]
        handle = raw.stream(UploadRequest, parts).handle
        worker.process.send_signal(signal.SIGSTOP)
        shutil.rmtree(scratch)
        scratch.write_text("in the way")
        worker.process.send_signal(signal.SIGCONT)
        eventually(lambda: not is_ready(worker.address))
        scratch.unlink()
        eventually(lambda: is_ready(worker.address))
        with refused("INVALID_ARGUMENT", "deleted from the worker's temporary folder"):
            raw.call(LoadModelRequest(file={"handle": handle}))
