"""Tensors to and from JSON values, with no change beyond the rounding of a float."""

import base64
import json
import math
import re
import struct
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import orjson

from outboard.errors import InvalidArgumentError, LimitExceededError, UnsupportedError
from outboard.v1.tensor_pb2 import (
    DATA_TYPE_BOOL,
    DATA_TYPE_FLOAT32,
    DATA_TYPE_FLOAT64,
    DATA_TYPE_STRING,
    TensorSpec,
)
from outboard.wire import tensors
from outboard.wire.tensors import Array, DataTypeCode
from outboard_workers.core.common.casting import convert
from outboard_workers.core.common.optional_inputs import find_input
from outboard_workers.serving.front.messages import Response
from outboard_workers.serving.http.json_text import noun, utf8

if TYPE_CHECKING:
    from outboard_workers.serving.front.deployment import Deployment

MAX_TENSORS = 4096  # Limit: Inputs, or outputs, that an HTTP request names (LIMIT_EXCEEDED)
MAX_REPLY_VALUES = 16_000_000  # Limit: Values in the JSON of an HTTP reply (LIMIT_EXCEEDED)
_NOT_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
_DIGITS = re.compile(r"-?[0-9]{1,20}")
#: From here on a float stands for more than one whole number.
_EXACT = 2**53
_FROM_URL_SAFE = str.maketrans("-_", "+/", "\r\n")


class ModelInputs(NamedTuple):
    """What a reader of JSON has to know of a model."""

    specs: Sequence[TensorSpec]
    float_type: DataTypeCode
    #: Its inputs are columns, so null is a missing value, and a number can name a category.
    is_table: bool

    @classmethod
    def of(cls, deployment: "Deployment") -> "ModelInputs":
        return cls(list(deployment.signature.inputs), deployment.float_type, deployment.is_table)

    def spec(self, name: str) -> TensorSpec | None:
        found = find_input(self.specs, name)
        return found[0] if found else None

    def type_for(self, name: str, values: list[Any]) -> DataTypeCode:
        """The input's own type. If it takes any, numbers are floats, as in a lease's calls."""
        if (spec := self.spec(name)) and spec.dtype:
            return spec.dtype
        first = values[0] if values else 0
        if isinstance(first, dict) or (isinstance(first, str) and first not in _NOT_FINITE):
            return DATA_TYPE_STRING
        return DATA_TYPE_BOOL if isinstance(first, bool) else self.float_type


class Result(NamedTuple):
    """An output, copied out of the instance."""

    name: str
    dtype: DataTypeCode
    shape: tuple[int, ...]
    #: Its bytes.
    data: Array

    def array(self) -> Array:
        return tensors.decode(self.dtype, self.shape, self.data.data)


class Answer(NamedTuple):
    version: int
    results: list[Result]


def copy_out(response: Response) -> Answer:
    """Through NumPy, which frees the GIL as it copies."""
    memory = np.frombuffer(response.memory, np.uint8)
    return Answer(
        response.version,
        [
            Result(x.name, x.dtype, x.shape, memory[x.start : x.end].copy())
            for x in response.outputs
        ],
    )


def check_count(count: int) -> None:
    if count > MAX_TENSORS:
        raise LimitExceededError(f"a request names at most {MAX_TENSORS} inputs, or outputs")


def flatten(value: object, what: str) -> tuple[tuple[int, ...], list[Any]]:
    """The shape of nested lists, and their elements in row-major order."""
    shape, level = [], [value]
    while level and type(level[0]) is list:
        rows: list[Any] = level
        if set(map(type, rows)) != {list} or len(set(map(len, rows))) > 1:
            raise InvalidArgumentError(f"{what} is ragged: its lists differ in length or in depth")
        shape.append(len(rows[0]))
        level = rows[0] if len(rows) == 1 else list(chain.from_iterable(rows))
    tensors.element_count(shape)
    return tuple(shape), level


def pack(values: list[Any], dtype: DataTypeCode, what: str, is_table: bool = False) -> bytes:
    """The elements' bytes. A value that the type cannot hold is refused."""
    name, kinds = tensors.dtype_name(dtype), set(map(type, values))
    if list in kinds:
        raise InvalidArgumentError(f"{what} is ragged: its lists differ in length or in depth")
    if dtype == DATA_TYPE_STRING:
        return pack_strings(_string(each, what, is_table) for each in values)
    if "float" in name:
        if not kinds <= {int, float}:
            values = [_float(each, what, is_table) for each in values]
        if dtype == DATA_TYPE_FLOAT32:  # The usual case, in a fraction of NumPy's time.
            with suppress(OverflowError, struct.error):
                return struct.pack(f"<{len(values)}f", *values)
        array = _array(values, DATA_TYPE_FLOAT64, what)
        return convert(array, dtype, what).tobytes()
    if "int" in name:
        if not kinds <= {int}:
            values = [_integer(each, what, name) for each in values]
        limits = np.iinfo(tensors.numpy_dtype(dtype))
        for extreme in (min(values), max(values)) if values else ():
            if not limits.min <= extreme <= limits.max:
                raise _does_not_fit(what, name, extreme)
    elif dtype != DATA_TYPE_BOOL:
        raise UnsupportedError(f"{what} is {name}, which JSON cannot carry")
    elif wrong := kinds - {bool}:
        raise InvalidArgumentError(f"{what} takes true or false, not {noun(wrong.pop())}")
    return _array(values, dtype, what).tobytes()


