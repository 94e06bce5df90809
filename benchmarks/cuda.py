"""``python -m benchmarks.cuda [DEVICE]``: the worker beside PyTorch in this process, on a GPU."""

import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import click
import torch
from torch import nn

import outboard
from benchmarks.harness import Row, duration, race
from outboard.pytorch import SGD

_BATCH, _BATCHES, _RATE = 32, 8, 0.01


def _network(width: int) -> nn.Module:
    torch.manual_seed(0)
    parts: list[nn.Module] = []
    for inputs in (3, *[width] * 7):
        parts += [nn.Conv2d(inputs, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU()]
    return nn.Sequential(*parts, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10))


def compare(worker: Any, device: str, width: int, rounds: int) -> Iterator[Row]:
    """Both sides start from arrays on the host, and end with a result there."""
    x, y = torch.randn(_BATCH * _BATCHES, 3, 32, 32), torch.randint(10, (_BATCH * _BATCHES,))
    batch = x[:_BATCH], y[:_BATCH]
    with tempfile.TemporaryDirectory() as folder:
        outboard.pytorch.export(_network(width), batch[0], path := Path(folder, "net.bundle"))
        models = {
            kind: worker.load(path, device=device, autocast=kind) for kind in (None, "float16")
        }

    def row(work: str, ours: Callable[[], object], theirs: Callable[[], object]) -> Row:
        remote, direct = race(ours, theirs, rounds=rounds)
        return Row(work, f"{duration(remote)} against {duration(direct)}", remote / direct)

    for autocast, model in models.items():
        eager = _Eager(_network(width), torch.device(device), half=bool(autocast))
        optimizer, kind = worker.optimizer(model, SGD(lr=_RATE)), autocast or "float32"
        step = partial(optimizer.train_step, *batch, loss="cross_entropy")
        yield row(f"A training step, {kind}", step, partial(eager.train, *batch))
        held = worker.tensor(x.numpy()), worker.tensor(y.numpy())
        fit = partial(optimizer.fit, *held, loss="cross_entropy", batch_size=_BATCH)
        yield row(f"An epoch of {_BATCHES} batches, {kind}", fit, partial(eager.train, x, y))

    eager = _Eager(_network(width).eval(), torch.device(device), half=False)
    served = models[None].publish("benchmark")
    for rows in (1, _BATCH):
        run, infer = partial(served.run, x[:rows]), partial(eager.infer, x[:rows])
        yield row(f"A published model, batch of {rows}", run, infer)
    served.remove()


class _Eager:
    def __init__(self, network: nn.Module, device: torch.device, half: bool) -> None:
        self._network, self._device, self._half = network.to(device), device, half
        self._optimizer = torch.optim.SGD(network.parameters(), _RATE)
        self._scaler = torch.amp.GradScaler(device.type, enabled=half)

    def train(self, x: torch.Tensor, y: torch.Tensor) -> float:
        for rows in torch.randperm(len(x)).split(_BATCH):
            self._optimizer.zero_grad()
            with torch.autocast(self._device.type, torch.float16, enabled=self._half):
                scores = self._network(x[rows].to(self._device))
                loss = nn.functional.cross_entropy(scores, y[rows].to(self._device))
            self._scaler.scale(loss).backward()
            self._scaler.step(self._optimizer)
            self._scaler.update()
        return loss.item()

    def infer(self, x: torch.Tensor) -> object:
        with torch.no_grad():
            return self._network(x.to(self._device)).cpu()


@click.command()
@click.argument("device", default="cuda:0")
def main(device: str) -> None:
    on_gpu = device != "cpu"
    name = torch.cuda.get_device_name(device) if on_gpu else "the CPU"
    click.echo(f"The worker's time over that of PyTorch {torch.__version__} in process, on {name}")
    with outboard.local("pytorch") as ob:
        for row in compare(ob.pytorch, device, *((256, 30) if on_gpu else (4, 3))):
            click.echo(f"{row.work:36}{row.value:6.2f}  {row.detail}")


if __name__ == "__main__":
    main()
