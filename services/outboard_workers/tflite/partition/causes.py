"""Says why a target refuses each node. Every reason that a user reads comes from here."""

from outboard_workers.litert.formats.graph import OMITTED
from outboard_workers.litert.formats.model_file import Flatbuffer, Subgraph
from outboard_workers.tflite.partition.targets import Target, Verdict


def find(target: Target, file: Flatbuffer, subgraph: int, verdict: Verdict) -> dict[int, str]:
    """A reason for each node outside the verdict: the target's own, where it gave one."""
    graph = file.subgraphs[subgraph]
    return {
        node: verdict.reasons.get(node) or f"{target.name} refuses {_described(graph, node)}"
        for node in range(len(graph.ops))
        if node not in verdict.supported
    }


def _described(graph: Subgraph, index: int) -> str:
    if graph.ops[index].startswith("CUSTOM:"):
        return "a custom op"
    read = [n for n in graph.graph.nodes[index].inputs if n != OMITTED]
    types = dict.fromkeys(graph.types[n] for n in read if not graph.tensors[n].constant)
    return f"this {graph.ops[index]} of {' and '.join(types)}" if types else "this op"
