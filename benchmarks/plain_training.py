"""The loop that a job replaces. Under torchrun, it prints DDP's steps a second."""

import sys
import time
from collections.abc import Iterator

import torch
from torch import distributed, nn

from benchmarks import torch_rpc
from outboard_examples.resnet import ResNet18

BATCH_SIZE = 64
_ROWS = 100 * BATCH_SIZE
_WARM_UP_SECONDS = 1


def work(name: str) -> tuple[nn.Module, torch.Tensor, torch.Tensor]:
    torch.manual_seed(0)
    module, shape = (torch_rpc.make_mlp(), [784]) if name == "MLP" else (ResNet18(10), [3, 32, 32])
    return module, torch.randn(_ROWS, *shape), torch.randint(10, (_ROWS,))


def steps(
    module: nn.Module, x: torch.Tensor, y: torch.Tensor, rank: int = 0, size: int = 1
) -> Iterator[float]:
    step = torch_rpc.stepper(module)
    while True:
        for rows in torch.randperm(len(x)).view(-1, size, BATCH_SIZE // size)[:, rank]:
            yield step(x.index_select(0, rows), y.index_select(0, rows))


def pace(loop: Iterator[float], seconds: float) -> float:
    """Steps a second."""
    start, count = time.perf_counter(), 0
    while (spent := time.perf_counter() - start) < seconds:
        next(loop)
        count += 1
    return count / spent


def _under_torchrun(name: str, seconds: float) -> None:
    distributed.init_process_group("gloo")
    module, x, y = work(name)
    rank, size = distributed.get_rank(), distributed.get_world_size()
    loop = steps(nn.parallel.DistributedDataParallel(module), x, y, rank, size)
    count = 3
    for wanted in (_WARM_UP_SECONDS, seconds, 0):
        start = time.perf_counter()
        for _ in range(count):
            next(loop)
        rate = count / (time.perf_counter() - start)
        # All ranks must take as many steps.
        distributed.broadcast(shared := torch.tensor(round(rate * wanted) + 1), 0)
        count = int(shared)
    if not rank:
        print(rate)
    distributed.destroy_process_group()


if __name__ == "__main__":
    _under_torchrun(sys.argv[1], float(sys.argv[2]))
