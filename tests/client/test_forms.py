"""The same operations from asyncio, from threads, and under a type checker."""

import asyncio
import inspect
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import outboard
from tests.support import ROOT, fails, is_gone


def test_asyncio_has_the_whole_api():
    async def main():
        async with outboard.aio.local("caffe") as ob:
            large = np.arange(1 << 20)
            async with ob.scope():
                tensors = await asyncio.gather(*map(ob.caffe.tensor, [large, *range(200)]))
                arrays = await asyncio.gather(*(tensor.numpy() for tensor in tensors))
            np.testing.assert_equal(arrays, [large, *range(200)])
            async with await ob.caffe.zeros(2) as tensor, ob.caffe.batch() as batch:
                batch.add(tensor.fill, 3)
                read = batch.add(tensor.numpy)
            assert read.result().tolist() == [3, 3]
            assert (await ob.caffe.memory()).live_handles == 0
            with fails("HANDLE_RELEASED"):
                await tensor.numpy()
            with fails("INVALID_ARGUMENT", "async with"), tensor:
                pass
            return (await ob.caffe.status()).front_pid

    assert is_gone(asyncio.run(main()))


def test_cancelling_a_task_cancels_its_call(workers):
    async def main():
        async with outboard.aio.connect(caffe=workers.addresses["caffe"]) as ob:
            tensor, pid = await ob.caffe.tensor([5]), (await ob.caffe.info()).lease_pid
            os.kill(pid, signal.SIGSTOP)
            running = asyncio.create_task(ob.caffe.info())
            await asyncio.sleep(0.3)
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(tensor.zero(), 0.3)
            with fails("DEADLINE_EXCEEDED"), outboard.deadline(0.5):
                await tensor.zero()
            await asyncio.sleep(0.3)
            os.kill(pid, signal.SIGCONT)
            await running
            assert await tensor.numpy() == [5]

    asyncio.run(main())


def test_many_threads_share_one_client(ob):
    def work(n):
        with ob.scope():
            tensor = ob.caffe.tensor(np.full(10, n))
            tensor.view(0, 5).zero()
            return tensor.numpy().sum(), ob.caffe.info().lease_pid

    with ThreadPoolExecutor(48) as threads:
        sums, pids = zip(*threads.map(work, range(300)), strict=True)
    assert sums == tuple(5 * n for n in range(300))
    assert len(set(pids)) == 1
    assert ob.caffe.memory().live_handles == 0


def test_operations_keep_their_documentation(ob):
    assert list(inspect.signature(ob.caffe.zeros).parameters) == ["shape", "dtype"]
    assert "DLPack" in ob.caffe.tensor.__doc__


@pytest.mark.large
def test_type_checkers_tell_the_two_forms_apart(tmp_path):
    (tmp_path / "user.py").write_text(
        "from typing import assert_type\n"
        "import outboard\n"
        "assert_type(outboard.connect().tflite.tensor(1).view(), outboard.Tensor)\n"
        "async def main() -> None:\n"
        "    ob = outboard.aio.connect()\n"
        "    assert_type(await ob.tflite.tensor(1), outboard.Tensor[outboard.Async])\n"
        "    assert_type(ob.tflite.batch().add(ob.tflite.info).result().lease_pid, int)\n"
        "    ob.tflite.tensor(1).numpy()\n"
    )
    command = [sys.executable, "-m", "mypy", "--strict", str(tmp_path / "user.py")]
    report = subprocess.run(command, capture_output=True, text=True, cwd=ROOT).stdout
    (error,) = (line for line in report.splitlines() if ": error:" in line)
    assert "user.py:8:" in error


def test_the_client_is_thin(workers):
    script = """
import sys
sys.modules.update(ml_dtypes=None, zlib_ng=None)
import outboard, outboard.cli
with outboard.connect(pytorch=sys.argv[1]) as ob:
    tensor = ob.pytorch.zeros(4 << 20, "bfloat16")
    tensor.fill(1.5)
    assert (tensor.numpy().dtype, tensor.numpy()[-1]) == ("float32", 1.5)
heavy = {"torch", "tensorflow", "ai_edge_litert", "outboard_workers", "psutil", "google.rpc"}
assert not heavy & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-P", "-c", script, workers.addresses["pytorch"]], check=True)


def test_mistakes_in_setting_up():
    with fails("INVALID_ARGUMENT", "pytorch, tensorflow"):
        outboard.local("torch")
    with fails("INVALID_ARGUMENT", "--max-leases"):
        outboard.local("caffe", flags=["--max-leases", "0"])
    with outboard.connect() as ob, fails("WORKER_UNAVAILABLE", "outboard up caffe"):
        ob.caffe.info()


def test_a_worker_whose_extra_is_missing_says_what_to_install(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['ai_edge_litert'] = None")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with fails("WORKER_NOT_INSTALLED", r"pip install 'outboard\[tflite\]'"):
        outboard.local("caffe", "tflite")


def test_a_framework_that_fails_to_import_gives_its_reason(tmp_path, monkeypatch):
    (tmp_path / "ai_edge_litert.py").write_text("raise OSError('libLiteRt.so is missing')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with fails("WORKER_UNAVAILABLE", "libLiteRt.so is missing"):
        outboard.local("tflite")
