"""Decides which nodes may compute in integers."""

from collections.abc import Sequence

from outboard.errors import UnsupportedError
from outboard_workers.litert.formats.editable import Node, Subgraph, Tensor
from outboard_workers.litert.quantization.calibration import Calibration
from outboard_workers.litert.quantization.kernels import KERNELS, WEIGHTED
from outboard_workers.litert.quantization.layers import has_weights, name_of, weights_of

_ADVICE = "quantize to int8, which leaves such nodes in floating point"


def inner_nodes(graph: Subgraph, calibration: Calibration) -> set[Node]:
    """For a file that may also compute in float.

    What follows the last weights, such as a softmax or a detector's decoding, is left out. It costs
    little, and in int8 a score would be rounded to 1/256 or worse.
    """
    eligible: set[Node] = set()
    weighed: set[Tensor] = set()
    for node in reversed(graph.nodes):
        if has_weights(node) or not weighed.isdisjoint(node.outputs):
            weighed.update(node.operands)
            is_table = not has_weights(node) and any(weights_of(node))
            if _has_kernel(node) and not (KERNELS[node.op].last_resort or is_table):
                eligible.add(node)
    return eligible - calibration.unbounded


def all_nodes(graphs: Sequence[Subgraph], calibration: Calibration) -> set[Node]:
    """For a wholly integer file: each node with floats, in a subgraph and those that it runs."""
    main, *called = ([node for node in graph.nodes if _has_floats(node)] for graph in graphs)
    if any(called):
        raise UnsupportedError(f"a loop or a branch cannot be calibrated for integers; {_ADVICE}")
    if ops := sorted({node.op for node in main if not _has_kernel(node)}):
        raise UnsupportedError(
            f"TFLite has no integer kernel for this model's {', '.join(ops)}; {_ADVICE}",
            {"op": ops[0], "ops": ",".join(ops)},
        )
    if node := next((node for node in main if node in calibration.unbounded), None):
        raise UnsupportedError(
            f"{name_of(node, {})!r} works on a mask or on infinite values, which no integer "
            f"scale can span; {_ADVICE}",
            {"layer": name_of(node, {})},
        )
    return set(main)


def _has_floats(node: Node) -> bool:
    return any("float" in tensor.dtype for tensor in (*node.operands, *node.outputs))


def _has_kernel(node: Node) -> bool:
    if any(tensor.is_constant and not tensor.is_readable for tensor in node.operands):
        return False
    if any(t.dtype != "float32" for t in (*node.operands, *node.outputs) if "float" in t.dtype):
        return False
    return has_weights(node) if node.op in WEIGHTED else node.op in KERNELS
