"""Makes a worker's CPU act as a GPU does, where the worker has to deal with it."""

import os
import sys
from pathlib import Path


def act_as_gpu():
    import torch

    from outboard_workers.pytorch.base import cuda_kernels, devices

    faults = []

    def synchronize(*_):
        if faults:
            raise torch.AcceleratorError("CUDA error: device-side assert triggered\nFor debugging")

    def device_side_assert(condition, message=""):
        if not condition:
            faults.append(message)
        synchronize()

    library = cuda_kernels.install("CPU")
    library.impl("_assert_async.msg", device_side_assert, "CPU", allow_override=True)
    torch.cuda.synchronize = synchronize
    torch.cuda.empty_cache = lambda: Path(os.environ["EMPTIED"], str(os.getpid())).touch()
    devices.GPUS.has_cache = True
    devices.gpu_name = lambda _: "auto"


if any("forkserver" in each for each in sys.orig_argv):
    act_as_gpu()
