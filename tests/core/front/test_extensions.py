"""A front with more than one extension."""

import sys

import pytest

from outboard.inference.v1 import inference_pb2 as pb
from outboard_workers.core.front.auth import Access
from outboard_workers.core.front.identity import Role
from outboard_workers.core.front.router import Router
from outboard_workers.core.front.telemetry import Observers
from outboard_workers.core.settings import Settings
from tests.support import Raw, scrape

FRONT = """
import dataclasses, signal
from contextlib import suppress
from google.protobuf.descriptor_pool import DescriptorPool
from outboard.v1.worker_pb2 import GetStatusRequest
from outboard.wire.methods import method_for
from outboard_workers.core.common import logs
from outboard_workers.core.front.calls import ConcurrencyLimit
from outboard_workers.core.front.metrics import Reading
from outboard_workers.core.front.server import Front
from outboard_workers.core.settings import Settings
from outboard_workers.core.spec import WorkerSpec
from outboard_workers.serving.front.extension import Serving

class Mirror:
    problem = ""
    def __init__(self, front):
        self.limit, self.descriptors, self.started = ConcurrencyLimit(), DescriptorPool(), 0
        method = dataclasses.replace(method_for(GetStatusRequest), path="/test.Mirror/Reverse")
        front.router.add(method, lambda request, caller: request[::-1])
    def start(self): self.started += 1
    def readings(self): yield Reading("mirrors", "Started.", self.started)
    def close(self): pass

logs.configure_front("tflite", "text")
signal.signal(signal.SIGINT, signal.default_int_handler)
settings = Settings(listen="127.0.0.1:0", no_token=True, metrics_listen="127.0.0.1:0")
with suppress(KeyboardInterrupt), Front(WorkerSpec.named("tflite"), settings, Serving, Mirror):
    import time; time.sleep(600)
"""


def test_each_is_started_served_and_measured(serve):
    worker = serve("tflite", command=[sys.executable, "-c", FRONT])
    with Raw(worker.address) as raw:
        assert raw.channel.unary_unary("/test.Mirror/Reverse")(b"abc") == b"cba"
        assert raw.call(pb.ServerReadyRequest()).ready
    assert scrape(worker)["outboard_mirrors",] == 1


def test_two_cannot_serve_one_path():
    observers = Observers([], "none", lambda _: {})
    router = Router("tflite", Access(Settings(no_token=True)), observers)
    router.add_handler("/test.Mirror/Reverse", object(), Role.USER)
    with pytest.raises(LookupError, match="served twice"):
        router.add_handler("/test.Mirror/Reverse", object(), Role.USER)
