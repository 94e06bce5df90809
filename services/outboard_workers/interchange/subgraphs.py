"""The graphs inside If, Loop and Scan nodes, and ways to rewrite nodes at any depth."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import helper

from outboard.wire.tensors import Array
from outboard_workers.interchange.graph import Graph, Node, op_name

#: Shape inference sees no outer constants, so integers up to this many stay in their subgraph.
_MAX_SETTING_ELEMENTS = 64
_FLOATS = (
    *(onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE),
    *(onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16),
)


def bodies(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """Each node, and then those of its subgraphs."""
    for node in nodes:
        yield node
        for body in bodies(node):
            yield from all_nodes(body.node)


class Names:
    """Makes names that no value has, at any depth. ONNX lets sibling subgraphs share a name."""

    def __init__(self, nodes: Iterable[onnx.NodeProto], others: Iterable[str]) -> None:
        self._taken, self._serial = set(others), count(2)
        for node in all_nodes(nodes):
            self._taken.update(node.output)
            for body in bodies(node):
                self._taken.update(each.name for each in body.input)
                self._taken.update(each.name for each in body.initializer)

    @staticmethod
    def of(graph: Graph) -> "Names":
        given = [*graph.arrays, *(value.name for value in graph.inputs)]
        return Names((node.proto for node in graph.nodes), given)

    def new(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            name = f"{stem}_{next(self._serial)}"
        self._taken.add(name)
        return name


def rename(body: onnx.GraphProto, names: Mapping[str, str]) -> None:
    """Renames values wherever the graph, or one inside it, makes or reads them."""
    for value in (*body.output, *body.value_info):
        value.name = names.get(value.name, value.name)
    for tensor in body.initializer:
        tensor.name = names.get(tensor.name, tensor.name)
    for node in body.node:
        for values in (node.input, node.output):
            values[:] = [names.get(name, name) for name in values]
        for inner in bodies(node):
            own = {each.name for each in inner.input} | {each.name for each in inner.initializer}
            rename(inner, {old: new for old, new in names.items() if old not in own})


def hoist_weights(graph: onnx.GraphProto) -> None:
    """Moves the weights in subgraphs to the main graph, where they can be stored and trained."""
    inner = [body for node in all_nodes(graph.node) for body in bodies(node)]
    if not inner:
        return
    given = [each.name for each in graph.input] + [each.name for each in graph.initializer]
    names, made = Names(graph.node, given), [*given, *(n for x in graph.node for n in x.output)]
    for body in inner:
        made += [each.name for each in body.input] + [each.name for each in body.initializer]
        made += [name for node in body.node for name in node.output]
    repeated = {name for name, times in Counter(made).items() if times > 1}
    for body in inner:
        # onnxruntime takes no outer value as a subgraph's output.
        fixed = {each.name for each in (*body.input, *body.output)}
        tensors = [t for t in body.initializer if _is_weight(t) and t.name not in fixed]
        literals = [
            node
            for node in body.node
            if op_name(node) == "Constant" and fixed.isdisjoint(node.output)
            if any(_is_weight(attribute.t) for attribute in node.attribute)
        ]
        moved = {t.name for t in tensors} | {name for node in literals for name in node.output}
        rename(body, {name: names.new(name) for name in sorted(moved & repeated)})
        graph.initializer.extend(tensors)
        graph.node.extend(literals)
        _remove(body.initializer, tensors)
        _remove(body.node, literals)


def _is_weight(tensor: onnx.TensorProto) -> bool:
    is_external = tensor.data_location == onnx.TensorProto.EXTERNAL
    most = 1 if tensor.data_type in _FLOATS else _MAX_SETTING_ELEMENTS
    return is_external or bool(np.prod(tensor.dims, dtype=float) > most)


def _remove(field: Any, parts: Sequence[object]) -> None:
    """By identity, since a field's own ``remove`` would compare the weights."""
    gone = set(map(id, parts))
    for at in reversed([at for at, part in enumerate(field) if id(part) in gone]):
        del field[at]


class Writer:
    """Collects the nodes that take the place of one."""

    def __init__(self, node: onnx.NodeProto, names: Names, constants: dict[str, Array]) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self._stem = node.name or next(filter(None, node.output), node.op_type)
        self._names, self._constants = names, constants

    def name(self, role: str) -> str:
        return self._names.new(f"{self._stem}/{role}")

    def constant(self, array: Any) -> str:
        self._constants[name := self.name("literal")] = np.asarray(array)
        return name

    def __call__(
        self, op: str, *inputs: str, outputs: Sequence[str] = (), **attributes: Any
    ) -> str:
        """Adds a node, and gives its first output. Only one given ``outputs`` has the old name."""
        name = self.name(op)
        node = helper.make_node(op, inputs, outputs or [name], name, **attributes)
        if outputs and all(each.name != self._stem for each in self.nodes):
            node.name = self._stem
        self.nodes.append(node)
        return node.output[0]


Rewrite: TypeAlias = Callable[[Writer, Node], object]


def rewritten(graph: Graph, rewrites: Mapping[str, Rewrite]) -> Graph:
    """With each node of these ops, at any depth, replaced by what its rewrite writes, if any."""

    def is_affected(node: onnx.NodeProto) -> bool:
        return any(op_name(each) in rewrites for each in all_nodes([node]))

    def replacements(node: onnx.NodeProto) -> list[onnx.NodeProto]:
        node = onnx.NodeProto.FromString(node.SerializeToString())
        for body in bodies(node):
            inner = [new for old in body.node for new in replacements(old)]
            del body.node[:]
            body.node.extend(inner)
        writer = Writer(node, names, constants)
        if rewrite := rewrites.get(op_name(node)):
            rewrite(writer, Node.of(node, graph.opset))
        return writer.nodes or [node]

    if not any(is_affected(node.proto) for node in graph.nodes):
        return graph
    names, constants, nodes = Names.of(graph), dict[str, Array](), []
    for node in graph.nodes:
        if is_affected(node.proto):
            nodes += [Node.of(proto, graph.opset) for proto in replacements(node.proto)]
        else:
            nodes.append(node)
    arrays, literals = {**graph.arrays, **constants}, graph.literals | constants.keys()
    return replace(graph, nodes=nodes, arrays=arrays, literals=frozenset(literals))
