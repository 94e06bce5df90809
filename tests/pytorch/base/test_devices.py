"""What the worker asks of CUDA, with stand-ins for its answers, and with meta and fake tensors."""

import io
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from outboard.errors import DeviceNotFoundError
from outboard.v1.device_pb2 import Device
from outboard_workers.core.runtime.gpus import GpuFault
from outboard_workers.pytorch import SPEC
from outboard_workers.pytorch.base import cuda_kernels, devices, private_api, tensors
from outboard_workers.pytorch.model import export_devices, script_devices
from outboard_workers.pytorch.training.loss_scale import LossScale

GIB = 1 << 30


@pytest.fixture
def cuda(monkeypatch):
    """A V100 and two H100s, under a PyTorch for CUDA 13. The list has what was asked of them."""
    asked = []
    answers = {
        "device_count": lambda: 3,
        "init": lambda: None,
        "get_arch_list": lambda: ["sm_75", "sm_90", "sm_120", "compute_120"],
        "get_device_capability": lambda at: (9, 0) if at else (7, 0),
        "get_device_name": lambda at: "H100" if at else "V100",
        "get_device_properties": lambda _: SimpleNamespace(total_memory=80 * GIB),
        "set_device": lambda at: asked.append(("current", at)),
        "set_per_process_memory_fraction": lambda share, at: asked.append((round(share, 3), at)),
        "synchronize": lambda at: asked.append(("wait", at)),
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, answer)
    monkeypatch.setattr(cuda_kernels, "install", lambda: None)
    monkeypatch.setattr(devices, "GPUS", devices.CudaGpus())
    devices._find_gpus.cache_clear()
    yield asked
    devices._find_gpus.cache_clear()


def test_only_cards_in_use_are_limited_and_waited_for(cuda, monkeypatch):
    with pytest.raises(DeviceNotFoundError, match=r"cuda:1, cuda:2, because .* 7\.5, and the V100"):
        devices.find_device("cuda")
    assert devices.find_device("auto") == devices.find_device("cuda:1") == torch.device("cuda:1")
    devices.GPUS.synchronize()
    monkeypatch.setenv("OUTBOARD_MAX_GPU_BYTES", str(20 * GIB))
    devices.find_device("cuda:2")
    assert cuda == [("current", 1), (0.9, 1), ("wait", 1), (0.25, 2)]


def test_a_card_that_cuda_cannot_start_on_is_explained(cuda, monkeypatch):
    def init():
        raise RuntimeError("The NVIDIA driver on your system is too old")

    monkeypatch.setattr(torch.cuda, "init", init)
    listed = devices.list_devices(Device(name="cpu"))
    assert len(listed.devices) == 1
    assert any("CUDA does not start" in cause for cause in listed.why_no_gpu)
    assert devices.find_device("auto") is devices.CPU
    with pytest.raises(DeviceNotFoundError, match="only cpu, because CUDA does not start"):
        devices.find_device("cuda")


def test_only_a_lasting_error_ends_the_process(cuda, monkeypatch):
    def synchronize(_):
        raise torch.AcceleratorError(f"CUDA error: {causes.pop()}\nFor debugging")

    causes = ["an illegal memory access was encountered", "out of memory"]
    devices.find_device("cuda:2")
    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    devices.GPUS.check(ValueError())
    with pytest.raises(GpuFault, match=r"was encountered$"):
        devices.GPUS.check(ValueError())


def test_tf32_is_off_only_while_results_are_compared():
    with devices.GPUS.full_precision():
        assert torch.backends.cudnn.conv.fp32_precision != "tf32"
        assert torch.backends.cudnn.rnn.fp32_precision != "tf32"
    assert torch.backends.cudnn.conv.fp32_precision == "tf32"


def test_a_trace_follows_its_weights_to_another_device():
    class Offset(nn.Module):
        def forward(self, x):
            return x + torch.arange(3, device=x.device)

    traced = torch.jit.trace(nn.Sequential(Offset()), torch.ones(3))
    torch.jit.save(traced, file := io.BytesIO())
    module = torch.jit.load(io.BytesIO(file.getvalue()))
    script_devices.move(module, torch.device("meta"))
    assert module(torch.ones(3, device="meta")).is_meta


