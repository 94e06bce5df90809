"""Ops on each element, and reductions."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from outboard.errors import UnsupportedError
from outboard.v1.tensor_pb2 import DATA_TYPE_FLOAT8_E8M0FNU
from outboard_workers.interchange.graph import Node
from outboard_workers.interchange.precision import saturation_limit
from outboard_workers.interchange.registry import Specs
from outboard_workers.pytorch.onnx.ops.registry import Ints, element_type, op

#: PyTorch has these under the same names, in lower case.
_SAME_NAMES = (
    *("Abs", "Ceil", "Floor", "IsNaN", "Neg", "Reciprocal", "Relu", "Round", "Sign", "Sqrt"),
    *("Acos", "Asin", "Atan", "Cos", "Cosh", "Sin", "Sinh", "Tan", "Tanh"),
    *("Acosh", "Asinh", "Atanh", "Det"),
    *("Erf", "Exp", "Expm1", "Log", "Log1p", "Sigmoid"),
)
_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    **{name: getattr(torch, name.lower()) for name in _SAME_NAMES},
    "HardSwish": functional.hardswish,
    "Mish": functional.mish,
    "Not": torch.logical_not,
    "Softplus": functional.softplus,
    "Softsign": functional.softsign,
}
_COMBINING: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Add": torch.add,
    "And": torch.logical_and,
    "BitwiseAnd": torch.bitwise_and,
    "BitwiseOr": torch.bitwise_or,
    "BitwiseXor": torch.bitwise_xor,
    "Equal": torch.eq,
    "Greater": torch.gt,
    "GreaterOrEqual": torch.ge,
    "Less": torch.lt,
    "LessOrEqual": torch.le,
    "MatMul": torch.matmul,
    "Max": torch.maximum,
    "Min": torch.minimum,
    "Mul": torch.mul,
    "Or": torch.logical_or,
    "Sub": torch.sub,
    "Sum": torch.add,
    "Xor": torch.logical_xor,
}
#: Each keeps the axes that it reduces.
_REDUCING: dict[str, Callable[[Tensor, list[int]], Tensor]] = {
    "ReduceL1": lambda x, axes: x.abs().sum(axes, True),
    "ReduceL2": lambda x, axes: torch.linalg.vector_norm(_real(x), 2, axes, True),
    "ReduceLogSum": lambda x, axes: x.sum(axes, True).log(),
    "ReduceLogSumExp": lambda x, axes: _real(x).logsumexp(axes, True),
    "ReduceMax": lambda x, axes: _extreme(x, axes, largest=True),
    "ReduceMean": lambda x, axes: _real(x).mean(axes, True),
    "ReduceMin": lambda x, axes: _extreme(x, axes, largest=False),
    "ReduceProd": lambda x, axes: reduce(lambda y, axis: y.prod(axis, True), axes, x),
    "ReduceSum": lambda x, axes: x.sum(axes, True),
    "ReduceSumSquare": lambda x, axes: x.square().sum(axes, True),
}


def _real(x: Tensor) -> Tensor:
    return x if x.is_floating_point() else x.double()


def _extreme(x: Tensor, axes: list[int], largest: bool) -> Tensor:
    """Of no numbers at all, it is the other end of the type's range."""
    if x.numel():
        return x.amax(axes, True) if largest else x.amin(axes, True)
    ends: tuple[float, float] = (-math.inf, math.inf)
    if not x.is_floating_point():
        ends = (
            (0, 1)
            if x.dtype == torch.bool
            else (torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max)
        )
    return x.new_full(x.sum(axes, True).shape, ends[not largest])


def _unary(name: str, function: Callable[[Tensor], Tensor]) -> None:
    @op(name)
    def apply(x: Tensor) -> Tensor:
        return function(x)


def _combining(name: str, function: Callable[[Tensor, Tensor], Tensor]) -> None:
    @op(name)
    def combine(*operands: Tensor) -> Tensor:
        return reduce(function, operands)


def _reducing(name: str, function: Callable[[Tensor, list[int]], Tensor]) -> None:
    @op(name)
    def over_axes(
        x: Tensor, axes: Ints | None = None, *, keepdims: int, noop_with_empty_axes: int = 0
    ) -> Tensor:
        if not axes and noop_with_empty_axes:  # Each element is reduced alone.
            x, axes, keepdims = x.unsqueeze(0), [0], 0
        axes = sorted({axis + x.ndim * (axis < 0) for axis in axes or range(x.ndim)})
        y = function(x, axes).to(x.dtype)
        return y if keepdims else y.squeeze(axes)


for _name, _function in _UNARY.items():
    _unary(_name, _function)
