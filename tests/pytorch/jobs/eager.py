"""Plain PyTorch, with the order and the random states that the manual gives for a job."""

import hashlib
from contextlib import contextmanager

import torch
from torch import nn


def batches(rows, size, epoch, seed=0):
    return torch.randperm(rows, generator=torch.Generator().manual_seed(seed + epoch)).split(size)


def seed_shard(seed, step, shard=0):
    digest = hashlib.sha256(f"{seed}/{step}/{shard}".encode()).digest()
    torch.manual_seed(int.from_bytes(digest[:8]))


def bits_of(module):
    return {name: value.numpy().tobytes() for name, value in module.state_dict().items()}


@contextmanager
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


class Bags(nn.Module):
    """Sparse gradients, and a parameter that gets none."""

    def __init__(self):
        super().__init__()
        self.table, self.unused = nn.Embedding(40, 3, sparse=True), nn.Embedding(2, 2, sparse=True)

    def forward(self, x):
        return self.table(x).sum(1)


class Branching(nn.Module):
    """Which parameters get a gradient depends on the rows."""

    def __init__(self):
        super().__init__()
        self.usual, self.rare = nn.Linear(4, 3), nn.Linear(4, 3).double()

    def forward(self, x):
        if bool(x.max() > 2.3):
            return self.usual(x) + self.rare(x.double()).float()
        return self.usual(x)
