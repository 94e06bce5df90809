"""Replaces an If by one of its branches, where constants and shapes decide its condition.

PyTorch's exporter writes such an If for ``squeeze``, and for every test of a size or a rank.
"""

import math
import operator
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from outboard.v1.tensor_pb2 import TensorSpec
from outboard.wire.tensors import Array
from outboard_workers.interchange.graph import Graph, Node
from outboard_workers.interchange.subgraphs import Names, rename
from outboard_workers.interchange.values import array_of, constant_value

_MAX_ELEMENTS = 64
#: Each round costs an inference of shapes. An If that is left still runs.
_MAX_ROUNDS = 32
_WHOLE = (onnx.TensorProto.INT32, onnx.TensorProto.INT64)

# Here whole numbers and truth values are held as floats, and NaN is one that is not known.
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "And": np.logical_and,
    "Equal": operator.eq,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Identity": lambda x: x,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Mul": operator.mul,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Sub": operator.sub,
}


def with_known_branches(graph: Graph) -> Graph:
    for _ in range(_MAX_ROUNDS):
        if all(node.op != "If" for node in graph.nodes):
            break
        known = _known_values(graph)
        conditions = {n: known.get(n.inputs[0]) for n in graph.nodes if n.op == "If" and n.inputs}
        decided = {
            node: bool(value)
            for node, value in conditions.items()
            if value is not None and value.size == 1 and not np.isnan(value)
        }
        if not decided:
            break
        graph = _inlined(graph, decided)
    return graph


def _inlined(graph: Graph, decided: Mapping[Node, bool]) -> Graph:
    names, nodes = Names.of(graph), list[Node]()
    arrays, literals = dict(graph.arrays), set(graph.literals)
    for node in graph.nodes:
        if node not in decided:
            nodes.append(node)
            continue
        body = onnx.GraphProto()
        body.CopyFrom(node.attributes["then_branch" if decided[node] else "else_branch"])
        own = [t.name for t in body.initializer] + [n for each in body.node for n in each.output]
        rename(body, {name: names.new(name) for name in own if name})
        arrays.update((tensor.name, array_of(tensor)) for tensor in body.initializer)
        for inner in body.node:
            if inner.op_type == "Constant" and (value := constant_value(inner, None)) is not None:
                arrays[inner.output[0]] = value
                literals.add(inner.output[0])
            else:
                nodes.append(Node.of(inner, graph.opset))
        for result, name in zip(body.output, node.outputs, strict=True):
            nodes.append(
                Node.of(onnx.helper.make_node("Identity", [result.name], [name]), graph.opset)
            )
    return replace(graph, nodes=nodes, arrays=arrays, literals=frozenset(literals)).cut()


def _known_values(graph: Graph) -> dict[str, Array]:
    known: dict[str, Array] = {
        name: array.astype(float)
        for name, array in graph.arrays.items()
        if array.dtype.kind in "ib" and array.size <= _MAX_ELEMENTS
    }
    for node in graph.nodes:
        with suppress(LookupError, TypeError, ValueError):  # It reads what is not known.
            if (value := np.asarray(_value(node, known, graph.specs), float)).size <= _MAX_ELEMENTS:
                known[node.outputs[0]] = value
    return known


def _value(node: Node, known: Mapping[str, Array], specs: Mapping[str, TensorSpec]) -> Any:
    attributes = node.attributes
    if node.op in ("Shape", "Size") and not (spec := specs[node.inputs[0]]).unknown_rank:
        sizes = [math.nan if size < 0 else size for size in spec.shape]
        if node.op == "Size":
            return math.prod(sizes)
        return sizes[attributes["start"] : attributes.get("end")]
    x, *others = operands = [known[name] for name in node.inputs]
    if node.op in _ELEMENTWISE:
        return np.where(np.isnan(sum(operands)), math.nan, _ELEMENTWISE[node.op](*operands))
    if node.op == "Concat":
        return np.concatenate(operands, attributes["axis"])
    settings = [[int(number) for number in each.flat] for each in others]
    match node.op, settings:
        case "Cast", _ if attributes["to"] in _WHOLE:
            return x
        case "Cast", _ if attributes["to"] == onnx.TensorProto.BOOL:
            return np.sign(abs(x))
        case "Gather", [indices]:
            return x.take(np.reshape(indices, others[0].shape), attributes["axis"])
        case "Slice", [[start], [end]] | [[start], [end], [0]] | [[start], [end], [0], [1]]:
            return x[start:end]
        case "Squeeze", _:
            return x.squeeze(*map(tuple, settings))
        case "Unsqueeze", [axes]:
            return np.expand_dims(x, axes)
    raise LookupError(node.op)
