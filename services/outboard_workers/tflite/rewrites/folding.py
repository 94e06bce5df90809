"""Settles the shapes, and the values, that do not depend on what the inputs hold.

The stock interpreter works each out, on one node at a time, so no op's rules are repeated here.
"""

import math
from contextlib import suppress
from dataclasses import replace

import numpy as np

from outboard.errors import OutboardError
from outboard.wire.tensors import Array
from outboard_workers.litert.formats import packing
from outboard_workers.litert.formats.editable import EditableModel, Node, Subgraph, Tensor
from outboard_workers.litert.runner import Runner

#: They store weights in less room, which folding would undo.
_UNPACKERS = ("DEQUANTIZE", "DENSIFY")
_RANDOM = ("RANDOM_STANDARD_NORMAL", "RANDOM_UNIFORM", "MULTINOMIAL")
#: A result may have this many elements more than the constants that it is made from.
_MAX_GROWTH = 1 << 18
#: A shape that only a kernel's preparation would change.
_UNSET = (0,)


def is_pure(node: Node) -> bool:
    """Whether all that it does is to compute its outputs from its inputs."""
    has_state = any(t.variable or t.dtype == "resource" for t in (*node.operands, *node.outputs))
    is_opaque = node.op.startswith("CUSTOM:") or node.op in _RANDOM or node.called()
    return bool(node.outputs) and not (has_state or is_opaque)


def fold(model: EditableModel, graph: Subgraph) -> int:
    """Changes the subgraph's tensors in place, and returns how many nodes became constants."""
    folded: list[Node] = []
    settled = {each for each in graph.inputs if not each.is_dynamic and _has_rank(each)}
    for node in filter(is_pure, graph.nodes):
        known = all(each in settled or each.is_constant for each in node.operands)
        if known and _settle_shapes(model, node):
            settled.update(node.outputs)
            if set(graph.outputs).isdisjoint(node.outputs) and _settle_values(model, node):
                folded.append(node)
    graph.replace(dict.fromkeys(folded, ()))
    return len(folded)


def evaluate(model: EditableModel, node: Node) -> list[Array]:
    """The results of a node whose inputs are constant, or none if it cannot run."""
    with suppress(OutboardError):
        return list(Runner(packing.pack(model.extract([node])), xnnpack=False).run({}).values())
    return []


def _has_rank(tensor: Tensor) -> bool:
    return bool(tensor.shape or (tensor.table and tensor.table.hasRank))


def _settle_shapes(model: EditableModel, node: Node) -> bool:
    if all(_has_rank(each) and not each.is_dynamic for each in node.outputs):
        return True
    trial = replace(node, outputs=[each.like(each.name, shape=_UNSET) for each in node.outputs])
    try:
        interpreter = Runner(packing.pack(model.extract([trial])), xnnpack=False).interpreter
        interpreter.allocate_tensors()
    except (OutboardError, RuntimeError, ValueError):
        return False
    shapes = [tuple(each["shape"].tolist()) for each in interpreter.get_output_details()]
    if _UNSET in shapes:  # It depends on an input's values.
        return False
    for tensor, shape in zip(node.outputs, shapes, strict=True):
        tensor.shape, tensor.signature = shape, None
    return True


def _settle_values(model: EditableModel, node: Node) -> bool:
    allowed = sum(math.prod(each.shape) for each in node.operands if each.is_constant) + _MAX_GROWTH
    if not all(
        0 < math.prod(t.shape) <= allowed and t.dtype in np.sctypeDict for t in node.outputs
    ):
        return False
    if node.op == "SHAPE":
        values = [np.array(node.operands[0].shape, node.outputs[0].dtype)]
    elif node.op not in _UNPACKERS and all(each.is_constant for each in node.operands):
        values = evaluate(model, node)
    else:
        return False
    for tensor, array in zip(node.outputs, values, strict=False):
        tensor.data = array.tobytes()
    return bool(values)
