"""A training step through a worker, against the same step in this process."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import grpc
import torch

import outboard
from benchmarks import torch_rpc
from benchmarks.harness import Row, duration, peer, race, stub, tcp_worker
from outboard.pytorch.v1.training_pb2 import TrainStepRequest
from outboard.v1.tensor_pb2 import Tensor
from outboard.wire.tensors import Array, dtype_code
from outboard_examples.resnet import ResNet18

_STEPS = 100
_LOSS = "cross_entropy"


@contextmanager
def _remote(
    module: torch.nn.Module, x: torch.Tensor
) -> Iterator[tuple[outboard.pytorch.PyTorch, outboard.pytorch.Optimizer]]:
    with (
        tempfile.TemporaryDirectory() as folder,
        tcp_worker("pytorch") as worker,
        outboard.connect(pytorch=worker.address, token=worker.token) as ob,
    ):
        outboard.pytorch.export(module, x, path := Path(folder, "model"))
        options = outboard.pytorch.SGD(lr=torch_rpc.RATE, momentum=0.9)
        yield ob.pytorch, ob.pytorch.optimizer(ob.pytorch.load(path), options)


def _request(*arrays: Array) -> TrainStepRequest:
    x, y = (Tensor(dtype=dtype_code(a.dtype), shape=a.shape, data=a.tobytes()) for a in arrays)
    return TrainStepRequest(inputs=[x], target=y)


def mlp() -> Iterator[Row]:
    inputs, labels = torch.randn(_STEPS * 64, 784), torch.randint(10, (_STEPS * 64,))
    # Cloned, because torch.distributed.rpc would send the whole storage of a view.
    batches = [
        (x.clone(), y.clone()) for x, y in zip(inputs.split(64), labels.split(64), strict=True)
    ]
    arrays = [(x.numpy(), y.numpy()) for x, y in batches]
    module = torch_rpc.make_mlp()
    with (
        _remote(module, inputs[:2]) as (worker, optimizer),
        peer("training") as port,
        grpc.insecure_channel(f"127.0.0.1:{port}") as channel,
    ):
        bare_step = stub(channel, TrainStepRequest)
        step = torch_rpc.stepper(module)
        resident = worker.tensor(inputs), worker.tensor(labels)
        local, *others = race(
            lambda: [step(*batch) for batch in batches],
            lambda: [optimizer.train_step(x, y, loss=_LOSS) for x, y in arrays],
            lambda: optimizer.train_stream(arrays, loss=_LOSS),
            lambda: optimizer.fit(*resident, loss=_LOSS, batch_size=64, shuffle=False),
            lambda: [bare_step(_request(x, y)) for x, y in arrays],
            rounds=15,
        )
    # By itself, because its threads poll without pause, which would slow the others.
    with torch_rpc.connected() as peer_step:
        others += race(lambda: [peer_step(*batch) for batch in batches], rounds=15)
    ways = (
        ("one call each", 2.0),
        ("streamed", 1.35),
        ("on resident data", 1.1),
        ("by a bare grpcio server", 0),
        ("by torch.distributed.rpc", 0),
    )
    for (way, target), seconds in zip(ways, others, strict=True):
        detail = f"{duration(seconds / _STEPS)} against {duration(local / _STEPS)}"
        yield Row(
            f"MLP step {way}, over in-process",
            detail,
            seconds / local,
            "at most" if target else "",
            target,
        )
    one_each, streamed, _, bare, _ = others
    for way, seconds, target in (("one call each", one_each, 1.15), ("streamed", streamed, 0.8)):
        detail = f"{duration(seconds / _STEPS)} against {duration(bare / _STEPS)}"
        work = f"MLP step {way}, over a bare grpcio server"
        yield Row(work, detail, seconds / bare, "at most", target)


def resnet() -> Iterator[Row]:
    module, x, y = ResNet18(1000), torch.randn(16, 3, 224, 224), torch.randint(1000, (16,))
    with _remote(module, x[:2]) as (_, optimizer):
        step = torch_rpc.stepper(module)
        local, ours = race(
            lambda: step(x, y), lambda: optimizer.train_step(x, y, loss=_LOSS), rounds=7
        )
    detail = f"{duration(ours)} against {duration(local)}"
    yield Row("ResNet-18 step, batch 16, over in-process", detail, ours / local, "at most", 1.05)
