import array
import struct

import numpy as np
import pytest
import torch

from outboard.v1 import handle_pb2
from outboard.v1 import tensor_pb2 as pb
from outboard.wire.tensors import dtype_name, numpy_dtype
from tests.support import fails, refused

NUMERIC = [c for c in pb.DataType.values() if c not in (0, pb.DATA_TYPE_STRING)]


def assert_identical(got, want):
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    assert got.tobytes() == want.tobytes()


def test_every_type_and_layout_comes_back_bit_for_bit(any_worker):
    for code in NUMERIC:
        dtype = numpy_dtype(code)
        base = np.random.default_rng(code).integers(0, 2, (4, 6)).astype("f4").astype(dtype)
        for value in (base, base.T, base[::2, ::-3], base[0, ::2], base[0, 0, ...], base[:0]):
            tensor = any_worker.tensor(value)
            assert (tensor.dtype, tensor.shape) == (dtype_name(code), value.shape)
            assert_identical(tensor.numpy(), value)


def test_strings_keep_every_byte(any_worker):
    strings = np.array([[b"", b"nul\0\0"], ["snow \u2603", b"\xff"]], object)
    expected = [[b"", "snow \u2603".encode()], [b"nul\0\0", b"\xff"]]
    assert any_worker.tensor(strings.T).numpy().tolist() == expected
    assert any_worker.tensor([b"a\0", b"bc"]).numpy().tolist() == [b"a\0", b"bc"]
    assert any_worker.tensor(np.array(["x", "yz"])).numpy().tolist() == [b"x", b"yz"]
    assert any_worker.tensor("alone").numpy().item() == b"alone"
    assert any_worker.tensor(np.empty((0, 2), object)).numpy().shape == (0, 2)


class OnlyDlpack:
    def __init__(self, source):
        self.__dlpack__, self.__dlpack_device__ = source.__dlpack__, source.__dlpack_device__


class OnlyArray:
    def __array__(self, dtype=None, copy=None):
        return np.array([1, 2], np.int16)


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (torch.tensor([1.0, 2.0], requires_grad=True), "float32"),
        (torch.tensor([1, 9, 2], dtype=torch.bfloat16)[::2], "bfloat16"),
        (torch.tensor([1.0, 2.0]).to(torch.float8_e4m3fn), "float8_e4m3fn"),
        (OnlyDlpack(torch.tensor([1, 2], dtype=torch.int32)), "int32"),
        (OnlyArray(), "int16"),
        (array.array("H", [1, 2]), "uint16"),
        (np.array([1, 2], ">i4"), "int32"),
        ([1.0, 2.0], "float64"),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_anything_with_the_array_or_dlpack_protocol(ob, value, dtype):
    result = ob.tflite.tensor(value).numpy()
    assert (result.dtype.name, result.astype(float).tolist()) == (dtype, [1, 2])
    assert result.flags.writeable


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        ([[1], [2, 3]], "INVALID_ARGUMENT"),
        (None, "INVALID_ARGUMENT"),
        ([1, "two"], "INVALID_ARGUMENT"),
        (np.zeros(1, "datetime64[s]"), "UNSUPPORTED"),
    ],
)
def test_what_is_not_a_tensor(ob, value, reason):
    with fails(reason):
        ob.tflite.tensor(value)


def test_views_share_memory(ob):
    tensor = ob.tflite.tensor(np.arange(12, dtype=np.int32).reshape(3, 4))
    view = tensor.view(2, 8, shape=(-1, 3))
    assert (view.position, view.limit, view.capacity, view.shape) == (2, 8, 12, (2, 3))
    view.fill(-1)
    view.view(1, 3).zero()
    assert tensor.numpy().ravel().tolist() == [0, 1, -1, 0, 0, -1, -1, -1, 8, 9, 10, 11]
    assert tensor.view(12).numpy().shape == (0,)
    for position, limit, shape in ((-1, 3, None), (5, 4, None), (0, 13, None), (0, 6, (4,))):
        with fails("INVALID_ARGUMENT"):
            tensor.view(position, limit, shape)


