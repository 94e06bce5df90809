"""Builds an ONNX graph from expressions: ``(x * 2 + 1).op("Relu")``.

A size is an int where it is known, and otherwise a Value that holds it. Arithmetic takes both, so a
layer is written once, and gives constants wherever its sizes are fixed.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import helper

from outboard.errors import LimitExceededError
from outboard.wire.tensors import Array

OPSET = 17
_IR_VERSION = 8
#: Numbers that no file holds, which settings alone can ask for: priors, labels and the like.
MAX_GENERATED = 1 << 24  # Limit: Numbers in priors and other constants (LIMIT_EXCEEDED)

#: None is a size that is known only when the graph runs.
Dims: TypeAlias = tuple[int | None, ...]
Size: TypeAlias = "int | Value"
Operand: TypeAlias = "Value | Array | float"


class Value:
    """A tensor in the graph. Only those that are blobs know their ``shape``."""

    __array_ufunc__ = None  # Makes an array on the left of an operator defer to this class.

    def __init__(self, graph: "Graph", name: str, dtype: Any = np.float32) -> None:
        self.graph, self.name, self.dtype = graph, name, np.dtype(dtype)
        self.shape: Dims = ()

    def op(
        self, op_type: str, *others: "Operand | None", dtype: Any = None, **given: Any
    ) -> "Value":
        """A node with this as its first input. Plain numbers among the others take its type."""
        return self.ops(op_type, [dtype or self.dtype], *others, **given)[0]

    def ops(
        self, op_type: str, dtypes: Sequence[Any], *others: "Operand | None", **attributes: Any
    ) -> list["Value"]:
        inputs = [None if other is None else self._lift(other) for other in others]
        return self.graph.node(op_type, [self, *inputs], dtypes, attributes)

    def size(self, axis: int) -> Size:
        if (known := self.shape[axis]) is not None:
            return known
        axis %= len(self.shape)
        return self.op("Shape", dtype=np.int64, start=axis, end=axis + 1)

    def sizes(self, start: int = 0, end: int | None = None) -> list[Size]:
        return [self.size(axis) for axis in range(len(self.shape))[start:end]]

    def reshape(self, *sizes: Size) -> "Value":
        """As in Caffe, 0 keeps the size at that place, and -1 takes what is left."""
        return self.op("Reshape", self.graph.sizes(sizes))

    def unsqueeze(self, *axes: int) -> "Value":
        return self.op("Unsqueeze", self.graph.sizes(axes)) if axes else self

    def squeeze(self, *axes: int) -> "Value":
        return self.op("Squeeze", self.graph.sizes(axes))

    def slice(self, axes: Iterable[int], starts: Iterable[Size], ends: Iterable[Size]) -> "Value":
        return self.op("Slice", *map(self.graph.sizes, (starts, ends, axes)))

    def cast(self, dtype: Any) -> "Value":
        return self.op("Cast", dtype=dtype, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def sum(self, axes: Iterable[int], keepdims: bool = True) -> "Value":
        return self.op("ReduceSum", self.graph.sizes(axes), keepdims=keepdims)

    def mean(self, axes: Iterable[int], keepdims: bool = True) -> "Value":
        return self.op("ReduceMean", axes=list(axes), keepdims=keepdims)

    def above(self, limit: Operand) -> "Value":
        """1 where this is greater, and otherwise 0."""
        return self.op("Greater", limit, dtype=bool).cast(self.dtype)

    def top_k(self, k: Size, axis: int) -> list["Value"]:
        return self.ops("TopK", [self.dtype, np.int64], self.graph.sizes([k]), axis=axis)

    def __add__(self, other: Operand) -> "Value":
        return self if _is_number(other, 0) else self.op("Add", other)

    def __sub__(self, other: Operand) -> "Value":
        return self if _is_number(other, 0) else self.op("Sub", other)

    def __mul__(self, other: Operand) -> "Value":
        return self if _is_number(other, 1) else self.op("Mul", other)

    def __truediv__(self, other: Operand) -> "Value":
        return self if _is_number(other, 1) else self.op("Div", other)

    def __pow__(self, other: Operand) -> "Value":
        return self if _is_number(other, 1) else self.op("Pow", other)

    def __rsub__(self, other: Operand) -> "Value":
        return self._lift(other) - self

    def __rtruediv__(self, other: Operand) -> "Value":
        return self._lift(other) / self

    __radd__, __rmul__, __floordiv__ = __add__, __mul__, __truediv__

    def _lift(self, other: Operand) -> "Value":
        return other if isinstance(other, Value) else self.graph.constant(other, self.dtype)


@dataclass
class Node:
    op_type: str
    inputs: Sequence[Value | None]
    outputs: Sequence[Value]
    attributes: dict[str, Any]
    name: str


@dataclass
class _Body:
    inputs: Sequence[Value]
    outputs: Sequence[Value] = ()
    nodes: list[Node] = field(default_factory=list)


class Names:
    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._uses = dict.fromkeys(["", *taken], 1)

    def fresh(self, wanted: str) -> str:
        name = wanted
        while name in self._uses:
            self._uses[wanted] += 1
            name = f"{wanted}_{self._uses[wanted]}"
        self._uses[name] = 1
        return name


class Graph:
    def __init__(self, reserved: Iterable[str]) -> None:
        self.names = Names(reserved)
        self.nodes: list[Node] = []
        #: What the names of new nodes and constants start with.
        self.scope = ""
        self._constants: list[tuple[Value, Array]] = []
        self._generated = 0

    @property
    def constant_bytes(self) -> int:
        return sum(array.nbytes for _, array in self._constants)

    def make_room(self, count: Size) -> None:
        """Before a layer works out this many numbers for a constant."""
        self._generated += count if isinstance(count, int) else 0
        if self._generated > MAX_GENERATED:
            raise LimitExceededError(
                f"layer {self.scope!r} takes the net past {MAX_GENERATED} numbers in constants "
                "that are not weights"
            )

    def node(
        self,
        op_type: str,
        inputs: Sequence[Value | None],
        dtypes: Sequence[Any],
        attributes: dict[str, Any],
    ) -> list[Value]:
        outputs = [self._value(op_type, dtype) for dtype in dtypes]
        self.nodes.append(Node(op_type, inputs, outputs, attributes, outputs[0].name))
        return outputs

    def constant(self, array: Operand, dtype: Any = np.float32, name: str = "") -> Value:
        if isinstance(array, Value):
            return array
        value = Value(self, self.names.fresh(name or f"{self.scope}/constant"), dtype)
        with np.errstate(over="ignore"):
            self._constants.append((value, np.asarray(array, dtype)))
        return value

    def sizes(self, sizes: Iterable[Size]) -> Value:
        """A vector of integers."""
        parts: list[Any] = list(sizes)
        if not any(isinstance(part, Value) for part in parts):
            return self.constant(np.array(parts), np.int64)
        return concat([p if isinstance(p, Value) else self.sizes([p]) for p in parts], axis=0)

    def full(self, sizes: Iterable[Size], number: float) -> Value:
        return self.constant(number).op("Expand", self.sizes(sizes))

    def count_to(self, size: Size) -> "Array | Value":
        """0, 1, 2 and so on, as floats."""
        if isinstance(size, int):
            self.make_room(size)
            return np.arange(size, dtype=np.float32)
        return self.constant(0).op("Range", size.cast(np.float32).squeeze(0), 1)

    def scan(
        self,
        step: Callable[..., tuple[Sequence[Value], Value]],
        states: Sequence[Value],
        sequences: Sequence[Value],
    ) -> tuple[list[Value], Value]:
        """The last states, and the stacked results of ``step(*states, *elements)``."""
        body = _Body([self._value("step", outer.dtype) for outer in (*states, *sequences)])
        outer_nodes, self.nodes = self.nodes, body.nodes
        next_states, result = step(*body.inputs)
        body.outputs = [*next_states, result.op("Identity")]
        self.nodes = outer_nodes
        attributes = {"body": body, "num_scan_inputs": len(sequences)}
        dtypes = [output.dtype for output in body.outputs]
        *last, stacked = self.node("Scan", [*states, *sequences], dtypes, attributes)
        return last, stacked

    def model(self) -> onnx.ModelProto:
        """With no inputs or outputs yet. Filled in place, because each copy holds all weights."""
        opsets = [helper.make_opsetid("", OPSET)]
        model = onnx.ModelProto(ir_version=_IR_VERSION, opset_import=opsets)
        names = Names()
        model.graph.node.extend(_node_proto(node, names) for node in self.nodes)
        for value, array in self._constants:
            tensor = model.graph.initializer.add(name=value.name, dims=array.shape)
            tensor.data_type = helper.np_dtype_to_tensor_dtype(value.dtype)
            tensor.raw_data = array.tobytes()
        return model

    def _value(self, role: str, dtype: Any) -> Value:
        return Value(self, self.names.fresh(f"{self.scope}/{role}"), dtype)


def concat(values: Sequence[Value], axis: int) -> Value:
    return values[0].op("Concat", *values[1:], axis=axis) if values[1:] else values[0]


def product(sizes: Iterable[Size]) -> Size:
    factors: list[Any] = list(sizes)
    result: Size = math.prod(factors)
    return result


def smaller(size: Size, limit: int) -> Size:
    return min(size, limit) if isinstance(size, int) else size.op("Min", limit)


def as_float(size: Size) -> "float | Value":
    return size if isinstance(size, int) else size.cast(np.float32)


def describe(value: Value, shape: Sequence[int | str | None] | None) -> onnx.ValueInfoProto:
    element_type = helper.np_dtype_to_tensor_dtype(value.dtype)
    return helper.make_tensor_value_info(value.name, element_type, shape)


def _is_number(operand: Operand, number: int) -> bool:
    return isinstance(operand, int | float) and operand == number


def _node_proto(node: Node, names: Names) -> onnx.NodeProto:
    attributes = dict(node.attributes)
    if body := attributes.get("body"):
        attributes["body"] = helper.make_graph(
            [_node_proto(inner, names) for inner in body.nodes],
            "step",
            [describe(value, None) for value in body.inputs],
            [describe(value, None) for value in body.outputs],
        )
    inputs = [value.name if value else "" for value in node.inputs]
    outputs = [value.name for value in node.outputs]
    return helper.make_node(node.op_type, inputs, outputs, names.fresh(node.name), **attributes)
