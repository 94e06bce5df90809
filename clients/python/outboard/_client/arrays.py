"""Whatever the user calls an array, to and from what the wire carries."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from importlib.util import find_spec
from numbers import Number
from typing import Any

import numpy as np

from outboard._client.dlpack import from_dlpack
from outboard.errors import InvalidArgumentError, UnsupportedError
from outboard.v1.tensor_pb2 import DATA_TYPE_BFLOAT16, DATA_TYPE_STRING, TensorSpec
from outboard.wire import tensors
from outboard.wire.tensors import Array, Bytes, DataTypeCode


class Convertible(np.ndarray[Any, Any]):
    """A view of an array that the worker may convert to the type that it needs."""


class Member(Convertible):
    """One of the arrays of a file, which the worker passes over if no input takes it."""


#: Python's own values have no dtype, so the worker gives them the one that it needs.
UNTYPED = (list, tuple, range, bool, int, float, complex, Convertible, Member)


@dataclass(frozen=True)
class Spec:
    """The name, type and shape of a tensor. A size of -1, or a shape of None, means any."""

    name: str
    dtype: str
    shape: tuple[int, ...] | None
    #: A call may leave this input out. A "*" in its name stands for any key or index.
    optional: bool = False


def specs(messages: Sequence[TensorSpec]) -> tuple[Spec, ...]:
    return tuple(
        Spec(
            m.name,
            tensors.dtype_name(m.dtype),
            None if m.unknown_rank else tuple(m.shape),
            m.optional,
        )
        for m in messages
    )


def as_array(value: Any) -> tuple[DataTypeCode, Array]:
    """The wire type of a value, and an array that ``tensors.encode`` takes."""
    if not isinstance(value, np.ndarray):
        try:
            if getattr(value, "requires_grad", False):
                value = value.detach()
            if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
                return from_dlpack(value)
            value = _through_array_protocol(value)
        except (TypeError, ValueError, BufferError, RuntimeError) as error:
            return _through_dlpack(value, error)
    code = tensors.dtype_code(value.dtype)
    if code == DATA_TYPE_STRING:
        return code, _as_byte_strings(value)
    if not value.dtype.isnative:
        value = value.astype(value.dtype.newbyteorder("="))
    return code, np.asarray(value)


def as_columns(inputs: Any) -> Any:
    """A table model's inputs, which may hold missing values and dates, as a data frame's do."""
    if not isinstance(inputs, Mapping):
        return inputs
    return {name: _as_column(value) for name, value in inputs.items()}


def _as_column(value: Any) -> Any:
    if not (isinstance(value, list | tuple) or hasattr(value, "dtype")):
        return value
    with suppress(InvalidArgumentError, UnsupportedError):
        as_array(value)
        return value
    with suppress(TypeError, ValueError):
        if (array := np.asarray(value)).dtype.kind == "M":
            value = array.astype("datetime64[us]")  # A finer one would become an int.
        cells = [None if _is_gap(each) else each for each in np.asarray(value, object).tolist()]
        if all(isinstance(each, Number | np.bool_ | None) for each in cells):
            return np.array(cells, np.float64)
        return [str(e) if isinstance(e, Number | date) else "" if e is None else e for e in cells]
    return value  # For as_array to say what is wrong with it.


def _is_gap(cell: Any) -> bool:
    return not isinstance(cell, str) and str(cell) in ("None", "nan", "NaT", "<NA>")


def to_numpy(code: DataTypeCode, shape: Sequence[int], data: Bytes) -> Array:
    """A writable array. Without ml_dtypes, bfloat16 is widened to float32, which is exact."""
    if code == DATA_TYPE_BFLOAT16 and not (sys.modules.get("ml_dtypes") or find_spec("ml_dtypes")):
        widened = np.frombuffer(data, np.uint16).astype(np.uint32) << 16
        return widened.view(np.float32).reshape(shape)
    array = tensors.decode(code, shape, data)
    return array if array.flags.writeable else array.copy()


def _through_array_protocol(value: Any) -> Array:
    array = np.asarray(value)
    if array.dtype.kind in "SU" and not hasattr(value, "__array__"):
        return np.asarray(value, object)  # Fixed-width strings would lose trailing NULs.
    return array


def _through_dlpack(value: Any, first_failure: Exception) -> tuple[DataTypeCode, Array]:
    try:
        return from_dlpack(value)
    except (AttributeError, TypeError, ValueError, BufferError, RuntimeError):
        raise InvalidArgumentError(
            f"cannot read this {type(value).__name__} as an array: {first_failure}"
        ) from None


def _as_byte_strings(array: Array) -> Array:
    strings = np.empty(array.size, object)
    for index, item in enumerate(array.flat):
        if not isinstance(item, str | bytes):
            has_none = any(each is None for each in array.flat)
            advice = '; a missing value is NaN among numbers, and "" among strings' * has_none
            raise InvalidArgumentError(
                "a tensor holds only numbers or only strings, and this one has "
                f"{_kinds(array)}{advice}"
            )
        try:
            strings[index] = item.encode() if isinstance(item, str) else bytes(item)
        except UnicodeEncodeError as error:
            raise InvalidArgumentError(f"string {index} is not valid text: {error}") from None
    return strings.reshape(array.shape)


def _kinds(array: Array) -> str:
    return ", ".join(sorted({type(item).__name__ for item in array.flat}))
