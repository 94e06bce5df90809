"""ONNX's tensors, types and attributes, as arrays, specs and plain values."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from outboard.errors import InvalidModelError, OutboardError, UnsupportedError
from outboard.v1.tensor_pb2 import TensorSpec
from outboard.wire import tensors
from outboard.wire.tensors import Array
from outboard_workers.core.runtime.operations import failing_as

#: The bytes at an offset in one of the model's other files. A length of None is the rest.
ExternalData = Callable[[str, int, int | None], bytes]


def array_of(tensor: onnx.TensorProto, external: ExternalData | None = None) -> Array:
    with failing_as(InvalidModelError, f"the ONNX tensor {tensor.name!r} is damaged"):
        if any(size < 0 for size in tensor.dims):
            raise ValueError(f"its shape is {list(tensor.dims)}")
        if tensor.data_location == onnx.TensorProto.EXTERNAL:  # Else onnx would open the path.
            if external is None:
                raise UnsupportedError(f"the attribute {tensor.name!r} is stored in another file")
            where = {entry.key: entry.value for entry in tensor.external_data}
            length = int(where["length"]) if "length" in where else None
            data = external(where["location"], int(where.get("offset", 0)), length)
            tensor = onnx.TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=data)
        return numpy_helper.to_array(tensor)


def attribute_value(attribute: onnx.AttributeProto) -> Any:
    with failing_as(InvalidModelError, f"the ONNX attribute {attribute.name!r} is damaged"):
        value = helper.get_attribute_value(attribute)
    return [_plain(each) for each in value] if isinstance(value, list) else _plain(value)


def constant_value(node: onnx.NodeProto, external: ExternalData | None) -> Array | None:
    """What a Constant node holds, unless that is sparse or text."""
    if len(node.attribute) != 1 or len(node.output) != 1:
        return None
    attribute = node.attribute[0]
    if attribute.name == "value":
        return array_of(attribute.t, external)
    kinds = {"value_float": np.float32, "value_int": np.int64}
    if not (kind := kinds.get(attribute.name.removesuffix("s"))):
        return None
    with failing_as(InvalidModelError, f"the ONNX constant {node.output[0]!r} is damaged"):
        return np.array(attribute_value(attribute), kind)


def spec_of(value: onnx.ValueInfoProto) -> TensorSpec:
    kind = value.type.tensor_type
    spec = TensorSpec(name=value.name, unknown_rank=not kind.HasField("shape"))
    spec.shape.extend(
        max(dim.dim_value, -1) if dim.HasField("dim_value") else -1 for dim in kind.shape.dim
    )
    with suppress(KeyError, OutboardError):  # No type, or one that has no elements to send.
        spec.dtype = tensors.dtype_code(helper.tensor_dtype_to_np_dtype(kind.elem_type))
    return spec


def specs_of(types: Mapping[str, onnx.TypeProto]) -> Mapping[str, TensorSpec]:
    """Any other name has a spec of no type and unknown rank."""
    specs = {n: spec_of(onnx.ValueInfoProto(name=n, type=kind)) for n, kind in types.items()}
    return defaultdict(lambda: TensorSpec(unknown_rank=True), specs)


def _plain(value: Any) -> Any:
    if isinstance(value, onnx.TensorProto):
        return array_of(value)
    return value.decode(errors="replace") if isinstance(value, bytes) else value
