"""An ONNX graph as plain data, with its weights as arrays."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import onnx
from onnx import helper, numpy_helper

from outboard import __version__
from outboard.errors import (
    InvalidArgumentError,
    InvalidModelError,
    LimitExceededError,
)
from outboard.v1.tensor_pb2 import TensorSpec
from outboard.wire.tensors import Array
from outboard_workers.core.common.inputs import listing
from outboard_workers.interchange.trainable import write as write_trainable
from outboard_workers.interchange.values import attribute_value, spec_of

#: Protobuf's limit, less room for the nodes.
MAX_FILE_BYTES = (2 << 30) - (16 << 20)  # Limit: An ONNX file written (LIMIT_EXCEEDED)
#: Shape inference reads the values of arrays up to this size: shapes, axes, scales and pads.
_SMALL_ELEMENTS = 256


@dataclass(frozen=True, eq=False)
class Node:
    proto: onnx.NodeProto
    #: Its own, or else its first output's.
    name: str
    #: With its domain in front, unless that is ONNX's own.
    op: str
    #: An optional one that is left out is "", or past the end.
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    #: With the op's defaults. Numbers, text, lists of them, and arrays.
    attributes: Mapping[str, Any]

    @staticmethod
    def of(proto: onnx.NodeProto, opset: int) -> "Node":
        op, given = op_name(proto), list(proto.attribute)
        if not proto.domain and onnx.defs.has(op, opset):
            declared = onnx.defs.get_schema(op, opset).attributes.values()
            given[:0] = (each.default_value for each in declared if each.default_value.name)
        attributes = {each.name: attribute_value(each) for each in given}
        name = proto.name or next(filter(None, proto.output), op)
        return Node(proto, name, op, tuple(proto.input), tuple(proto.output), attributes)


@dataclass(frozen=True, eq=False)
class Graph:
    """Edit one with ``dataclasses.replace``."""

    name: str
    #: The version of ONNX's own ops.
    opset: int
    #: Each after those that it reads from.
    nodes: Sequence[Node]
    inputs: Sequence[onnx.ValueInfoProto]
    #: They may lack types, which ``specs`` infers.
    outputs: Sequence[onnx.ValueInfoProto]
    #: Initializers, and the values of Constant nodes. They may be read-only.
    arrays: Mapping[str, Array]
    #: Which of the arrays were Constant nodes, and so are no weights.
    literals: frozenset[str] = frozenset()
    other_opsets: Mapping[str, int] = field(default_factory=dict)
    #: Whether each array is a parameter to train, for those where the file says.
    trainable: Mapping[str, bool] = field(default_factory=dict)

    @cached_property
    def specs(self) -> dict[str, TensorSpec]:
        """Each value's type and shape, as far as they can be inferred."""
        return {name: spec_of(value) for name, value in self._inferred.items()}

    @cached_property
    def types(self) -> Mapping[str, onnx.TypeProto]:
        """Of the values at any depth. One that is unknown, or has two meanings, is empty."""
        types, pending = defaultdict[str, onnx.TypeProto](onnx.TypeProto), [self._annotated]
        while pending:
            for body in (a.g for n in pending.pop().node for a in n.attribute if a.HasField("g")):
                pending.append(body)
                stored = (
                    helper.make_tensor_value_info(each.name, each.data_type, each.dims)
                    for each in body.initializer
                )
                own = (*body.output, *body.input, *stored, *body.value_info)
                for name, kind in {v.name: v.type for v in own if v.HasField("type")}.items():
                    is_clear = types.setdefault(name, kind) == kind
                    types[name] = kind if is_clear else _common_type(kind, types[name])
        types.update((name, value.type) for name, value in self._inferred.items())
        return types

    @property
    def input_specs(self) -> list[TensorSpec]:
        return [spec_of(value) for value in self.inputs]

    @property
    def output_specs(self) -> list[TensorSpec]:
        return [self.specs[value.name] for value in self.outputs]

    def cut(self, outputs: Sequence[str] = ()) -> "Graph":
        """The part that these values depend on. With none, the outputs', and all inputs stay."""
        declared = {value.name: value for value in self.outputs}
        names = list(dict.fromkeys(outputs or declared))
        known = {*self.arrays, *(value.name for value in self.inputs)}
        known.update(name for node in self.nodes for name in node.outputs if name)
        if unknown := [name for name in names if name not in known]:
            raise InvalidArgumentError(
                f"the graph has no value {listing(unknown)}; its outputs are {listing(declared)}"
            )
        needed, nodes = set(names), []
        for node in reversed(self.nodes):
            if needed.intersection(filter(None, node.outputs)):
                nodes.append(node)
                needed.update(reads(node.proto))
        return replace(
            self,
            nodes=nodes[::-1],
            inputs=[value for value in self.inputs if value.name in needed or not outputs],
            outputs=[declared.get(name) or onnx.ValueInfoProto(name=name) for name in names],
            arrays={name: array for name, array in self.arrays.items() if name in needed},
        )

    def model(self) -> onnx.ModelProto:
        """The whole, to write as a file."""
        if sum(array.nbytes for array in self.arrays.values()) > MAX_FILE_BYTES:
            raise LimitExceededError("the weights pass the 2 GiB that an ONNX file can hold")
        model = self._model(n for n in self.arrays if n not in self.literals)
        literals = [
            helper.make_node("Constant", [], [name], value=numpy_helper.from_array(array))
            for name, array in self.arrays.items()
            if name in self.literals
        ]
        model.graph.node.extend([*literals, *(node.proto for node in self.nodes)])
        model.graph.output.extend(self._inferred[value.name] for value in self.outputs)
        if self.trainable:
            write_trainable(model, self.trainable)
        return model

    def skeleton(self) -> tuple[onnx.ModelProto, dict[str, Array]]:
        """The model with its large arrays as inputs, and those. It is cheap to pass around."""
        large = {n: array for n, array in self.arrays.items() if array.size > _SMALL_ELEMENTS}
        model = self._model(name for name in self.arrays if name not in large)
        model.graph.input.extend(_described(name, array) for name, array in large.items())
        model.graph.node.extend(node.proto for node in self.nodes)
        model.graph.output.extend(onnx.ValueInfoProto(name=value.name) for value in self.outputs)
        return model, large

    def _model(self, initializers: Iterable[str]) -> onnx.ModelProto:
        versions = {"": self.opset, **self.other_opsets}
        opsets = [helper.make_opsetid(*each) for each in versions.items()]
        model = onnx.ModelProto(
            ir_version=max(4, helper.find_min_ir_version_for(opsets, ignore_unknown=True)),
            opset_import=opsets,
            producer_name="outboard",
            producer_version=__version__,
        )
        model.graph.name = self.name or "graph"
        model.graph.input.extend(self.inputs)
        for name in initializers:
            model.graph.initializer.append(numpy_helper.from_array(self.arrays[name], name))
        return model

    @cached_property
    def _annotated(self) -> onnx.GraphProto:
        model, _ = self.skeleton()
        del model.graph.output[:]
        try:
            return onnx.shape_inference.infer_shapes(model, data_prop=True).graph
        except (onnx.shape_inference.InferenceError, RuntimeError, ValueError, IndexError) as error:
            raise InvalidModelError(f"the ONNX graph's shapes do not fit: {error}") from None

    @cached_property
    def _inferred(self) -> dict[str, onnx.ValueInfoProto]:
        values = {n: onnx.ValueInfoProto(name=n) for node in self.nodes for n in node.outputs if n}
        values.update((value.name, value) for value in (*self._annotated.value_info, *self.inputs))
        values.update((name, _described(name, array)) for name, array in self.arrays.items())
        for value in self.outputs:  # What a file declares is often stale, so it comes second.
            if not values[value.name].type.tensor_type.HasField("shape"):
                values[value.name] = value if value.HasField("type") else values[value.name]
        return values