def test_a_region_in_float32_follows_a_program_to_a_gpu(monkeypatch):
    class Exact(nn.Module):
        def forward(self, x):
            with torch.autocast("cpu", enabled=False):
                return x @ x

    program = torch.export.export(Exact(), (torch.ones(2, 2),))
    monkeypatch.setattr(export_devices, "move_to_device_pass", lambda program, _: program)
    graph = export_devices.moved(program, "cpu", torch.device("cuda:1")).graph
    assert [n.args[0] for n in graph.nodes if private_api.is_autocast_region(n.target)] == ["cuda"]


def test_tensors_are_copied_together():
    sources = [torch.ones(2), torch.tensor(3), torch.ones(2, 2).T, torch.tensor([True])]
    private_api.copy_all(copies := list(map(torch.zeros_like, sources)), sources)
    torch.testing.assert_close(copies, sources)
    elsewhere = tensors.copies_of([each.to("meta") for each in sources])
    assert [(t.dtype, t.stride()) for t in elsewhere] == [(t.dtype, t.stride()) for t in sources]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_factor_is_not_rounded_to_the_gradients_type(dtype):
    gradient = torch.arange(100, dtype=dtype)
    wanted = (gradient.float() * (1 / 3)).to(dtype)
    private_api.multiply_all([gradient], 1 / 3)
    assert torch.equal(gradient, wanted)


def test_the_loss_scale_doubles_after_2000_updates():
    scale = LossScale().after_overflow()
    for _ in range(1999):
        scale = scale.after_update()
    assert (scale.value, scale.after_update()) == (2**15, LossScale(2**16, 0, 1))


_KERNELS = """if True:
    import os, pytest, torch
    from torch.nn import functional as F
    import outboard_workers.pytorch.service
    from outboard_workers.pytorch.base import cuda_kernels

    assert not torch.cuda.is_initialized()  # Or no forked process could use it.
    if torch.version.cuda:
        cuda_kernels.install()
    modes = []
    spy = torch.library.Library("aten", "IMPL")
    spy.impl("gru.input", lambda x, h, *rest: (modes.append(rest[3:5]), (x, h))[1], "AutogradCPU")

    x, rows = torch.rand(3, 4, requires_grad=True), torch.tensor([0, 2])
    mask = torch.tensor([True, True, False])
    calls = [
        lambda at: F.embedding(at, x),
        lambda at: F.embedding(at, x.detach(), max_norm=9),
        lambda at: F.embedding_bag(at[None], x),
        lambda at: x.gather(0, at[None]),
        lambda at: x.scatter(0, at[None], 1.0),
        lambda at: x.scatter(0, at[None], x),
        lambda at: x.T[:, at],
        lambda at: x.T[-1 - at[:, None] - 1][..., :1],
        lambda at: x[mask, at + 1],
        lambda at: F.cross_entropy(x.T[:2], at),
        lambda at: F.cross_entropy(x.T[:2, :, None, None], at[:, None, None]),
    ]
    wanted = [call(rows) for call in calls]
    cuda_kernels.install("CPU")
    for call, result in zip(calls, wanted):
        torch.testing.assert_close(call(rows), result)
        with pytest.raises(IndexError, match="label 3 is out|index out of range: "):
            call(rows + 1)
    F.cross_entropy(x, torch.tensor([0, -100, 3])).backward()

    gru = torch.nn.GRU(4, 4, 2, dropout=0.5).eval()
    gru(x)
    with torch.no_grad():
        gru(x)
    gru.train()(x)
    assert modes == [(0, True), (0.5, False), (0.5, True)], modes
    os._exit(0)
"""


@pytest.mark.large
def test_the_wrapped_kernels_and_that_importing_starts_no_cuda():
    """In a process of its own, where the CPU's kernels are wrapped as CUDA's are."""
    subprocess.run([sys.executable, "-c", _KERNELS], check=True)


def test_no_kernel_needs_a_compiler():
    switch = pytest.importorskip("torch._native.common_utils").check_native_jit_disabled
    with pytest.MonkeyPatch.context() as patch:
        for name, value in SPEC.environment.items():
            patch.setenv(name, value)
        assert getattr(switch, "__wrapped__", switch)()
