"""Files that come from another device, and a lease's memory."""

import io
import zipfile
from unittest import mock

import numpy as np
import psutil
import pytest
import torch
from torch import nn

from outboard_workers.core.common import gpu_memory
from tests.cuda.conftest import CLOSE, DEVICE, ON_GPU, needs_gpu, rows
from tests.pytorch.conftest import exported
from tests.support import eventually, fails

pytestmark = pytest.mark.large
ON = str(DEVICE)
DEVICES = sorted({"cpu", ON})


class Positions(nn.Module):
    """It names its input's device, and keeps a product in float32, as rotary embeddings do."""

    def __init__(self):
        super().__init__()
        self.rates = nn.Parameter(torch.rand(1, 5, 1))

    def forward(self, x):
        places = x + torch.arange(4, device=x.device).to(x.device)
        with torch.autocast(x.device.type, enabled=False):
            return self.rates.expand(x.shape[0], -1, -1) @ places[:, None, :]


def from_gpu(save):
    """With no GPU, the CPU's file with its devices written as they are for CUDA."""
    if ON_GPU:
        return save(DEVICE)
    with mock.patch("torch.serialization.location_tag", return_value="cuda:0"):
        old = zipfile.ZipFile(io.BytesIO(save(DEVICE)))
    changes = {
        b'{"type": "cpu", "index": null}': b'{"type": "cuda", "index": 0}',
        b'{"as_string": "cpu"}': b'{"as_string": "cuda"}',
        b'torch.device("cpu")': b'torch.device("cuda:0")',
    }
    with old, zipfile.ZipFile(file := io.BytesIO(), "w") as new:
        for name in old.namelist():
            content = old.read(name)
            for before, after in changes.items():
                content = content.replace(before, after)
            new.writestr(name, content)
    return file.getvalue()


def traced(module, x):
    torch.jit.save(torch.jit.trace(module, x), file := io.BytesIO())
    return file.getvalue()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("was_on_gpu", [False, True])
@pytest.mark.parametrize(("save", "autocast"), [(exported, "bfloat16"), (traced, None)])
def test_a_file_runs_on_any_device(ob, tmp_path, save, autocast, was_on_gpu):
    net, x = Positions(), rows()[0]
    wanted = net(x).detach()

    def saved_on(device):
        return save(net.to(device), x.to(device))

    file = from_gpu(saved_on) if was_on_gpu else saved_on("cpu")
    for device in DEVICES:
        model = ob.pytorch.load(file, device=device, autocast=autocast)
        np.testing.assert_allclose(model.run(x)["output"], wanted, atol=1e-5)
        model.save(path := tmp_path / "saved.bundle")
        np.testing.assert_allclose(ob.pytorch.load(path).run(x)["output"], wanted, atol=1e-5)


def test_convolutions_are_verified_in_both_directions(ob, tmp_path):
    for package in ("onnxruntime", "onnxscript"):
        pytest.importorskip(package)
    net = nn.Sequential(*(nn.Conv2d(32, 32, 3) for _ in range(4)))
    model = ob.pytorch.load(exported(net, torch.randn(2, 32, 16, 16)), device=ON)
    assert not model.to_onnx(path := tmp_path / "net.onnx").not_verified
    assert not ob.pytorch.load(path, device=ON).verification.not_verified


def test_resident_tensors(ob):
    tensor = ob.pytorch.place(np.arange(4, dtype=np.float32), device=ON)
    tensor.view(2).fill(7)
    np.testing.assert_allclose(
        ob.pytorch.op("add", tensor, tensor).numpy(), [0, 2, 14, 14], **CLOSE
    )


def test_an_idle_lease_gives_its_cache_back(fragile, emptied):
    pid = fragile.pytorch.info().lease_pid

    def free_bytes():
        return torch.cuda.mem_get_info(DEVICE)[0] if ON_GPU else 0

    with fragile.pytorch.op("ones", [200 << 20 if ON_GPU else 1], device=ON):
        before = free_bytes()
    fragile.pytorch.info()  # Releases go with the next call.
    eventually(lambda: free_bytes() > before + (700 << 20) or (emptied / str(pid)).exists())


@pytest.mark.cuda
@needs_gpu
def test_a_lease_cannot_pass_the_limit(fragile):
    assert fragile.pytorch.devices()[1].memory_limit == 1 << 30
    with fails("OUT_OF_SPACE", "--max-gpu-bytes"):
        fragile.pytorch.op("ones", [300 << 20], device=ON)
    assert fragile.pytorch.op("ones", [2], device=ON).numpy().tolist() == [1, 1]


@pytest.mark.cuda
@needs_gpu
def test_the_driver_describes_the_card_and_a_leases_memory(fragile):
    worker = fragile.pytorch
    with worker.op("ones", [200 << 20], device=ON):
        (device,) = (each for each in worker.devices() if each.name == ON)
        (lease,) = (each for each in worker.leases() if each.pid == worker.info().lease_pid)
    assert device.card.model == torch.cuda.get_device_name(DEVICE)
    assert device.card.memory_total > device.card.memory_used > device.memory_used >= 800 << 20
    if gpu_memory.by_pid().keys() & psutil.pids():  # In some containers, the ids are the host's.
        assert lease.gpu_bytes > device.memory_used
