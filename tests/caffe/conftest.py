import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.support import installed


@pytest.fixture(scope="module")
def caffe(workers):
    """One lease for a whole module, whose tests leave nothing in it that another could see."""
    with workers.new_client() as client:
        yield client.caffe


@pytest.fixture(scope="session")
def real_caffe():
    """A function that has BVLC Caffe build the net in a folder, and run it on each set of inputs.

    It returns every blob of each pass, or None if Caffe refuses the net.
    """
    command = [installed("caffe/bin/python"), "-I", Path(__file__).with_name("real_caffe.py")]
    environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1", "GLOG_minloglevel": "2"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen(command, env=environment, **pipes) as process:

        def evaluate(folder, *feeds):
            for index, feed in enumerate(feeds):
                np.savez(folder / f"inputs{index}.npz", **feed)
            print(folder, file=process.stdin)
            if int(process.stdout.readline()):
                print((folder / "log").read_text())
                return None
            return [dict(np.load(folder / f"outputs{index}.npz")) for index in range(len(feeds))]

        yield evaluate
