"""Symbolic tensors, whose operators write ONNX nodes. Sizes are read when the model runs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import helper

from outboard_workers.interchange.subgraphs import Writer
from outboard_workers.interchange.translation import Check, FunctionT, Translation, TranslationError
from outboard_workers.interchange.values import spec_of

Operand: TypeAlias = "Symbol | float"
DType: TypeAlias = np.dtype[Any]

INT64, BOOL = np.dtype(np.int64), np.dtype(bool)
DECOMPOSITIONS: dict[str, Translation] = {}
#: For some ops, the ranks to take for inputs whose own cannot be inferred.
USUAL_RANKS: dict[str, Sequence[int]] = {}
_AXES_ARE_INPUTS = 18


def decomposes(
    op: str, *, ranks: Sequence[int] = (), check: Check | None = None
) -> Callable[[FunctionT], FunctionT]:
    def register(function: FunctionT) -> FunctionT:
        DECOMPOSITIONS[op] = Translation(function, (), check)
        if ranks:
            USUAL_RANKS[op] = ranks
        return function

    return register


@dataclass(frozen=True)
class Scope:
    write: Writer
    opset: int


def _binary(
    op: str, *, swapped: bool = False, result: DType | None = None
) -> Callable[["Symbol", Operand], "Symbol"]:
    def apply(self: "Symbol", other: Operand) -> "Symbol":
        first, second = (self.like(other), self) if swapped else (self, self.like(other))
        return first.apply(op, second, dtype=result)

    return apply


@dataclass(frozen=True, eq=False)
class Symbol:
    scope: Scope
    name: str
    dtype: DType
    #: Only of a node's own inputs. A size that is not known is -1.
    shape: tuple[int, ...] = ()

    @staticmethod
    def given(scope: Scope, name: str, kind: onnx.TypeProto, usual_rank: int) -> "Symbol":
        dtype = helper.tensor_dtype_to_np_dtype(kind.tensor_type.elem_type)
        spec = spec_of(onnx.ValueInfoProto(type=kind))
        return Symbol(
            scope, name, dtype, (-1,) * usual_rank if spec.unknown_rank else tuple(spec.shape)
        )

    @property
    def rank(self) -> int:
        return len(self.shape)

    def axis(self, axis: int) -> int:
        if not -self.rank <= axis < self.rank:
            raise TranslationError(f"a tensor of rank {self.rank} has no axis {axis}")
        return axis % self.rank

    def apply(
        self, op: str, *others: "Symbol", dtype: DType | None = None, **attributes: Any
    ) -> "Symbol":
        """With this as the first input. The result has its type, unless ``dtype`` says."""
        name = self.scope.write(op, self.name, *(each.name for each in others), **attributes)
        return Symbol(self.scope, name, self.dtype if dtype is None else dtype)

    def constant(self, value: Any, dtype: DType = INT64) -> "Symbol":
        return Symbol(self.scope, self.scope.write.constant(np.array(value, dtype)), dtype)

    def like(self, value: Operand) -> "Symbol":
        return value if isinstance(value, Symbol) else self.constant(value, self.dtype)

    __add__ = __radd__ = _binary("Add")
    __mul__ = __rmul__ = _binary("Mul")
    __sub__, __rsub__ = _binary("Sub"), _binary("Sub", swapped=True)
    #: Of integers, it truncates.
    __truediv__ = _binary("Div")
    __mod__, __pow__, __and__ = _binary("Mod"), _binary("Pow"), _binary("And")
    __lt__, __le__ = _binary("Less", result=BOOL), _binary("LessOrEqual", result=BOOL)
    __gt__, __ge__ = _binary("Greater", result=BOOL), _binary("GreaterOrEqual", result=BOOL)
    equals, at_least, at_most = _binary("Equal", result=BOOL), _binary("Max"), _binary("Min")

    def __abs__(self) -> "Symbol":
        return self.apply("Abs")

    def cast(self, dtype: DType) -> "Symbol":
        if dtype == self.dtype:
            return self
        return self.apply("Cast", dtype=dtype, to=helper.np_dtype_to_tensor_dtype(dtype))

    def where(self, condition: "Symbol", otherwise: Operand) -> "Symbol":
        return condition.apply("Where", self, self.like(otherwise), dtype=self.dtype)

    def pick(self, index: "Symbol | int", axis: int = 0) -> "Symbol":
        places = index if isinstance(index, Symbol) else self.constant(index)
        return self.apply("Gather", places, axis=axis)

    def size(self, axis: int) -> "Symbol":
        return self.apply("Shape", dtype=INT64).pick(axis)

    def sizes(self, start: int = 0) -> list["Symbol"]:
        return [self.size(axis) for axis in range(start, self.rank)]

    def vector(self, sizes: Sequence["Symbol | int"]) -> "Symbol":
        first, *rest = (
            size.unsqueezed(0) if isinstance(size, Symbol) else self.constant([size])
            for size in sizes
        )
        return first.apply("Concat", *rest, axis=0)

    def reshaped(self, *sizes: "Symbol | int") -> "Symbol":
        shape = self.vector(sizes) if sizes else self.constant([])
        return self.apply("Reshape", shape, allowzero=int(-1 not in sizes))

    def expanded(self, *sizes: "Symbol | int") -> "Symbol":
        return self.apply("Expand", self.vector(sizes))

    def unsqueezed(self, *axes: int) -> "Symbol":
        return self.apply("Unsqueeze", self.constant(axes)) if axes else self

    def along(self, axis: int, rank: int) -> "Symbol":
        """A vector, shaped to broadcast along one of ``rank`` axes."""
        return self.unsqueezed(*(each for each in range(rank) if each != axis))

    def transposed(self, *axes: int) -> "Symbol":
        return self.apply("Transpose", perm=axes)

    def counting(self, size: "Symbol | int", axis: int = 0, rank: int = 1) -> "Symbol":
        """0, 1, 2 and so on, along one of ``rank`` axes."""
        zero = self.constant(0)
        return zero.apply("Range", zero.like(size), zero.like(1)).along(axis, rank)

    def filled(self, number: float, *sizes: "Symbol | int") -> "Symbol":
        value = onnx.numpy_helper.from_array(np.array([number], self.dtype))
        return self.vector(sizes).apply("ConstantOfShape", dtype=self.dtype, value=value)

    def reduced(self, op: str, axes: Sequence[int], keepdims: bool = False) -> "Symbol":
        if op == "ReduceSum" or self.scope.opset >= _AXES_ARE_INPUTS:
            return self.apply(op, self.constant(axes), keepdims=int(keepdims))
        return self.apply(op, axes=axes, keepdims=int(keepdims))
