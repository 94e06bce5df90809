"""Removes what stand-alone rewrites leave between them."""

from collections.abc import Collection, Hashable

from outboard_workers.litert.formats.editable import Node, Subgraph, Tensor
from outboard_workers.tflite.rewrites.folding import is_pure


def tidy(graph: Subgraph, new: Collection[Node]) -> set[Tensor]:
    """Merges RESHAPEs, shares work that ``new`` nodes repeat, and drops what nothing reads.

    Returns the tensors that the outputs depended on, before any was merged away.
    """
    needed = _drop_unread(graph)
    same: dict[Tensor | None, Tensor] = {}
    reshaped_from: dict[Tensor, Tensor] = {}
    seen: dict[Hashable, Node] = {}
    for node in graph.nodes:
        node.inputs = [same.get(each, each) for each in node.inputs]
        twins: list[Tensor] = []
        if _is_plain_reshape(node):
            x, (result,) = node.operands[0], node.outputs
            node.inputs[0] = x = reshaped_from[result] = reshaped_from.get(x, x)
            declared = x.signature or x.shape
            if x.shape == result.shape and declared == (result.signature or result.shape):
                twins = [x] if x.shape and declared.count(-1) < 2 else []
        if not twins and node in new and is_pure(node):
            twins = seen.setdefault(_identity(node), node).outputs
        same.update(zip(node.outputs, twins, strict=False))
    _drop_unread(graph)
    return needed


def _is_plain_reshape(node: Node) -> bool:
    if node.op != "RESHAPE" or not (node.inputs and node.inputs[0] and len(node.outputs) == 1):
        return False
    x, *shape = node.operands
    is_fixed = all(each.is_constant for each in shape) and not x.variable
    return is_fixed and x.quantization == node.outputs[0].quantization


def _identity(node: Node) -> Hashable:
    def kind(tensor: Tensor) -> Hashable:
        return tensor.dtype, tensor.shape, tensor.quantization

    inputs = [(kind(t), t.data) if t and t.is_constant else t for t in node.inputs]
    settings = repr(vars(node.options)) if node.options else ""
    return node.op, settings, *inputs, *map(kind, node.outputs)


def _drop_unread(graph: Subgraph) -> set[Tensor]:
    needed, unread = set(graph.outputs), []
    for node in reversed(graph.nodes):
        if is_pure(node) and needed.isdisjoint(node.outputs):
            unread.append(node)
        else:
            needed.update(node.operands, *(each.blocks.values() for each in node.operands))
    graph.replace(dict.fromkeys(unread, ()))
    return needed
