"""Real models on the PyTorch worker's engines. Both sides have one instance, and equal threads."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import grpc
import numpy as np
import psutil
from huggingface_hub import hf_hub_download

import outboard
from benchmarks.harness import Row, duration, peer, race, stub, tcp_worker
from benchmarks.serving import servers
from benchmarks.serving.groups import drive, make_model, published
from benchmarks.serving.plan import Target, Trial
from benchmarks.serving.report import OURS
from outboard.inference.v1.inference_pb2 import ModelInferRequest
from outboard.wire.tensors import Array
from outboard_workers import interchange

#: One, and what both frameworks take by default.
_THREADS = sorted({1, psutil.cpu_count(logical=False) or 1})


def minilm() -> Iterator[Row]:
    for threads in _THREADS:
        yield from _minilm(threads)


def auto() -> Iterator[Row]:
    return map(_resnet50, _THREADS)


def _minilm(threads: int) -> Iterator[Row]:
    os.environ.update(interchange.ENVIRONMENT)
    import onnxruntime

    file = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(file, options)
    ids = np.random.default_rng(0).integers(1000, 30_000, (1, 16))
    inputs = {"input_ids": ids, "attention_mask": ids**0, "token_type_ids": ids * 0}
    with tempfile.TemporaryDirectory() as folder:
        shutil.copyfile(file, Path(folder, "minilm.onnx"))
        Path(folder, "minilm.toml").write_text(f"threads = {threads}")
        with (
            tcp_worker("pytorch", f"--models={folder}") as worker,
            outboard.connect(pytorch=worker.address, token=worker.token) as ob,
            peer("onnx", file, str(threads)) as port,
            grpc.insecure_channel(f"127.0.0.1:{port}") as channel,
        ):
            bare = stub(channel, ModelInferRequest)
            model = ob.pytorch.published("minilm")
            (answer,) = model.run(inputs).values()
            np.testing.assert_allclose(answer, session.run(None, inputs)[0], atol=1e-5)
            ours, floor, local = race(
                lambda: model.run(inputs),
                lambda: bare(_request(inputs)),
                lambda: session.run(None, inputs),
                rounds=12,
                calls=50,
            )
    work = f"Published ONNX MiniLM, 16 tokens, threads = {threads}, over onnxruntime in process"
    yield Row(work, f"{duration(ours)} against {duration(local)}", ours / local, "at most", 1.2)
    detail = f"{duration(floor)} against {duration(local)}"
    yield Row("Floor (bare grpcio): the same", detail, floor / local)


def _request(inputs: dict[str, Array]) -> ModelInferRequest:
    request = ModelInferRequest(model_name="minilm")
    for name, array in inputs.items():
        request.inputs.add(name=name, datatype="INT64", shape=array.shape)
        request.raw_input_contents.append(array.tobytes())
    return request


def _resnet50(threads: int) -> Row:
    with tempfile.TemporaryDirectory() as name:
        make_model("resnet50", folder := Path(name))
        (folder / "resnet50.toml").write_text(f'engine = "auto"\nthreads = {threads}')
        with (
            published("pytorch", folder, "resnet50") as target,
            servers.triton_with_pytorch(folder, threads) as (address, pid),
        ):
            targets = {OURS: target, "Triton": Target(address, pid, "resnet50")}
            measured = drive(Trial(targets, (1, 3, 224, 224), rounds=10, calls=4, clients=0))
    ours, theirs = measured[OURS].median, measured["Triton"].median
    work = f'ResNet-50, engine = "auto", threads = {threads}, speed-up over eager Triton'
    return Row(work, f"{duration(ours)} against {duration(theirs)}", theirs / ours, "at least", 1.4)
