import os
import subprocess

import numpy as np
import pytest

from outboard.pytorch.v1 import pytorch_pb2
from outboard.v1 import tensor_pb2, transfer_pb2
from tests.languages.messages import LARGE, SMALL, by_value, linear_model, noise
from tests.languages.puppet import Puppet, fails

EVERYWHERE = ["bool", "int8", "uint8", "int16", "int32", "int64", "float32", "float64"]
UNSIGNED = ["uint16", "uint32", "uint64"]
NATIVE_TYPES = {
    "java": EVERYWHERE,
    "node": EVERYWHERE + UNSIGNED,
    "go": [*EVERYWHERE, *UNSIGNED, "complex64", "complex128"],
}


def extremes(dtype):
    if np.dtype(dtype).kind in "iu":
        return np.array([np.iinfo(dtype).min, np.iinfo(dtype).max, 1, 2, 3, 4], dtype)
    values = np.array([-0.0, np.inf, 1e-40, 0.1, 0, -3], dtype)
    return values + 2j if values.dtype.kind == "c" else values


def assert_reverses(puppet, kind, array):
    """Reversing elements in the language's own array shows that it has read them as elements."""
    expected = by_value(array.ravel()[::-1].reshape(array.shape), "reversed")
    assert puppet.tensor("reverse", kind, by_value(array)) == expected


def test_native_arrays_become_tensors_and_back(puppet):
    for dtype in NATIVE_TYPES[puppet.language]:
        assert_reverses(puppet, dtype, extremes(dtype).reshape(2, 3))
        assert_reverses(puppet, dtype, np.ones((), dtype))
    assert_reverses(puppet, "float32", np.zeros((0, 3), np.float32))
    assert_reverses(puppet, "string", np.array(["", "a\0b", "ü漢😀"], object))


def test_plain_javascript_numbers_ask_to_be_converted():
    with Puppet("node") as puppet:
        made = puppet.tensor("reverse", "plain", by_value(np.float64([1, 2])))
    assert (made.convert, made.data) == (True, np.float64([2, 1]).tobytes())


def test_elements_of_the_wrong_type_or_length_or_place_are_refused(puppet):
    with fails("INVALID_ARGUMENT", "INT32, not"):
        puppet.do("reverse", "float32", by_value(np.int32([1])))
    with fails("INVALID_ARGUMENT", "fetch it first"):
        puppet.do("reverse", "float32", tensor_pb2.Tensor(handle={"id": 1}))
    for kind, data in [("string", b"\1\0"), ("string", b"\xff\xff\xff\xffa"), ("int32", b"12345")]:
        cut = tensor_pb2.Tensor(dtype=f"DATA_TYPE_{kind.upper()}", data=data)
        with fails("INVALID_ARGUMENT", "middle of an element"):
            puppet.do("reverse", kind, cut)


@pytest.mark.parametrize("size", [0, 1 << 20, len(LARGE.data)])
def test_a_tensor_and_a_file_go_up_and_come_down_in_chunks(leased, tmp_path, size):
    tensor = noise(size)
    assert leased.tensor("read", leased.hold("upload", tensor)) == tensor

    source, copy = tmp_path / "a modèle.bin", tmp_path / "copy"
    source.write_bytes(tensor.data)
    stored = leased.hold("upload_file", source)
    with fails("INVALID_ARGUMENT", "is a file"):
        leased.do("read", stored)
    leased.do("save", transfer_pb2.File(handle={"id": stored}), copy)
    assert copy.read_bytes() == tensor.data
    assert copy.stat().st_mode == source.stat().st_mode
    assert leased.live_handles == 1


def test_a_large_request_is_sent_in_chunks_and_its_result_fetched(puppet, relay):
    request = tensor_pb2.ReadTensorRequest(tensor=LARGE)
    relay.corrupt("up")  # Only a chunked upload has a checksum.
    with fails("CHECKSUM_MISMATCH"):
        puppet.call(request)
    result = puppet.call(request).tensor
    assert result.HasField("handle")
    assert puppet.tensor("fetch", result) == LARGE
    assert puppet.tensor("fetch", SMALL) == SMALL
    assert puppet.live_handles == 0


