"""Runs in real Caffe's own Python 3.6. Each line of input is a folder, and gets a line in reply.

Caffe aborts on a net that it refuses, so each is tried in a process of its own.
"""

import os
import sys
from pathlib import Path

import caffe
import numpy as np


def evaluate(folder):
    weights = folder / "weights.caffemodel"
    given = {"weights": str(weights)} if weights.exists() else {}
    phase = caffe.TRAIN if (folder / "train").exists() else caffe.TEST
    net = caffe.Net(str(folder / "net.prototxt"), phase, **given)
    for path in sorted(folder.glob("inputs*.npz")):
        for name, array in np.load(str(path)).items():
            net.blobs[name].reshape(*array.shape)
            net.blobs[name].data[...] = array
        net.forward()
        blobs = {name: blob.data for name, blob in net.blobs.items() if blob.count}
        np.savez(str(folder / path.name.replace("inputs", "outputs")), **blobs)


def train(folder):
    """One iteration for each set of inputs, whose outputs are then the learned blobs."""
    os.chdir(str(folder))
    solver = caffe.get_solver("solver.prototxt")
    solver.net.copy_from("weights.caffemodel")
    for index in range(len(list(folder.glob("inputs*.npz")))):
        for name, array in np.load(f"inputs{index}.npz").items():
            solver.net.blobs[name].data[...] = array
        solver.step(1)
        layers = solver.net.params.items()
        blobs = {f"{name}.{i}": blob.data for name, own in layers for i, blob in enumerate(own)}
        np.savez(f"outputs{index}.npz", **blobs)


for line in sys.stdin:
    if not os.fork():
        with Path(line.strip(), "log").open("w") as log:
            os.dup2(log.fileno(), 2)
        given = Path(line.strip())
        (train if (given / "solver.prototxt").exists() else evaluate)(given)
        os._exit(0)
    print(os.wait()[1], flush=True)
