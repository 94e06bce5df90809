"""What the scenarios need around them: replicas, and the faults that they ask for."""

import os
import signal
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import islice

import grpc
import numpy as np

from outboard.pytorch.v1.jobs_pb2 import WatchJobResponse
from outboard.v1.constants_pb2 import ClientPolicy
from tests.faults.relay import Relay
from tests.hub.server import files_of
from tests.languages.conftest import TOKEN
from tests.network import free_port
from tests.pytorch.tasks import tiny
from tests.serving.test_state import Total, scripted
from tests.support import Served

CONNECTION_AGE = 2
_LONG_CALL_SECONDS = CONNECTION_AGE + ClientPolicy().keepalive_time_ms / 1000 + 2


class Replicas:
    """Two TFLite workers with one store, set up as the chart would. They serve "net"."""

    def __init__(self, store, files):
        self._store = store
        self.workers = [self._start(free_port()) for _ in range(2)]
        with self.workers[0].connect() as ob:
            ob.tflite.publish("net", files / "net.tflite")

    def calls(self):
        """How often each has run "net"."""

        def count(worker):
            with worker.connect() as ob:
                return ob.tflite.list_models("net").models[0].versions[0].calls

        return np.array([count(each) for each in self.workers])

    def kill(self):
        self.workers[0].process.kill()
        self.workers[0].stop()

    def revive(self):
        self.workers[0] = self._start(self.workers[0].address.rpartition(":")[2])

    def close(self):
        for each in self.workers:
            each.stop()

    def _start(self, port):
        flags = ["--listen", f"127.0.0.1:{port}", "--advertise", f"localhost:{port}"]
        flags += ["--store", self._store, "--connection-age", CONNECTION_AGE]
        return Served("tflite", *flags, token=TOKEN)


class Stage(ExitStack):
    """One run of one scenario. Each method that begins with "for_" prepares that scenario."""

    def __init__(self, served, replicas, hub, files):
        super().__init__()
        self.name = uuid.uuid4().hex
        self._served, self._hub, self._files = served, hub, files
        self.addresses = {name: each.address for name, each in served.items()}
        self._replicas = replicas
        self._actions = {
            "freeze": lambda pid: os.kill(pid, signal.SIGSTOP),
            "thaw": lambda pid: os.kill(pid, signal.SIGCONT),
        }

    def ask(self, action, pid):
        self._actions[action](pid)

    def for_replica_dies(self):
        replicas = self._replicas()
        balancer = self.enter_context(Relay(*(each.address for each in replicas.workers)))
        self.addresses["tflite"], before = balancer.address, replicas.calls()

        def check(_):
            assert (replicas.calls() > before).all()

        def kill(_):
            replicas.kill()
            self.callback(replicas.revive)

        self._actions |= {"check that both answered": check, "kill one": kill}

    def for_tasks(self):
        makers = {"classifier": tiny.classifier, "reranker": tiny.reranker}
        with self._served["pytorch"].connect() as ob:
            for name, make in (makers | {"pictures": tiny.image_classifier}).items():
                if not (folder := self._files / name).exists():
                    ob.pytorch.publish(name, make(folder), engine="eager")

    def for_sequence(self):
        with self._served["pytorch"].connect() as ob:
            if not any(each.name == "sum" for each in ob.pytorch.published_models()):
                ob.pytorch.load(scripted(Total())).publish("sum")

    def for_hub(self):
        self._hub.push(f"loaded/{self.name}", files_of(self._files / "embedder"))
        self._hub.push(f"tuned/{self.name}", files_of(self._files / "encoder"))

    def for_interrupted_watch(self):
        """A proxy that is reloaded under a stream resets it, and may give any status."""
        endings = iter([None, grpc.StatusCode.INTERNAL, grpc.StatusCode.UNKNOWN])

        def watch(_, context):
            yield WatchJobResponse(status={"state": "JOB_STATE_RUNNING"}).SerializeToString()
            for code in islice(endings, 1):
                time.sleep(0.1)  # A reset drops what the client has yet to read.
                return context.abort(code, "reset") if code else context.cancel()
            ended = {"state": "JOB_STATE_SUCCEEDED", "end_time": {"seconds": 1}}
            yield WatchJobResponse(status=ended).SerializeToString()

        proxy = grpc.server(self.enter_context(ThreadPoolExecutor(1)))
        methods = {"WatchJob": grpc.unary_stream_rpc_method_handler(watch)}
        service = grpc.method_handlers_generic_handler("outboard.pytorch.v1.JobService", methods)
        proxy.add_generic_rpc_handlers([service])
        self.addresses["pytorch"] = f"127.0.0.1:{proxy.add_insecure_port('127.0.0.1:0')}"
        proxy.start()
        self.callback(proxy.stop, None)

    def for_stopped_job(self):
        relay = self.enter_context(Relay(self.addresses["pytorch"]))
        self.addresses["pytorch"] = relay.address
        self._actions["cut the connections"] = lambda _: relay.cut_all()
        self.callback(self._cancel_jobs)

    def _cancel_jobs(self):
        with self._served["pytorch"].connect() as ob:
            for each in ob.pytorch.jobs():
                ob.pytorch.job(each.name).cancel()

    def for_restart(self):
        replicas = self._replicas()
        self.addresses["tflite"] = replicas.workers[0].address
        self._actions["restart"] = lambda _: (replicas.kill(), replicas.revive())

    def for_lost_reply(self):
        relay = self.enter_context(Relay(self.addresses["pytorch"]))
        self.addresses["pytorch"], asked = relay.address, []

        def check():
            assert relay.faults == len(asked) > 0

        self._actions["lose a reply"] = lambda _: asked.append(relay.lose_reply())
        self.callback(check)

    def for_long_call(self):
        self.addresses["tflite"] = self._replicas().workers[1].address

        def freeze(pid):
            self.ask("freeze", pid)
            threading.Timer(_LONG_CALL_SECONDS, self.ask, ["thaw", pid]).start()

        self._actions["freeze for a while"] = freeze
