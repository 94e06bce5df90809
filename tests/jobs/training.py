"""A small job for tests: BatchNorm, dropout, momentum, a schedule and an uneven last batch."""

import tempfile
from pathlib import Path

import numpy as np
import safetensors.numpy

import outboard
from outboard.pytorch import SGD, schedulers

ROWS, BATCH_SIZE, STEPS_IN_EPOCH = 203, 16, 13
#: More than any test waits for.
ENDLESS = 10_000_000


class Training:
    def __init__(self, folder):
        import torch

        self.model, self.data = folder / "net.bundle", folder / "data.npz"
        self.x = np.random.default_rng(0).normal(size=(ROWS, 4)).astype(np.float32)
        self.y = self.x[:, :3].argmax(axis=1)
        np.savez(self.data, x=self.x, y=self.y)
        with torch.random.fork_rng():
            torch.manual_seed(0)
            net = torch.nn.Sequential(
                torch.nn.Linear(4, 16),
                torch.nn.BatchNorm1d(16),
                torch.nn.ReLU(),
                torch.nn.Dropout(0.1),
                torch.nn.Linear(16, 3),
            )
        outboard.pytorch.export(net, self.x[:4], self.model)

    def arguments(self, worker, **given):
        return {
            "model": self.model,
            "data": worker.dataset(self.data),
            "loss": "cross_entropy",
            "optimizer": SGD(lr=0.05, momentum=0.9),
            "scheduler": schedulers.ExponentialLR(gamma=0.999),
            "scheduler_interval": "epoch",
            "epochs": 3,
            "batch_size": BATCH_SIZE,
            "threads": 1,
            **given,
        }

    def submit(self, worker, name, **given):
        return worker.submit(name, **self.arguments(worker, **given))


def weights_of(job):
    """As bytes, so that equal means the same bits."""
    with tempfile.TemporaryDirectory() as folder:
        job.save_weights(path := Path(folder, "weights.safetensors"))
        return {name: array.tobytes() for name, array in safetensors.numpy.load_file(path).items()}


def when(job, condition):
    """The first status that meets the condition. The job must not end first."""

    class Met(Exception):  # noqa: N818
        pass

    def check(status):
        assert not status.ended, status
        if condition(status):
            raise Met(status)

    try:
        with outboard.deadline(120):
            job.watch(check)
    except Met as met:
        return met.args[0]
