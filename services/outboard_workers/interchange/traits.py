"""Reads from an ONNX graph how closely to check it, and what inputs exercise it."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial

import onnx

from outboard.wire.tensors import numpy_dtype
from outboard_workers.core.runtime.agreement import Values, is_float, tolerance_for
from outboard_workers.core.runtime.trials import Traits
from outboard_workers.interchange.graph import Graph, Node, reads
from outboard_workers.interchange.reference import Reference

_COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
#: Ops whose result holds the numbers of their first input.
_REARRANGING = (
    *("Cast", "Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Squeeze", "Tile"),
    *("Transpose", "Unsqueeze"),
)
_MOST_THRESHOLDS = 3


def traits_of(graph: Graph) -> Traits:
    #: For each value, the inputs that its numbers follow from, and the one whose numbers it holds.
    origins = {value.name: {value.name} for value in graph.inputs}
    holds = {value.name: value.name for value in graph.inputs}
    tables: dict[str, int] = {}
    thresholds: dict[str, list[float]] = defaultdict(list)
    deciding, conditions = set[str](), dict[str, str]()
    for node in graph.nodes:
        fed = set[str]().union(*(origins.get(name, ()) for name in reads(node.proto)))
        if not fed or node.op in ("Shape", "Size"):
            continue
        origins.update(dict.fromkeys(filter(None, node.outputs), fed))
        if node.op in _REARRANGING and node.inputs[0] in holds:
            holds[node.outputs[0]] = holds[node.inputs[0]]
        for indices, length in _lookups(node, graph):
            if name := holds.get(indices):
                tables[name] = min(length, tables.get(name, length))
        if node.op in _COMPARISONS:
            for name in fed:
                thresholds[name] += _scalars(node, graph)
        if node.op == "If" and node.inputs[0] in origins:
            deciding |= origins[node.inputs[0]]
            conditions[node.name] = node.inputs[0]
    probe = Reference(graph.cut(list(conditions.values()))) if conditions else None
    return Traits(
        _tolerance(graph),
        tables,
        {name: [*dict.fromkeys(found)][:_MOST_THRESHOLDS] for name, found in thresholds.items()},
        deciding,
        partial(_conditions, probe, conditions) if probe else None,
    )


def _tolerance(graph: Graph) -> float:
    """By the types that it computes in. Narrow weights that it only widens round nothing."""
    if any(_quantizes(node.proto) for node in graph.nodes):
        return math.inf  # Wherever a rounding flips, a value moves by a whole step.
    made = (graph.specs[name] for node in graph.nodes for name in node.outputs if name)
    types = {numpy_dtype(spec.dtype) for spec in made if spec.dtype}
    return tolerance_for(each.name for each in types if is_float(each))


def _quantizes(node: onnx.NodeProto) -> bool:
    inner = (each for attribute in node.attribute for each in attribute.g.node)
    return node.op_type.startswith(("Quantize", "DynamicQuantize", "QLinear")) or any(
        map(_quantizes, inner)
    )


def _lookups(node: Node, graph: Graph) -> Iterator[tuple[str, int]]:
    """The value that holds the node's indices, and how many places they choose from."""
    if node.op in ("Gather", "GatherElements"):
        shape, axis = graph.specs[node.inputs[0]].shape, node.attributes["axis"]
        if -len(shape) <= axis < len(shape) and shape[axis] > 0:
            yield node.inputs[1], shape[axis]
    elif node.op == "OneHot" and (depth := graph.arrays.get(node.inputs[1])) is not None:
        yield from ((node.inputs[0], int(each)) for each in depth.flat if each >= 1)


def _scalars(node: Node, graph: Graph) -> list[float]:
    arrays = (graph.arrays[name] for name in node.inputs if name in graph.arrays)
    numbers = (float(each.item()) for each in arrays if each.size == 1 and each.dtype.kind in "iuf")
    return [each for each in numbers if abs(each) < 2**31]


def _conditions(probe: Reference, names: Mapping[str, str], inputs: Values) -> Values:
    values = probe.run(inputs)
    return {node: values[name] for node, name in names.items()}
