"""BlobProto to array and back, with no copy of the numbers and no loop over them."""

import math
from dataclasses import dataclass

import numpy as np

from outboard.caffe.v1.schema_pb2 import BlobProto, BlobShape
from outboard.wire import wire_format
from outboard.wire.tensors import MAX_RANK, Array, Bytes
from outboard_workers.caffe.messages.unknown import numbered

_LEGACY_DIMS = ("num", "channels", "height", "width")
_DATA, _DOUBLE_DATA = BlobProto.DATA_FIELD_NUMBER, BlobProto.DOUBLE_DATA_FIELD_NUMBER
_DIFFS = (BlobProto.DIFF_FIELD_NUMBER, BlobProto.DOUBLE_DIFF_FIELD_NUMBER)
# NVCaffe stores its numbers as raw bytes, beside their type.
_RAW_TYPE, _RAW_DATA = 10, 12
_RAW_DTYPES = {0: "<f8", 1: "<f4", 2: "<f2"}


@dataclass(frozen=True)
class Blob:
    shape: tuple[int, ...]
    #: Flat, read-only, and perhaps a view of the file.
    values: Array
    #: Old files give every blob four axes.
    legacy: bool = False

    @classmethod
    def of(cls, array: Array) -> "Blob":
        return cls(array.shape, np.array(array, np.float32, order="C").reshape(-1))

    @property
    def flaw(self) -> str:
        if len(self.shape) > MAX_RANK:
            return f"has {len(self.shape)} axes"
        # NumPy refuses an empty array too when its other sizes overflow.
        impossible = min(self.shape, default=0) < 0 or math.prod(filter(None, self.shape)) >= 2**31
        if impossible or math.prod(self.shape) != self.values.size:
            return f"has shape {list(self.shape)} and {self.values.size} values"
        return ""

    def fits(self, shape: tuple[int, ...]) -> bool:
        return self.shape == ((1,) * (4 - len(shape)) + shape if self.legacy else shape)


def decode(encoded: memoryview) -> Blob:
    payloads: dict[int, memoryview] = {}
    rest = []
    for number, wire_type, start, inner, end in wire_format.spans(encoded):
        if number not in (_DATA, _DOUBLE_DATA, _RAW_DATA, *_DIFFS):
            rest.append(encoded[start:end])
        elif wire_type == wire_format.DELIMITED and number not in payloads:
            payloads[number] = encoded[inner:end]
        else:
            return decode(_packed(encoded))
    header = BlobProto.FromString(b"".join(rest))
    raw_types = [f.data for f in numbered(header) if f.field_number == _RAW_TYPE]
    dtypes = {_DOUBLE_DATA: "<f8", _DATA: "<f4"}
    if raw_types and raw_types[-1] in _RAW_DTYPES:
        dtypes[_RAW_DATA] = _RAW_DTYPES[raw_types[-1]]
    values: Array = np.empty(0, np.float32)
    for number, dtype in dtypes.items():
        if (payload := payloads.get(number)) and not values.size:
            values = np.frombuffer(payload, dtype, len(payload) // np.dtype(dtype).itemsize)
    legacy = any(field.name in _LEGACY_DIMS for field, _ in header.ListFields())
    shape = tuple((getattr(header, n) for n in _LEGACY_DIMS) if legacy else header.shape.dim)
    with np.errstate(over="ignore"):
        return Blob(shape, values.astype(np.float32, copy=False), legacy)


def encode(blob: Blob) -> list[Bytes]:
    data = wire_format.delimited(_DATA, [blob.values.astype("<f4", copy=False).view(np.uint8).data])
    if blob.legacy:
        number, channels, height, width = blob.shape
        header = BlobProto(num=number, channels=channels, height=height, width=width)
        return [header.SerializeToString(), *data]
    return [*data, BlobProto(shape=BlobShape(dim=blob.shape)).SerializeToString()]


def _packed(encoded: memoryview) -> memoryview:
    """Numbers written one by one, or in several runs, as one run."""
    blob = BlobProto.FromString(bytes(encoded))
    blob.DiscardUnknownFields()
    return memoryview(blob.SerializeToString())
