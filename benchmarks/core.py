"""What the core costs: calls, uploads, batches, new leases and memory."""

import itertools
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import grpc
import numpy as np
import psutil

import outboard
from benchmarks.harness import Row, duration, peer, proportional_bytes, race, stub, tcp_worker
from benchmarks.peers import UPLOAD_BYTES
from outboard import wire
from outboard.v1 import lease_pb2, tensor_pb2, worker_pb2

_BATCH = 100
_GIB = 1 << 30
_ECHO = tensor_pb2.ReadTensorRequest(
    tensor=tensor_pb2.Tensor(dtype=tensor_pb2.DATA_TYPE_FLOAT32, shape=[16], data=bytes(64))
)


def calls() -> Iterator[Row]:
    with (
        _echo_on_a_lease() as (ours, our_front),
        _echo_on_a_lease("--plain-grpc") as (plain, plain_front),
        peer("grpc") as port,
        grpc.insecure_channel(f"127.0.0.1:{port}") as channel,
    ):
        rounds, each, fronts = 40, 100, (our_front, plain_front)
        bare = partial(stub(channel, type(_ECHO)), _ECHO)
        before = [sum(front.cpu_times()[:2]) for front in fronts]
        time_ours, time_plain, time_bare = race(ours, plain, bare, rounds=rounds, calls=each)
        cpu_ours, cpu_plain = (
            (sum(front.cpu_times()[:2]) - start) / ((rounds + 1) * each)
            for front, start in zip(fronts, before, strict=True)
        )
    for work, first, second in (
        ("Echo of 16 floats on a lease, over bare grpcio", time_ours, time_bare),
        ("The same, over --plain-grpc", time_ours, time_plain),
        ("The front's CPU time for it, over --plain-grpc", cpu_ours, cpu_plain),
    ):
        yield Row(work, f"{duration(first)} against {duration(second)}", first / second)


@contextmanager
def _echo_on_a_lease(*flags: str) -> Iterator[tuple[Callable[[], object], psutil.Process]]:
    """The call, and the front that serves it."""
    with tcp_worker("tflite", *flags) as worker, grpc.insecure_channel(worker.address) as channel:
        headers = [("authorization", f"Bearer {worker.token}")]
        status, grant = (
            stub(channel, kind)(kind(), metadata=headers)
            for kind in (worker_pb2.GetStatusRequest, lease_pb2.OpenLeaseRequest)
        )
        headers.append((wire.LEASE_HEADER, grant.lease_id))
        echo, sequence = stub(channel, type(_ECHO)), itertools.count(1)
        yield (
            lambda: echo(_ECHO, metadata=[*headers, (wire.SEQUENCE_HEADER, str(next(sequence)))]),
            psutil.Process(status.front_pid),
        )


def uploads() -> Iterator[Row]:
    array = np.random.default_rng(0).integers(0, 256, UPLOAD_BYTES, np.uint8)
    copy = array.copy()
    with (
        tcp_worker("tflite") as worker,
        outboard.connect(tflite=worker.address, token=worker.token) as remote,
        outboard.local("tflite") as nearby,
        peer("tcp") as port,
        socket.create_connection(("127.0.0.1", port)) as raw,
    ):

        def send_raw() -> None:
            raw.sendall(array.data)
            raw.recv(1)

        over_tcp, floor, on_host, memcpy = race(
            lambda: remote.tflite.tensor(array).release(),
            send_raw,
            lambda: nearby.tflite.tensor(array).release(),
            lambda: np.copyto(copy, array),
            rounds=15,
        )
    for work, ours, theirs, target in (
        ("Upload of 64 MiB, share of raw TCP's speed", over_tcp, floor, 0.3),
        ("Upload of 64 MiB on one host, share of memcpy's", on_host, memcpy, 0.4),
    ):
        detail = f"{UPLOAD_BYTES / ours / 1e9:.2f} against {UPLOAD_BYTES / theirs / 1e9:.2f} GB/s"
        yield Row(work, detail, theirs / ours, "at least", target)


def batches() -> Iterator[Row]:
    with (
        tcp_worker("tflite") as worker,
        outboard.connect(tflite=worker.address, token=worker.token) as ob,
    ):
        tensor, other = ob.tflite.zeros(16), ob.tflite.zeros(16)

        def singly() -> None:
            for _ in range(_BATCH // 2):
                tensor.zero()
                tensor.copy_from(other)

        def batched() -> None:
            with ob.tflite.batch() as batch:
                for _ in range(_BATCH // 2):
                    batch.add(tensor.zero)
                    batch.add(tensor.copy_from, other)

        alone, together = (each / _BATCH for each in race(singly, batched, rounds=40))
    detail = f"{duration(together)} against {duration(alone)} each"
    yield Row(
        "Small operations, speed-up in batches of 100", detail, alone / together, "at least", 15
    )


def leases() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder, outboard.local("pytorch") as warm:
        make = [sys.executable, "-m", "outboard_examples.make_torch_model", folder]
        subprocess.run(make, check=True)

        def first_result() -> None:
            with warm.new_client() as ob:
                ob.pytorch.load(Path(folder, "classifier.pt2")).run([[0.0, 1.0], [1.0, 0.0]])

        def import_torch() -> None:
            subprocess.run([sys.executable, "-c", "import torch"], check=True)

        ours, theirs = race(first_result, import_torch, rounds=7)
    detail = f"{duration(ours)} against {duration(theirs)}"
    yield Row(
        "New lease, load and run, over importing PyTorch", detail, ours / theirs, "at most", 0.25
    )


def memory() -> Iterator[Row]:
    array = np.ones(_GIB, np.uint8)
    for name in ("tflite", "pytorch"):
        with outboard.local(name) as ob, ThreadPoolExecutor() as threads:
            worker = getattr(ob, name)
            worker.info()
            front = psutil.Process(worker.status().front_pid)
            idle = front.memory_info().rss
            before = peak = proportional_bytes(front)
            upload = threads.submit(worker.tensor, array)
            while not upload.done():
                peak = max(peak, proportional_bytes(front))
                time.sleep(0.01)
            peak = max(peak, proportional_bytes(front))
            upload.result()
        yield Row(f"Idle {name} front, MB", "resident set", idle / 1e6, "at most", 100)
        detail = f"{before / _GIB:.2f} GiB before it"
        yield Row(
            f"Whole {name} worker in a 1 GiB upload, GiB", detail, peak / _GIB, "at most", 1.3
        )
