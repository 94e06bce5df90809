"""Uploads through shared memory."""

import os
import secrets
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from outboard.v1 import tensor_pb2, transfer_pb2
from tests.support import refused

LARGE = np.random.default_rng(0).integers(0, 1 << 30, (5 << 20) + 3, np.int32)


def attached(worker):
    links = (os.readlink(path) for path in Path(f"/proc/{worker.info().lease_pid}/fd").iterdir())  # noqa: PTH115
    return [link for link in links if "outboard-upload-" in link]


def test_a_local_worker_is_given_tensors_through_memory_that_has_no_name(any_worker):
    with ThreadPoolExecutor(3) as threads:  # Those that find it in use go through gRPC.
        tensors = list(threads.map(any_worker.tensor, (LARGE + n for n in range(3))))
    for n, tensor in enumerate(tensors):
        np.testing.assert_array_equal(tensor.numpy(), LARGE + n, strict=True)
    (link,) = attached(any_worker)
    assert link.endswith("(deleted)")


@pytest.mark.parametrize("flags", [[], ["--shared-memory"]])
def test_on_tcp_it_is_the_operators_choice(serve, flags):
    with serve("tflite", *flags).connect() as ob:
        np.testing.assert_array_equal(ob.tflite.tensor(LARGE).numpy(), LARGE)
        assert len(attached(ob.tflite)) == len(flags)


def test_ranges_are_checked_on_both_sides(raw):
    def fill(**fields):
        request = transfer_pb2.CopyAttachedRequest(**{"tensor": tensor, **fields})
        return list(raw.stream(transfer_pb2.CopyAttachedRequest, [request]))

    def create(dtype):
        request = tensor_pb2.CreateTensorRequest(zeros={"dtype": dtype, "shape": [4]})
        return raw.call(request).tensor.handle

    tensor = create("DATA_TYPE_UINT8")
    with refused("INVALID_ARGUMENT", "no memory is attached"):
        fill(size=1)
    for key in ("inputs", "outboard-upload-/../inputs", "outboard-upload-missing"):
        with refused("INVALID_ARGUMENT"):
            raw.call(transfer_pb2.AttachMemoryRequest(key=key))
    (path := Path(f"/dev/shm/outboard-upload-{secrets.token_hex(8)}")).write_bytes(b"abcdef")
    raw.call(transfer_pb2.AttachMemoryRequest(key=path.name))
    path.unlink()
    fill(position=1, offset=4, size=2)
    for wrong in ({"position": 3, "size": 2}, {"offset": 5, "size": 2}, {"offset": 2**64 - 1}):
        with refused("INVALID_ARGUMENT", "does not lie within"):
            fill(**wrong)
    with refused("INVALID_ARGUMENT", "numbers"):
        fill(tensor=create("DATA_TYPE_STRING"), size=1)
    assert (
        raw.call(tensor_pb2.ReadTensorRequest(tensor={"handle": tensor})).tensor.data == b"\0ef\0"
    )