def op_name(node: onnx.NodeProto) -> str:
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def reads(node: onnx.NodeProto) -> list[str]:
    """Its inputs, and the outer values that its subgraphs use."""
    bodies = (attribute.g for attribute in node.attribute if attribute.HasField("g"))
    return [*filter(None, node.input), *(name for body in bodies for name in captured(body))]


def captured(body: onnx.GraphProto) -> list[str]:
    own = {value.name for value in body.input} | {tensor.name for tensor in body.initializer}
    own.update(name for node in body.node for name in node.output)
    used = [*(name for node in body.node for name in reads(node)), *(v.name for v in body.output)]
    return [name for name in dict.fromkeys(used) if name not in own]


def in_order(nodes: Sequence[onnx.NodeProto], given: Iterable[str]) -> list[onnx.NodeProto]:
    """Each after those that it reads from, and otherwise as they were."""
    makers: dict[str, int | None] = dict.fromkeys(given)
    for index, node in enumerate(nodes):
        for name in filter(None, node.output):
            if name in makers:
                raise InvalidModelError(f"the ONNX graph makes the value {name!r} twice")
            makers[name] = index
    readers, waiting = defaultdict(list), [0] * len(nodes)
    for index, node in enumerate(nodes):
        for name in reads(node):
            if name not in makers:
                raise InvalidModelError(
                    f"a {node.op_type} node reads {name!r}, which nothing makes"
                )
            if (maker := makers[name]) is not None:
                readers[maker].append(index)
                waiting[index] += 1
    ready, ordered = [index for index, count in enumerate(waiting) if not count], []
    while ready:
        ordered.append(nodes[index := heapq.heappop(ready)])
        for reader in readers[index]:
            waiting[reader] -= 1
            if not waiting[reader]:
                heapq.heappush(ready, reader)
    if len(ordered) < len(nodes):
        raise InvalidModelError("the ONNX graph has a cycle")
    return ordered


def _common_type(first: onnx.TypeProto, second: onnx.TypeProto) -> onnx.TypeProto:
    """What is true of both. Sibling subgraphs may each have a value of one name."""
    a, b = first.tensor_type, second.tensor_type
    if not a.elem_type or a.elem_type != b.elem_type:
        return onnx.TypeProto()
    ranked = a.HasField("shape") and b.HasField("shape") and len(a.shape.dim) == len(b.shape.dim)
    return helper.make_tensor_type_proto(a.elem_type, [None] * len(a.shape.dim) if ranked else None)


def _described(name: str, array: Array) -> onnx.ValueInfoProto:
    kind = helper.np_dtype_to_tensor_dtype(array.dtype)
    return helper.make_tensor_value_info(name, kind, array.shape)
