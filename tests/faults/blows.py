"""Kills a worker's processes and its clients. Run as a program, it is a client to be killed."""

import os
import random
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

import outboard
from tests.faults.traffic import LARGE
from tests.support import ROOT

#: Seconds. A dead client's lease should go soon, and a live one's survive a busy machine.
_TTL = 3


def kill(process, dice):
    """A process that has just ended is left alone."""
    with suppress(psutil.NoSuchProcess):
        process.send_signal(dice.choice([signal.SIGKILL, signal.SIGSEGV, signal.SIGTERM]))


@contextmanager
def stopped(*processes):
    assert processes
    for process in processes:
        process.suspend()
    try:
        yield
    finally:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.resume()


@contextmanager
def midway(strike, dice):
    """Strikes once, at a random point of the block's first transfer."""
    share, struck = dice.uniform(0.05, 0.45), []

    def on_progress(done, total):
        if done >= share * total and not struck:
            struck.append(strike())

    with outboard.transfer_progress(on_progress):
        yield
    assert struck


@contextmanager
def doomed_client(site, job, folder, seed):
    """The process, and its lease's. It begins its job when its input closes."""
    command = [sys.executable, "-m", __name__, site.name, site.address, job, folder, str(seed)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=ROOT, **pipes) as client:
        try:
            yield client, psutil.Process(int(client.stdout.readline()))
        finally:
            client.kill()


def _be_killed(name, address, job, folder, seed):
    worker = getattr(outboard.connect(**{name: address}, options=outboard.Options(ttl=_TTL)), name)
    jobs = {
        "tensor": lambda: worker.tensor(LARGE),
        "file": lambda: worker.load(LARGE.tobytes()),
        "download": lambda: model.save_weights(Path(folder, "weights")),
    }
    if job == "download":
        model = worker.build(4096, [outboard.pytorch.layers.Linear(out_features=1024)])
    print(worker.info().lease_pid, flush=True)
    sys.stdin.read()
    with midway(lambda: os.kill(os.getpid(), signal.SIGKILL), random.Random(seed)):
        jobs[job]()


if __name__ == "__main__":
    _be_killed(*sys.argv[1:])