for _name, _operator in _COMBINING.items():
    _combining(_name, _operator)
for _name, _reducer in _REDUCING.items():
    _reducing(_name, _reducer)


@op("Mean")
def mean(*operands: Tensor) -> Tensor:
    return reduce(torch.add, operands) / len(operands)


@op("Div")
def divide(a: Tensor, b: Tensor) -> Tensor:
    return torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc")


@op("Mod")
def modulo(a: Tensor, b: Tensor, *, fmod: Literal[0, 1]) -> Tensor:
    return torch.fmod(a, b) if fmod else torch.remainder(a, b)


@op("Pow")
def power(base: Tensor, exponent: Tensor) -> Tensor:
    return torch.pow(base, exponent).to(base.dtype)


@op("Where")
def where(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return torch.where(condition, a, b)


@op("Clip")
def clip(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    return x if low is None and high is None else torch.clamp(x, low, high)


@op("IsInf")
def is_infinite(x: Tensor, *, detect_negative: int, detect_positive: int) -> Tensor:
    return (x.isneginf() & bool(detect_negative)) | (x.isposinf() & bool(detect_positive))


def _rounds_as_onnx(node: Node, specs: Specs) -> str | None:
    source, result = specs[node.inputs[0]].dtype, specs[node.outputs[0]].dtype
    return "to float8_e8m0fnu" if source != result == DATA_TYPE_FLOAT8_E8M0FNU else None


@op("Cast", ignores=["round_mode"], check=_rounds_as_onnx)
def cast(x: Tensor, *, to: int, saturate: int = 1) -> Tensor:
    return _cast(x, element_type(to), saturate)


@op("CastLike", ignores=["round_mode"], check=_rounds_as_onnx)
def cast_like(x: Tensor, other: Tensor, *, saturate: int = 1) -> Tensor:
    return _cast(x, other.dtype, saturate)


def _cast(x: Tensor, dtype: torch.dtype, saturate: int) -> Tensor:
    if dtype == torch.float8_e8m0fnu and x.dtype != dtype:
        raise UnsupportedError("PyTorch cannot round a cast to float8_e8m0fnu as ONNX does")
    if saturate and (limit := saturation_limit(str(dtype).removeprefix("torch."))):
        x = x.float().clamp(-limit, limit)
    elif dtype == torch.float8_e4m3fn:  # PyTorch's own cast saturates. Up to 464 rounds to 448.
        x = x.float().where(x.float().abs() <= 464, math.nan)
    return x.to(dtype)


@op("CumSum", "CumProd")
def accumulate(x: Tensor, axis: int, *, exclusive: int, reverse: int, node: Node) -> Tensor:
    is_product, y = node.op == "CumProd", x.flip(axis) if reverse else x
    if exclusive and (size := x.shape[axis]):
        first = torch.full_like(y.narrow(axis, 0, 1), is_product)
        y = torch.cat([first, y.narrow(axis, 0, size - 1)], axis)
    y = (y.cumprod(axis) if is_product else y.cumsum(axis)).to(x.dtype)
    return y.flip(axis) if reverse else y


@op("Einsum")
def einsum(*operands: Tensor, equation: str) -> Tensor:
    return torch.einsum(equation, *operands)


@op("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float) -> Tensor:
    return functional.leaky_relu(x, alpha)


@op("PRelu")
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    per_channel = 0 < x.ndim - 1 <= slope.ndim and slope.shape[1 - x.ndim] == slope.numel()
    if per_channel or slope.numel() == 1:
        return functional.prelu(x, slope.reshape(-1))
    return torch.where(x > 0, x, x * slope)


@op("Elu")
def elu(x: Tensor, *, alpha: float) -> Tensor:
    return functional.elu(x, alpha)


@op("Celu")
def celu(x: Tensor, *, alpha: float) -> Tensor:
    return functional.celu(x, alpha)


@op("Selu")
def selu(x: Tensor, *, alpha: float, gamma: float) -> Tensor:
    return functional.elu(x, alpha) * gamma


@op("Gelu")
def gelu(x: Tensor, *, approximate: Literal["none", "tanh"]) -> Tensor:
    return functional.gelu(x, approximate=approximate)


@op("Swish")
def swish(x: Tensor, *, alpha: float) -> Tensor:
    return x * torch.sigmoid(alpha * x)


@op("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float, beta: float) -> Tensor:
    if math.isclose(alpha, 1 / 6, rel_tol=1e-6) and beta == 0.5:
        return functional.hardsigmoid(x)
    return (alpha * x + beta).clamp(0, 1)


@op("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float) -> Tensor:
    return functional.threshold(x, alpha, 0.0)
