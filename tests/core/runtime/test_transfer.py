import queue
import zlib

import numpy as np
import pytest

import outboard
from outboard.v1 import handle_pb2, tensor_pb2
from outboard.v1.transfer_pb2 import DownloadRequest, TransferHeader, UploadRequest
from tests.support import eventually, refused

PAST_2_GIB = (2 << 30) + 4097


def header(size, shape=None):
    spec = shape and tensor_pb2.TensorSpec(dtype=tensor_pb2.DATA_TYPE_UINT8, shape=shape)
    return UploadRequest(header=TransferHeader(size=size, tensor=spec))


def chunk(data):
    return UploadRequest(chunk=data)


def checksum(data):
    return UploadRequest(crc32=zlib.crc32(data))


def live_handles(raw):
    return raw.call(handle_pb2.GetMemoryStatsRequest()).stats.live_handles


@pytest.mark.large
def test_a_tensor_past_2_gib_goes_both_ways(ob):
    array = np.resize(np.arange(251, dtype=np.uint8).repeat(4099), PAST_2_GIB)
    tensor = ob.caffe.tensor(array)
    assert ob.caffe.memory().peak_bytes == PAST_2_GIB
    assert zlib.crc32(tensor.numpy()) == zlib.crc32(array)


def test_large_operands_and_results_leave_no_handles(ob):
    array = np.random.default_rng(0).random((1500, 1000)).T
    strings = np.array([bytes([n]) * (1 << 20) for n in range(5)], object)
    for value in (array, strings):
        with ob.caffe.zeros(value.shape, value.dtype) as tensor:
            tensor.copy_from(value)
            np.testing.assert_array_equal(tensor.numpy(), value)
            assert ob.caffe.memory().live_handles == 1


def test_progress_is_reported(ob):
    seen = []
    with outboard.transfer_progress(lambda done, total: seen.append((done >> 20, total >> 20))):
        ob.caffe.tensor(np.zeros(6 << 20, np.uint8)).numpy()
    assert seen == [(4, 6), (6, 6), *((done, 6) for done in range(1, 7))]


@pytest.mark.parametrize("length", [0, 1, 127, 16383, 16384, 2097151, 2097152])
@pytest.mark.parametrize("as_tensor", [False, True])
def test_plain_protobuf_messages_transfer_within_grpcs_default_limits(raw, length, as_tensor):
    data = np.random.default_rng(length).bytes(3 * length)
    pieces = [data[i * length : (i + 1) * length] for i in range(3)]
    opening = header(len(data), [len(data)] if as_tensor else None)
    handle = raw.stream(UploadRequest, [opening, *map(chunk, pieces), checksum(data)]).handle
    first, *middle, last = raw.call(DownloadRequest(handle=handle))
    assert first.header == opening.header
    assert b"".join(part.chunk for part in middle) == data
    assert last.crc32 == zlib.crc32(data)


def test_a_large_result_comes_by_handle(raw):
    spec = tensor_pb2.TensorSpec(dtype=tensor_pb2.DATA_TYPE_UINT8, shape=[5 << 20])
    tensor = raw.call(tensor_pb2.CreateTensorRequest(zeros=spec)).tensor
    result = raw.call(tensor_pb2.ReadTensorRequest(tensor=tensor)).tensor
    assert not result.data
    assert result.handle.id not in (0, tensor.handle.id)


@pytest.mark.parametrize(
    ("messages", "reason", "cause"),
    [
        ([header(3), chunk(b"abd"), checksum(b"abc")], "CHECKSUM_MISMATCH", "CRC-32"),
        ([header(3), chunk(b"ab"), checksum(b"ab")], "INVALID_ARGUMENT", "after 2 of 3"),
        ([header(3, [3]), chunk(b"abcd")], "INVALID_ARGUMENT", "more than"),
        ([header(3), chunk(b"abc")], "INVALID_ARGUMENT", "end with its CRC"),
        ([header(0), checksum(b""), chunk(b"a")], "INVALID_ARGUMENT", "end with its CRC"),
        ([chunk(b"abc")], "INVALID_ARGUMENT", "start with a header"),
        ([], "INVALID_ARGUMENT", "start with a header"),
        ([header(3, [1 << 40])], "INVALID_ARGUMENT", "not 3"),
        ([header(1 << 50, [1 << 50])], "QUOTA_EXCEEDED", "1.0 PiB"),
        ([header(1 << 63)], "QUOTA_EXCEEDED", "quota"),
    ],
)
def test_a_bad_upload_leaves_nothing(raw, messages, reason, cause):
    with refused(reason, cause):
        raw.stream(UploadRequest, messages)
    assert live_handles(raw) == 0


def test_an_upload_that_breaks_off_leaves_nothing_and_can_be_retried(raw):
    data = bytes(1 << 20)
    outbox = queue.Queue()
    messages = [header(2 << 20), chunk(data), chunk(data), checksum(data * 2)]
    call = raw.method(UploadRequest).future(iter(outbox.get, None), metadata=raw.metadata(1))
    for message in messages[:2]:
        outbox.put(message)
    eventually(outbox.empty)
    call.cancel()
    outbox.put(None)
    assert live_handles(raw) == 0
    assert raw.stream(UploadRequest, messages, 1) == raw.stream(UploadRequest, messages, 1)
    assert live_handles(raw) == 1


def test_a_download_that_is_abandoned_frees_the_lease(raw):
    spec = tensor_pb2.TensorSpec(dtype=tensor_pb2.DATA_TYPE_UINT8, shape=[200 << 20])
    handle = raw.call(tensor_pb2.CreateTensorRequest(zeros=spec)).tensor.handle
    download = raw.call(DownloadRequest(handle=handle))
    assert next(download).header.size == 200 << 20
    download.cancel()
    assert live_handles(raw) == 1