def pack_strings(strings: Iterable[bytes]) -> bytes:
    return bytes(tensors.encode(np.fromiter(strings, object)))


def from_base64(text: object, what: str) -> bytes:
    """Either alphabet, with or without padding and line breaks."""
    try:
        if not isinstance(text, str):
            raise ValueError("it is not a string")
        digits = text.translate(_FROM_URL_SAFE).rstrip("=")
        return base64.b64decode(digits + "=" * (-len(digits) % 4), validate=True)
    except ValueError as error:
        raise InvalidArgumentError(f"{what} is not base64: {error}") from None


def is_base64(value: object) -> bool:
    return isinstance(value, dict) and value.keys() == {"b64"}


def json_size(results: Sequence[Result]) -> int:
    """Bytes that stand for the work of writing them as JSON, if they are within the limit."""
    values = sum(math.prod(filter(None, each.shape)) for each in results)
    if values > MAX_REPLY_VALUES:
        raise LimitExceededError(
            f"a reply's JSON has at most {MAX_REPLY_VALUES:,} values, and the outputs have "
            f"{values:,}; send fewer rows, or ask for binary tensors"
        )
    return max(4 * values, sum(len(each.data) for each in results))


def to_json(result: Result, not_finite: Callable[[str], object], binary: bool = False) -> Array:
    """An array that ``dumps`` writes. ``binary`` writes even text as base64."""
    array, name = result.array(), tensors.dtype_name(result.dtype)
    if result.dtype == DATA_TYPE_STRING:
        strings = (_to_base64(each) if binary else _to_text(each) for each in array.flat)
        return np.fromiter(strings, object, array.size).reshape(array.shape)
    if "complex" in name:
        raise UnsupportedError(f"output {result.name!r} is {name}, which JSON cannot carry")
    if "float" in name and array.itemsize < 4:
        array = array.astype(np.float32)
    if "float" not in name or (finite := np.isfinite(array)).all():
        return array
    # Through JSON, so that a float32 is written with the same few digits as ever.
    mixed = np.array(orjson.loads(dumps(array)), object)
    mixed[~finite] = [not_finite(json.dumps(each)) for each in array[~finite].tolist()]
    return mixed


def dumps(document: object) -> bytes:
    """orjson writes arrays of numbers itself, and asks for the others as lists."""
    return orjson.dumps(document, np.ndarray.tolist, orjson.OPT_SERIALIZE_NUMPY)


def _array(values: list[Any], dtype: DataTypeCode, what: str) -> Array:
    try:
        return np.fromiter(values, tensors.numpy_dtype(dtype), len(values))
    except OverflowError:
        raise InvalidArgumentError(f"{what} has a number that no type can hold") from None


def _float(value: object, what: str, is_table: bool) -> object:
    if type(value) in (int, float):
        return value
    if isinstance(value, str) and value in _NOT_FINITE:
        return _NOT_FINITE[value]
    if value is None and is_table:
        return math.nan
    advice = '; send NaN as "NaN"' * (value is None)
    raise InvalidArgumentError(f"{what} takes numbers, not {noun(type(value))}{advice}")


def _integer(value: object, what: str, name: str) -> object:
    if type(value) is int:
        return value
    if isinstance(value, str) and _DIGITS.fullmatch(value):
        return int(value)
    if not isinstance(value, float):
        raise InvalidArgumentError(f"{what} takes whole numbers, not {noun(type(value))}")
    if not (value.is_integer() and abs(value) < _EXACT):
        raise _does_not_fit(what, name, value)
    return int(value)


def _string(value: object, what: str, is_table: bool) -> bytes:
    if isinstance(value, str):
        return utf8(value, what)
    if isinstance(value, dict) and is_base64(value):
        return from_base64(value["b64"], what)
    if is_table and not isinstance(value, dict):
        return b"" if value is None or value != value else json.dumps(value).encode()
    raise InvalidArgumentError(
        f'{what} takes strings, or bytes as {{"b64": "..."}}, not {noun(type(value))}'
    )


def _does_not_fit(what: str, name: str, value: object) -> InvalidArgumentError:
    return InvalidArgumentError(f"{what} must be {name}, which cannot hold {str(value)[:40]}")


def _to_text(content: bytes) -> object:
    try:
        return content.decode()
    except UnicodeDecodeError:
        return _to_base64(content)


def _to_base64(content: bytes) -> object:
    return {"b64": base64.b64encode(content).decode()}
