"""The Open Inference Protocol's names for the types of tensors."""

from typing import Final

from outboard.errors import InvalidArgumentError
from outboard.wire.tensors import DataTypeCode, dtype_name, dtype_named

_OURS: Final = {
    "BOOL": "bool",
    **{
        f"{kind}{bits}": f"{kind.lower()}{bits}"
        for kind in ("UINT", "INT")
        for bits in (8, 16, 32, 64)
    },
    **{f"FP{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "BYTES": "string",
}
_CODES: Final = {theirs: dtype_named(ours) for theirs, ours in _OURS.items()}
_NAMES: Final = {code: name for name, code in _CODES.items()}


def datatype_code(name: str) -> DataTypeCode:
    if name not in _CODES:
        raise InvalidArgumentError(f"there is no datatype {name!r}, only {', '.join(_CODES)}")
    return _CODES[name]


def datatype_name(code: DataTypeCode) -> str:
    if code not in _NAMES:
        raise InvalidArgumentError(f"the inference protocol has no datatype for {dtype_name(code)}")
    return _NAMES[code]
