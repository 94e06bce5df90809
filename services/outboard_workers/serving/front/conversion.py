"""Fits to a model the inputs that ask for it, by the rules of a lease's calls."""

from collections.abc import Sequence

from outboard.errors import InvalidArgumentError
from outboard.v1.handle_pb2 import Handle
from outboard.v1.tensor_pb2 import Tensor, TensorSpec
from outboard.wire import tensors
from outboard.wire.tensors import DataTypeCode
from outboard_workers.core.common.casting import convert, convert_column
from outboard_workers.core.common.inputs import match_inputs
from outboard_workers.core.common.optional_inputs import expected_inputs, find_input
from outboard_workers.serving.front.messages import Request


def fitted(
    request: Request, specs: Sequence[TensorSpec], float_type: DataTypeCode, is_table: bool = False
) -> Request:
    """Without the optional inputs that the model lacks, and with the others in its types.

    A table's column takes numbers of any type, since its file gave them none.
    """
    given = request.header.inputs
    stand_ins = [
        # The handle of each is its position.
        Tensor(name=x.name, dtype=x.dtype, shape=x.shape, optional=x.optional, handle=Handle(id=at))
        for at, x in enumerate(given)
    ]
    names = [each.name for each in given if not each.optional or find_input(specs, each.name)]
    specs = expected_inputs(specs, names)
    inputs, elements = [], []
    for spec, stand_in in zip(specs, match_inputs(specs, stand_ins), strict=True):
        each, data = given[stand_in.handle.id], request.elements[stand_in.handle.id]
        is_float = "float" in tensors.dtype_name(each.dtype)
        dtype = spec.dtype or (float_type if is_float else each.dtype)
        if (each.convert or is_table) and dtype != each.dtype:
            what = f"input {spec.name!r}"
            if data is None:
                raise InvalidArgumentError(f"{what} is in shared memory, and cannot be converted")
            array = tensors.decode(each.dtype, each.shape, data)
            array = (convert_column if is_table else convert)(array, dtype, what)
            each, data = each._replace(dtype=dtype), tensors.encode(array)
        inputs.append(each._replace(name=spec.name))
        elements.append(data)
    return Request(request.header._replace(inputs=tuple(inputs)), elements, request.step)
