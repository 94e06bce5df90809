"""Arrays and specs, to and from TensorFlow's."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from outboard.errors import UnsupportedError
from outboard.v1.tensor_pb2 import TensorSpec
from outboard.wire.tensors import Array, DataTypeCode, dtype_named, element_count
from outboard_workers.core.common.inputs import check_shape, choose
from outboard_workers.core.runtime.objects import footprint
from outboard_workers.tensorflow.base import private_api
from outboard_workers.tensorflow.base.errors import op_failure

EagerTensor: TypeAlias = Any


@cache
def code_of(dtype: Any) -> DataTypeCode:
    return dtype_named(tf.as_dtype(dtype).base_dtype.name)


def to_tensor(array: Array) -> EagerTensor:
    """A tensor on the host, which may share the array's memory."""
    try:
        return private_api.host_tensor(array, _tensorflow_type(array.dtype))
    except tf.errors.OpError as error:
        raise op_failure(error, "Const") from None


def to_numpy(tensor: EagerTensor) -> Array:
    return as_array(tensor.numpy())


def as_array(value: Any) -> Array:
    """TensorFlow gives a scalar as a number or as ``bytes``."""
    return np.asarray(value, object if isinstance(value, bytes) else None)


def size_of(tensor: EagerTensor) -> int:
    if tensor.dtype == tf.string:
        return footprint(to_numpy(tensor))
    return int(tensor.shape.num_elements() * tensor.dtype.size)


def describe(name: str, dtype: Any, shape: Any) -> TensorSpec:
    shape = tf.TensorShape(shape)
    spec = TensorSpec(name=name, unknown_rank=shape.rank is None)
    if not spec.unknown_rank:
        spec.shape.extend(-1 if size is None else size for size in shape.as_list())
    with suppress(UnsupportedError):  # The model's other signatures may still be usable.
        spec.dtype = code_of(dtype)
    return spec


def to_shape(spec: TensorSpec) -> Any:
    sizes = [None if size < 0 else size for size in spec.shape]
    return tf.TensorShape(None if spec.unknown_rank else sizes)


def with_shapes(specs: Sequence[TensorSpec], shapes: Iterable[TensorSpec]) -> list[TensorSpec]:
    """The inputs, with the dynamic axes of those that ``shapes`` names fixed."""
    by_name = {spec.name: spec for spec in specs}
    for fixed in shapes:
        spec = choose(by_name, fixed.name, "input")
        element_count(fixed.shape)  # Refuses a negative size.
        check_shape(spec, fixed.shape)
        by_name[spec.name] = TensorSpec(name=spec.name, dtype=spec.dtype, shape=fixed.shape)
    return list(by_name.values())


@cache
def _tensorflow_type(dtype: np.dtype[Any]) -> Any:
    try:
        return tf.as_dtype(dtype)
    except TypeError:
        raise UnsupportedError(f"TensorFlow has no {dtype.name}") from None
