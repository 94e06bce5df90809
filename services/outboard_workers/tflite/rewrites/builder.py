"""Writes the nodes that take the place of one node."""

import copy
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from outboard.wire.tensors import Array
from outboard_workers.litert.formats.editable import (
    EditableModel,
    Node,
    Quantization,
    Subgraph,
    Tensor,
    options,
)

#: The most dimensions that every delegate takes.
PORTABLE_RANK = 4
#: Fused activations, by the op that does the same.
ACTIVATIONS = {"RELU": 1, "RELU_N1_TO_1": 2, "RELU6": 3}
EIGHT_BITS = ("int8", "uint8")

NEEDS_FIXED_SIZES = "it needs fixed input sizes, as from --input-shape"
_ARITHMETIC = {"ADD": "Add", "SUB": "Sub", "MUL": "Mul", "DIV": "Div"}
# The version of an op that first took int8, where it is not 2, and that first took five dimensions.
_INT8_VERSIONS = {"RESHAPE": 1, "QUANTIZE": 1, "RELU_N1_TO_1": 1, "DEPTHWISE_CONV_2D": 3}
_DEEP_VERSIONS = {"SLICE": 5, "PAD": 4, "TRANSPOSE": 4, "SUB": 3, "MAXIMUM": 4, "MINIMUM": 4}


class Inapplicable(Exception):  # noqa: N818 - it is no error
    """The rewrite does not fit this node. A message is an obstacle that the user can remove."""


def require(condition: object) -> None:
    if not condition:
        raise Inapplicable


class Dynamic(int):
    """The size of a dynamic axis, as the file allocates it. Its multiples are dynamic too."""

    def __mul__(self, other: int) -> "Dynamic":
        return Dynamic(int(self) * int(other))

    __rmul__ = __mul__


def sizes(tensor: Tensor) -> list[int]:
    declared = tensor.signature or tensor.shape
    require(len(declared) == len(tensor.shape) and 0 not in tensor.shape)
    return [Dynamic(n) if d < 0 else n for n, d in zip(tensor.shape, declared, strict=True)]


def fixed(size: int) -> int:
    if isinstance(size, Dynamic):
        raise Inapplicable(NEEDS_FIXED_SIZES)
    return size


def is_one(size: int) -> bool:
    return size == 1 and not isinstance(size, Dynamic)


def with_size(dims: Sequence[int], axis: int, *replacement: int) -> list[int]:
    return [*dims[:axis], *replacement, *dims[axis + 1 :]]


def broadcast(*shapes: Sequence[int]) -> list[int]:
    columns = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
    return [max(each, key=lambda n: (not is_one(n), type(n) is int, n)) for each in columns][::-1]


def is_quantized(tensor: Tensor) -> bool:
    """In eight bits, with one scale."""
    given = tensor.quantization
    return tensor.dtype in EIGHT_BITS and bool(given and len(given.scales) == 1 and given.scale > 0)


def quantization_of(tensor: Tensor) -> Quantization:
    require(is_quantized(tensor))
    assert tensor.quantization
    return tensor.quantization


def changed(node_options: Any, **fields: Any) -> Any:
    result = copy.copy(node_options)
    vars(result).update(fields)
    return result


class Surroundings:
    """What rewrites may know of the subgraph that their nodes are in."""

    def __init__(self, model: EditableModel, graph: Subgraph) -> None:
        self.model, self.outputs, self.producers = model, set(graph.outputs), graph.producers()
        self.serials = itertools.count()


