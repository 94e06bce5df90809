"""The Open Inference Protocol's names for the types of tensors."""

from typing import Final

from outboard.errors import InvalidArgumentError
from outboard.v1.options_pb2 import inference_datatype
from outboard.v1.tensor_pb2 import DataType
from outboard.wire.tensors import DataTypeCode, dtype_name

_NAMES: Final = {
    DataTypeCode(value.number): name
    for value in DataType.DESCRIPTOR.values
    if (name := value.GetOptions().Extensions[inference_datatype])
}
_CODES: Final = {name: code for code, name in _NAMES.items()}


def datatype_code(name: str) -> DataTypeCode:
    if name not in _CODES:
        raise InvalidArgumentError(f"there is no datatype {name!r}, only {', '.join(_CODES)}")
    return _CODES[name]


def datatype_name(code: DataTypeCode) -> str:
    if code not in _NAMES:
        raise InvalidArgumentError(f"the inference protocol has no datatype for {dtype_name(code)}")
    return _NAMES[code]
