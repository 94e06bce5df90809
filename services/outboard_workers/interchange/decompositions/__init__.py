"""Ops that ONNX gives no function for, written once in its simpler ops, for both importers.

Each is a translation (see ``interchange.translation``) whose tensors are symbols. An importer uses
one where it has no translation of its own for a node.
"""

from collections.abc import Iterator

from outboard.errors import InvalidModelError
from outboard_workers.interchange.decompositions import indexing, layers, sampling, signals  # noqa: F401
from outboard_workers.interchange.decompositions.symbols import (
    DECOMPOSITIONS,
    USUAL_RANKS,
    Scope,
    Symbol,
)
from outboard_workers.interchange.graph import Graph, Node
from outboard_workers.interchange.subgraphs import Writer
from outboard_workers.interchange.translation import Specs, TranslationError

__all__ = ["DECOMPOSITIONS", "decompose", "obstacles"]


def obstacles(node: Node, opset: int, specs: Specs) -> Iterator[str]:
    given = [specs[name] for name in node.inputs if name]
    lacks_ranks = node.op not in USUAL_RANKS and any(spec.unknown_rank for spec in given)
    if lacks_ranks or not all(spec.dtype for spec in given):
        yield "with an input of unknown type or rank"
    else:
        yield from DECOMPOSITIONS[node.op].obstacles(node, opset, specs)


def decompose(graph: Graph, write: Writer, node: Node) -> None:
    scope, translation = Scope(write, graph.opset), DECOMPOSITIONS[node.op]
    ranks = USUAL_RANKS.get(node.op, [0] * len(node.inputs))
    inputs = [
        Symbol.given(scope, name, graph.types[name], rank) if name else None
        for name, rank in zip(node.inputs, ranks, strict=False)
    ]
    try:
        results = translation.function(*inputs, **translation.arguments(node))
    except TranslationError as error:
        raise InvalidModelError(f"the {node.op} node {node.name!r} is not valid: {error}") from None
    results = [results] if isinstance(results, Symbol) else results
    for name, result in zip(node.outputs, results, strict=False):
        if name:
            write("Identity", result.name, outputs=[name])