class Builder:
    def __init__(self, node: Node, surroundings: Surroundings) -> None:
        self.node, self.model, self._around = node, surroundings.model, surroundings
        self.nodes: list[Node] = []
        #: The earlier nodes that the new ones rely on knowing, or do the work of.
        self.consulted: list[Node] = []
        #: New nodes that are meant for the CPU, ahead of the delegate's.
        self.for_cpu: list[Node] = []

    def producer(self, tensor: Tensor, *ops: str) -> Node:
        """The node that makes the tensor, which must be one of these."""
        require(self.made_by(tensor) in ops)
        self.consulted.append(found := self._around.producers[tensor])
        return found

    def made_by(self, tensor: Tensor) -> str:
        return found.op if (found := self._around.producers.get(tensor)) else ""

    def may_be_nan(self, tensor: Tensor) -> bool:
        """Whether its op gives NaN for some finite inputs."""
        if self.made_by(tensor) == "DIV":
            divisor = self._around.producers[tensor].operands[1]
            return not (divisor.is_constant or self.made_by(divisor) == "DEQUANTIZE")
        return self.made_by(tensor) in ("LOG", "POW", "RSQRT", "SQRT")

    def values(self, tensor: Tensor) -> Array:
        """A constant's stored values. Float16 weights count, though a node widens them."""
        if self.made_by(tensor) == "DEQUANTIZE":
            (packed,) = self._around.producers[tensor].operands
            require(packed.dtype == "float16" and packed.is_readable)
            return self.producer(tensor, "DEQUANTIZE").operands[0].array.astype(np.float32)
        require(tensor.is_readable)
        return tensor.array

    def integers(self, tensor: Tensor) -> list[int]:
        return [int(each) for each in self.values(tensor).ravel()]

    def axis(self, given: int | Tensor, rank: int) -> int:
        axis = self.integers(given)[0] if isinstance(given, Tensor) else given
        require(-rank <= axis < rank)
        return axis % rank

    def constant(self, values: Any, dtype: str, quantization: Quantization | None = None) -> Tensor:
        return Tensor.constant(self._name(), np.asarray(values, dtype), quantization)

    def add(
        self,
        op: str,
        inputs: Sequence[Tensor],
        dims: Sequence[int] | None = None,
        op_options: Any = None,
        **changes: Any,
    ) -> Tensor:
        """A node, whose result is like its first input unless ``dims`` and ``changes`` say."""
        dims = sizes(inputs[0]) if dims is None else dims
        declared = tuple(-1 if isinstance(size, Dynamic) else int(size) for size in dims)
        signature = declared if -1 in declared else None
        result = inputs[0].like(self._name(), shape=dims, signature=signature, **changes)
        version = _INT8_VERSIONS.get(op, 2) if inputs[0].dtype == "int8" else 1
        if len(dims) > PORTABLE_RANK:
            version = _DEEP_VERSIONS.get(op, version)
        self.nodes.append(Node(op, list(inputs), [result], op_options, version))
        return result

    def again(
        self, inputs: Sequence[Tensor], dims: Sequence[int] | None = None, **fields: Any
    ) -> Tensor:
        """The node's own op on other inputs, with these fields of its options changed."""
        node, old = self.node, self.node.outputs[0]
        settings = changed(node.options, **fields) if node.options else None
        dims = sizes(old) if dims is None else dims
        result = self.add(
            node.op, inputs, dims, settings, dtype=old.dtype, quantization=old.quantization
        )
        self.nodes[-1].version = node.version
        return result

    def reshape(self, x: Tensor, dims: Sequence[int]) -> Tensor:
        if [(type(n), n) for n in sizes(x)] == [(type(n), n) for n in dims]:
            return x
        if x.is_readable:
            return self.constant(x.array.reshape(dims), x.dtype, x.quantization)
        return self._reshape(x, dims)

    def window(self, x: Tensor, spans: dict[int, tuple[int, int]]) -> Tensor:
        """A SLICE, from the start and the length along some axes."""
        dims = sizes(x)
        spans = {axis: span for axis, span in spans.items() if span != (0, fixed(dims[axis]))}
        if not spans:
            return x
        starts, lengths = zip(*(spans.get(axis, (0, -1)) for axis in range(len(dims))), strict=True)
        dims = [size if length < 0 else length for size, length in zip(dims, lengths, strict=True)]
        bounds = self.constant(starts, "int32"), self.constant(lengths, "int32")
        return self.add("SLICE", [x, *bounds], dims, options("Slice"))

    def concatenate(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        if len(parts) == 1:
            return parts[0]
        lengths = [sizes(part)[axis] for part in parts]
        total = Dynamic(sum(lengths)) if Dynamic in map(type, lengths) else sum(lengths)
        dims = with_size(sizes(parts[0]), axis, total)
        return self.add("CONCATENATION", parts, dims, options("Concatenation", axis=axis))

    def transpose(self, x: Tensor, order: Sequence[int]) -> Tensor:
        if list(order) == sorted(order):
            return x
        inputs = [x, self.constant(order, "int32")]
        return self.add("TRANSPOSE", inputs, [sizes(x)[n] for n in order], options("Transpose"))

    def pad(self, x: Tensor, widths: Any) -> Tensor:
        """With zeros."""
        added = np.sum(widths, axis=1).tolist()
        dims = [fixed(n) + more if more else n for n, more in zip(sizes(x), added, strict=True)]
        inputs = [x, self.constant(widths, "int32")]
        return self.add("PAD", inputs, dims, options("Pad")) if any(added) else x

    def binary(self, op: str, x: Tensor, y: Any, activation: int = 0, **changes: Any) -> Tensor:
        """``y`` may be numbers, for floats."""
        y = y if isinstance(y, Tensor) else self.constant(y, "float32")
        kind = _ARITHMETIC.get(op)
        settings = options(kind, fusedActivationFunction=activation) if kind else None
        return self.add(op, [x, y], broadcast(sizes(x), sizes(y)), settings, **changes)

    def reduce(self, op: str, x: Tensor, *axes: int) -> Tensor:
        """Keeps the axes, with a size of 1."""
        dims = [1 if axis in axes else size for axis, size in enumerate(sizes(x))]
        inputs = [x, self.constant(axes, "int32")]
        return self.add(op, inputs, dims, options("Reducer", keepDims=True))

    def multiply_matrices(self, x: Tensor, y: Tensor, transposed: bool = False) -> Tensor:
        *batch, rows, _ = sizes(x)
        dims = [*broadcast(batch, sizes(y)[:-2]), rows, sizes(y)[-2 if transposed else -1]]
        return self.add("BATCH_MATMUL", [x, y], dims, options("BatchMatMul", adjY=transposed))

    def dequantize(self, x: Tensor) -> Tensor:
        given = quantization_of(x)
        if x.is_readable:
            return self.constant((x.array.astype(int) - given.zero_point) * given.scale, "float32")
        return self.add("DEQUANTIZE", [x], dtype="float32", quantization=None)

    def quantize(self, x: Tensor, like: Tensor) -> Tensor:
        return self.add("QUANTIZE", [x], dtype=like.dtype, quantization=quantization_of(like))

    def finish(self, results: Sequence[Tensor]) -> None:
        """Makes the new nodes write the node's own outputs, which keep their names."""
        for result, old in zip(results, self.node.outputs, strict=True):
            require(result.dtype == old.dtype and result.quantization == old.quantization)
            require(result.shape == old.shape or old.is_dynamic)
            if not any(result in node.outputs for node in self.nodes):
                result = self._reshape(result, sizes(result))
            for node in self.nodes:
                node.inputs = [old if each is result else each for each in node.inputs]
                node.outputs = [old if each is result else each for each in node.outputs]

    def _reshape(self, x: Tensor, dims: Sequence[int]) -> Tensor:
        wanted = [-1 if isinstance(size, Dynamic) else size for size in dims]
        if wanted.count(-1) > 1:
            raise Inapplicable(NEEDS_FIXED_SIZES)
        require(math.prod(dims) == math.prod(x.shape) or x.is_dynamic)
        if len(wanted) > 1 and -1 not in wanted:
            wanted[0] = -1  # Callers resize the batch even of a file that declares none.
        return self.add("RESHAPE", [x, self.constant(wanted, "int32")], dims)

    def _name(self) -> str:
        return f"{self.node.op.lower()}/{next(self._around.serials)}"