def test_copies_may_overlap_and_share_nothing_afterwards(ob):
    tensor = ob.tflite.tensor(np.arange(6))
    clone = ob.tflite.tensor(tensor)
    tensor.view(1, 6).copy_from(tensor.view(0, 5))
    assert tensor.numpy().tolist() == [0, 0, 1, 2, 3, 4]
    assert clone.numpy().tolist() == [0, 1, 2, 3, 4, 5]
    with fails("INVALID_ARGUMENT", "2 elements and the destination 6"):
        tensor.copy_from([1, 2])
    with fails("INVALID_ARGUMENT", "must be int64, not float32"):
        tensor.copy_from(np.zeros(6, np.float32))


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("uint8", 255),
        ("int64", 2**62 + 1),
        ("bool", 1),
        ("bfloat16", 1.5),
        ("complex64", 2j),
        ("float16", np.inf),
        ("int4", -8),
        ("uint64", 2**64 - 1),
    ],
)
def test_fill_converts_a_value_that_fits(ob, dtype, value):
    tensor = ob.tflite.zeros((2,), dtype)
    tensor.fill(value)
    assert tensor.numpy().tolist() == [value, value]


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("uint8", 256),
        ("uint64", -1),
        ("int32", 0.5),
        ("int32", np.nan),
        ("bool", 2),
        ("float16", 1e9),
        ("float32", 1j),
        ("float32", "1"),
        ("string", 1),
        ("int4", 8),
        ("float32", [1, 2]),
    ],
)
def test_fill_refuses_a_value_that_does_not(ob, dtype, value):
    with fails("INVALID_ARGUMENT"):
        ob.tflite.zeros((2,), dtype).fill(value)


def test_compare_orders_like_memcmp(ob):
    def compare(left, right):
        result = ob.tflite.tensor(left).compare(right)
        return bool(result), result.order, result.first_difference

    nans = np.array([np.nan, 0.0])
    assert compare(nans, nans) == (True, 0, None)
    assert compare(nans, np.array([np.nan, -0.0])) == (False, -1, 1)
    assert compare(np.array([1], "u2"), np.array([256], "u2")) == (False, 1, 0)
    assert compare([1, 2, 3], [1, 2]) == (False, 1, 2)
    assert compare([[1, 2]], [1, 2]) == (False, 0, None)
    assert compare(["a", "b"], ["a", "c"]) == (False, -1, 1)
    large = np.zeros(3 << 20, np.uint16)
    changed = large.copy()
    changed[-2] = 1
    assert compare(large, changed) == (False, -1, large.size - 2)


def test_numbers_written_by_hand(raw):
    by_hand = pb.Tensor(dtype=pb.DATA_TYPE_INT16, shape=[2], numbers=[1, -2])
    assert raw.call(pb.ReadTensorRequest(tensor=by_hand)).tensor.data == struct.pack("<2h", 1, -2)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"dtype": "DATA_TYPE_FLOAT32", "shape": [1 << 40], "data": b"1234"}, "bytes, not 4"),
        ({"dtype": "DATA_TYPE_FLOAT32", "shape": [-1, -1], "data": b"1234"}, "negative"),
        ({"dtype": "DATA_TYPE_FLOAT32", "shape": [1 << 62, 4, 0]}, "too large"),
        ({"dtype": "DATA_TYPE_UINT8", "shape": [1] * 99, "data": b"1"}, "dimensions"),
        ({"dtype": "DATA_TYPE_STRING", "shape": [1 << 40], "data": b"1234"}, "at least"),
        ({"dtype": "DATA_TYPE_STRING", "shape": [1], "data": b"\xff\0\0\0a"}, "past the end"),
        ({"dtype": "DATA_TYPE_STRING", "shape": [1], "data": b"\0\0\0\0a"}, "follow the last"),
        ({"dtype": 999, "data": b"1"}, "999"),
        ({"shape": [3], "numbers": [1, 2]}, "takes 3 numbers"),
        ({"data": b"1"}, "no dtype"),
    ],
)
def test_a_shape_is_checked_against_its_bytes(raw, fields, cause):
    with refused("INVALID_ARGUMENT", cause):
        raw.call(pb.CreateTensorRequest(copy_of=pb.Tensor(**fields)))
    assert raw.call(handle_pb2.GetMemoryStatsRequest()).stats.peak_bytes == 0
