"""Clients that do mixed work, and check every answer."""

import random
import threading
import traceback
from collections import Counter

import grpc
import numpy as np

import outboard
from outboard.errors import LeaseLostError
from outboard.inference.v1.inference_pb2 import ModelInferRequest
from outboard.pytorch import SGD, layers
from outboard.v1 import worker_pb2
from tests.support import SEED, Raw

PUBLISHED = "model"
#: No job comes near this, so one that reaches it has hung.
DEADLINE_SECONDS = 120
_NUMBERS = np.random.default_rng(SEED)
_IMAGE = _NUMBERS.random((1, 8, 8, 1), np.float32)
INPUTS = {
    "pytorch": _NUMBERS.random((4, 16), np.float32),
    "tensorflow": _IMAGE,
    "tflite": _IMAGE,
    "caffe": _NUMBERS.random((1, 3, 32, 32), np.float32),
}
#: Eight slots of the shared memory, which has four, or 32 chunks.
LARGE = _NUMBERS.integers(1 << 30, size=8 << 20, dtype=np.int32)


def load_model(worker, name, files):
    match name:
        case "pytorch":
            worker.seed(0)
            hidden = [layers.Linear(out_features=256), layers.Activation(name="relu")]
            return worker.build(16, [*hidden, layers.Linear(out_features=4)])
        case "tensorflow":
            return worker.load(files / "edges")
        case "tflite":
            return worker.load(files / "edges.tflite")
    return worker.load(files / "deploy.prototxt", files / "weights.caffemodel")


def inference_request(site):
    """For the published model, from a client that has only the messages."""
    x = INPUTS[site.name]
    tensor = {"datatype": "FP32", "shape": x.shape}
    return ModelInferRequest(
        model_name=PUBLISHED, inputs=[tensor], raw_input_contents=[x.tobytes()]
    )


def assert_same(outputs, expected):
    assert outputs.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_allclose(outputs[name], array, rtol=1e-4, atol=1e-6)


class Tenant:
    """One client. Each of its jobs leaves the lease as it was, but for the count that it keeps."""

    def __init__(self, site, dice, **options):
        self.site, self.dice = site, dice
        self.pid = self.job = None
        self.done = 0
        self._options = {"retry_for": DEADLINE_SECONDS, **options}
        self._ob = None

    def work(self):
        jobs = {
            self.run: 20,
            self.infer: 20,
            self.count: 20,
            self.batch: 10,
            self.specialty: 10,
            self.transfer: 4,
            self.reload: 2,
            self.call_the_pool: 2,
        }
        (job,) = self.dice.choices(list(jobs), jobs.values()) if self._ob else [self.open]
        self.job = job.__name__
        with outboard.deadline(DEADLINE_SECONDS):
            job()
        self.done += 1

    def open(self):
        ob = self.site.served.connect(**self._options)
        try:
            self.worker = getattr(ob, self.site.name)
            self.pid = self.worker.info().lease_pid
            self.model = load_model(self.worker, self.site.name, self.site.files)
            self._counted, self._counter = 0, self.worker.tensor([0])
        except BaseException:
            ob.close()
            raise
        self._ob = ob

    def close(self):
        if self._ob:
            self._ob.close()
        self._ob = self.pid = None

    def run(self, model=None):
        assert_same((model or self.model).run(INPUTS[self.site.name]), self.site.expected)

    def infer(self):
        self.run(self.worker.published(PUBLISHED))

    def count(self):
        assert self._counter.numpy() == [self._counted]
        self._counter.fill(self._counted + 1)
        self._counted += 1

    def batch(self):
        with self.worker.batch() as batch:
            made = batch.add(self.worker.tensor, INPUTS[self.site.name])
            read = batch.add(made.tensor().numpy)
        np.testing.assert_array_equal(read.result(), INPUTS[self.site.name])

    def transfer(self):
        start = self.dice.randrange(1 << 20)
        array = LARGE[start : start + self.dice.randrange(1 << 20, 2 << 20)]
        with self.worker.tensor(array) as tensor:
            assert np.array_equal(tensor.numpy(), array)

    def reload(self):
        self.model.release()
        self.model = load_model(self.worker, self.site.name, self.site.files)
        assert self.worker.memory().live_handles == 2

    def call_the_pool(self):
        with Raw(self.site.address) as raw:
            reply = raw.call(worker_pb2.GetInfoRequest(), timeout=DEADLINE_SECONDS)
        assert reply.worker == self.site.name

    def specialty(self):
        x = INPUTS[self.site.name]
        with self._ob.scope():
            match self.site.name:
                case "pytorch":
                    model = load_model(self.worker, "pytorch", None)
                    optimizer = self.worker.optimizer(model, SGD(lr=0.01))
                    losses = optimizer.train_stream([(x, np.arange(4))] * 4, loss="cross_entropy")
                    assert losses[-1] < losses[0]
                case "tensorflow":
                    pending = self.worker.stream().run(self.model, x)
                    assert_same({k: v.numpy() for k, v in pending.items()}, self.site.expected)
                case "tflite":
                    self.run(self.model.partition(nodes=[0]).split())
                case "caffe":
                    self.run(self.model.fold_batch_norm())


class Crowd:
    """Runs each tenant on a thread of its own for the length of a block.

    ``excuse(tenant, error)`` says whether a fault explains an error. Any other fails the block.
    """

    def __init__(self, excuse=lambda *_: False, **options):
        self.excused = Counter()
        self.tenants = []
        self._excuse, self._options = excuse, options
        self._surprises = []
        self._threads = []
        self._lock = threading.Lock()
        self._stop = threading.Event()

    @property
    def jobs(self):
        return sum(tenant.done for tenant in self.tenants)

    def add(self, site, lease_jobs=None):
        """With ``lease_jobs``, the tenant takes a new lease about that often."""
        tenant = Tenant(site, random.Random(f"{SEED} {len(self.tenants)}"), **self._options)
        self.tenants.append(tenant)
        self._threads.append(threading.Thread(target=self._live, args=(tenant, lease_jobs)))
        self._threads[-1].start()
        return tenant

    def await_jobs(self, count):
        """Returns when every tenant has done this many more."""
        goals = {tenant: tenant.done + count for tenant in self.tenants}
        while any(tenant.done < goal for tenant, goal in goals.items()):
            self.pause(0.02)

    def pause(self, seconds):
        self._stop.wait(seconds)
        assert not self._surprises, self._surprises[0]

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        self._stop.set()
        for thread in self._threads:
            thread.join()
        if not failure:
            self.pause(0)

    def _live(self, tenant, lease_jobs):
        while not self._stop.is_set():
            try:
                tenant.work()
            except Exception as error:
                self._judge(tenant, error)
            if lease_jobs and tenant.dice.random() < 1 / lease_jobs:
                tenant.close()
        tenant.close()

    def _judge(self, tenant, error):
        if self._excuse(tenant, error):
            with self._lock:
                self.excused[reason_of(error)] += 1
        else:
            self._surprises.append(f"on {tenant.site.name}: {traceback.format_exc()}")
            self._stop.set()
        if isinstance(error, LeaseLostError) and tenant.job != "infer":
            tenant.close()


def reason_of(error):
    """Of the client's errors and of raw calls'. None for any other exception."""
    if isinstance(error, grpc.RpcError):
        return dict(error.trailing_metadata() or ()).get("outboard-reason", error.code().name)
    return getattr(error, "reason", None)