def test_large_files_and_lists_of_tensors_in_a_request_are_uploaded(
    puppet, relay_to, served, tmp_path
):
    relay, path = relay_to(served["pytorch"]), tmp_path / "weights"
    model = linear_model(puppet.open(relay.address), features=1 << 19)
    weight = by_value(np.arange(1 << 20, dtype=np.float32).reshape(2, -1), "0.weight")
    bias = by_value(np.float32([1, 2]), "0.bias")
    puppet.call(pytorch_pb2.ImportWeightsRequest(model=model, tensors=[bias, weight]))
    puppet.do("save", puppet.call(pytorch_pb2.ExportWeightsRequest(model=model)).file, path)

    other = linear_model(puppet, features=1 << 19)
    restore = pytorch_pb2.ImportWeightsRequest(model=other, file={"content": path.read_bytes()})
    relay.corrupt("up")
    with fails("CHECKSUM_MISMATCH"):
        puppet.call(restore)
    puppet.call(restore)
    state = puppet.call(pytorch_pb2.GetStateDictRequest(model=other)).tensors
    assert [puppet.tensor("fetch", each) for each in state] == [weight, bias]
    assert puppet.live_handles == 2


def test_a_damaged_download_leaves_the_old_file_and_a_cut_one_is_whole(puppet, relay, tmp_path):
    source, copy = tmp_path / "source", tmp_path / "copy"
    source.write_bytes(LARGE.data)
    first, second = ({"id": puppet.hold("upload_file", source)} for _ in range(2))
    puppet.do("save", transfer_pb2.File(content=b"old"), copy)
    relay.corrupt("down")
    with fails("CHECKSUM_MISMATCH"):
        puppet.do("save", transfer_pb2.File(handle=first), copy)
    assert copy.read_bytes() == b"old"
    relay.cut("down", after=3 << 20)
    puppet.do("save", transfer_pb2.File(handle=second), copy)
    assert copy.read_bytes() == LARGE.data
    assert (relay.faults, sorted(tmp_path.iterdir())) == (2, [copy, source])


def test_a_refused_upload_says_why_and_the_lease_lives_on(puppet, served, tmp_path):
    puppet.open(served["tflite"].address, max_bytes="1M")
    with fails("QUOTA_EXCEEDED"):
        puppet.do("upload", LARGE)
    with fails("INVALID_ARGUMENT"):
        puppet.do("upload", tensor_pb2.Tensor(dtype=SMALL.dtype, shape=[4], data=SMALL.data))
    with fails("INVALID_ARGUMENT", "zip archive"):
        puppet.do("upload_file", tmp_path)
    with fails("NATIVE", "absent"):
        puppet.do("upload_file", tmp_path / "absent")
    with fails("NATIVE", "absent"):
        puppet.do("save", transfer_pb2.File(content=b"x"), tmp_path / "absent" / "file")
    assert puppet.live_handles == 0


def test_a_saved_file_keeps_its_mode_its_owner_and_the_link_to_it(leased, tmp_path):
    real, link, dangling = (tmp_path / name for name in ("real", "link", "dangling"))
    real.write_bytes(b"old, and longer")
    real.chmod(0o640)
    if os.getuid() == 0:
        os.chown(real, 1234, 5678)
    before = real.stat()
    link.symlink_to("real")
    dangling.symlink_to("new")
    for path in (link, dangling):
        leased.do("save", transfer_pb2.File(content=b"new"), path)
        assert (path.is_symlink(), path.read_bytes()) == (True, b"new")
    after = real.stat()
    assert (after.st_mode, after.st_uid, after.st_gid) == (before.st_mode, *before[4:6])
    assert len(list(tmp_path.iterdir())) == 4


def test_a_fifo_is_written_to_once_even_if_the_download_starts_again(puppet, relay, tmp_path):
    (source := tmp_path / "source").write_bytes(LARGE.data)
    stored = transfer_pb2.File(handle={"id": puppet.hold("upload_file", source)})
    os.mkfifo(fifo := tmp_path / "fifo")
    relay.cut("down", after=3 << 20)
    with subprocess.Popen(["timeout", "60", "cmp", fifo, source]) as reader:
        puppet.do("save", stored, fifo)
    assert (reader.returncode, relay.faults, fifo.is_fifo()) == (0, 1, True)
