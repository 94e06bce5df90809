"""Says why a target refuses each node. Every reason that a user reads comes from here."""

from collections.abc import Iterable
from contextlib import closing, suppress

from outboard.errors import OutboardError
from outboard_workers.litert.base import interpreter
from outboard_workers.litert.formats.graph import OMITTED
from outboard_workers.litert.formats.model_file import Flatbuffer, Subgraph
from outboard_workers.tflite.partition.targets import Delegate, Target, Verdict

if not interpreter.IS_LEGACY:
    from outboard_workers.tflite.partition.prober import Prober

_CONTROL_FLOW = ("IF", "WHILE", "CALL_ONCE")
_TENSORS_SHOWN = 6


def find(target: Target, file: Flatbuffer, subgraph: int, verdict: Verdict) -> dict[int, str]:
    """A reason for each node outside the verdict: the target's own, where it gave one."""
    graph = file.subgraphs[subgraph]
    refused = (node for node in range(len(graph.ops)) if node not in verdict.supported)
    unpackers = set(graph.unpackers.values())
    reasons = {n: verdict.reasons.get(n) or _evident(graph, n, n in unpackers) for n in refused}
    unknown = [node for node, reason in reasons.items() if not reason]
    # The other targets take seconds to answer, and say why by themselves.
    if unknown and isinstance(target, Delegate) and not interpreter.IS_LEGACY:
        with suppress(OutboardError), closing(Prober(target, file, subgraph)) as prober:
            reasons.update((node, prober.cause(node)) for node in unknown)
    return {node: reason or f"{target.name} gives no reason" for node, reason in reasons.items()}


def tensors_of(graph: Subgraph, index: int) -> str:
    """Such as "int8[1,56,56,16], constant int32[4] -> int8[1,28,28,16]"."""

    def listed(numbers: Iterable[int]) -> str:
        present = [number for number in numbers if number != OMITTED]
        shown = [_tensor(graph, number) for number in present[:_TENSORS_SHOWN]]
        more = len(present) - len(shown)
        return ", ".join([*shown, f"and {more} more"] if more else shown) or "nothing"

    node = graph.graph.nodes[index]
    return f"{listed(node.inputs)} -> {listed(node.outputs)}"


def type_and_shape(graph: Subgraph, number: int) -> str:
    sizes = ("?" if size < 0 else str(size) for size in graph.tensors[number].spec.shape)
    return f"{graph.types[number]}[{','.join(sizes)}]"


def _tensor(graph: Subgraph, number: int) -> str:
    is_constant = graph.tensors[number].constant or number in graph.unpackers
    return "constant " * is_constant + type_and_shape(graph, number)


def _evident(graph: Subgraph, index: int, unpacks: bool) -> str:
    op, node = graph.ops[index], graph.graph.nodes[index]
    if op.startswith("CUSTOM:"):
        return "it is a TensorFlow op" if op.startswith("CUSTOM:Flex") else "it is a custom op"
    if op in _CONTROL_FLOW:
        return "it is control flow, and the subgraphs that it runs are delegated by themselves"
    if node.might_have_side_effect:
        return "it reads or writes a resource, such as a variable"
    return "it unpacks weights, which is not done for this delegate or this reader" * unpacks
