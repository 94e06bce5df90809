"""An operator's arguments and results."""

from typing import Any

import numpy as np

from outboard._client.operands import Operands
from outboard._client.operation import Driver
from outboard._client.tensor import Tensor
from outboard.pytorch.v1.autograd_pb2 import Complex, Value, ValueList


def to_value(argument: Any, operands: Operands) -> Value:
    """Lists stay lists. Pass an array where a tensor is meant."""
    if isinstance(argument, np.generic):
        argument = argument.item()
    match argument:
        case None:
            return Value()
        case bool():
            return Value(boolean=argument)
        case int():
            return Value(integer=argument)
        case float():
            return Value(real=argument)
        case complex():
            return Value(complex=Complex(real=argument.real, imag=argument.imag))
        case str() | np.dtype():
            return Value(text=str(argument))
        case list() | tuple():
            return Value(list=ValueList(values=[to_value(item, operands) for item in argument]))
    return Value(tensor=operands.tensor(argument))


def from_value(value: Value, driver: Driver) -> Any:
    match kind := value.WhichOneof("kind"):
        case "tensor":
            return Tensor(driver, value.tensor)
        case "list":
            return [from_value(item, driver) for item in value.list.values]
        case "complex":
            return complex(value.complex.real, value.complex.imag)
    return getattr(value, kind) if kind else None
