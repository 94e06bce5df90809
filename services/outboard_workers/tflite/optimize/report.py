"""Puts what was done, and what is left, into the reply's messages."""

from collections.abc import Iterator, Mapping, Sequence

from outboard.tflite.v1 import optimize_pb2 as pb
from outboard_workers.litert.formats.editable import Node
from outboard_workers.tflite.optimize.node_check import ALLOWED_STEPS
from outboard_workers.tflite.optimize.repair import Replacement, fitting
from outboard_workers.tflite.optimize.trial import Placement
from outboard_workers.tflite.partition import causes
from outboard_workers.tflite.partition.targets import Target
from outboard_workers.tflite.rewrites.builder import NEEDS_FIXED_SIZES
from outboard_workers.tflite.rewrites.catalog import REWRITES

_STRANDED = "it is outside the one partition that the delegate keeps"


def figures(placement: Placement, seconds: float | None) -> pb.ModelFigures:
    nodes = sum(len(each.ops) for each in placement.file.subgraphs)
    return pb.ModelFigures(
        partitions=max(placement.partitions()),
        delegated_nodes=nodes - sum(map(len, placement.on_cpu)),
        nodes=nodes,
        size=len(placement.content),
        seconds=seconds,
    )


def rewrites(replacements: Sequence[Replacement]) -> list[pb.AppliedRewrite]:
    found: dict[tuple[str, str], pb.AppliedRewrite] = {}
    for each in replacements:
        name, op = each.rewrites[0], each.old.op
        entry = found.setdefault((name, op), pb.AppliedRewrite(name=name, op=op))
        entry.nodes += 1
        if each.old.outputs[0].quantization and each.error is not None:
            entry.steps = max(entry.steps, round(each.error * ALLOWED_STEPS))
    return list(found.values())


def remaining(
    target: Target,
    placement: Placement,
    origins: Sequence[Sequence[Node]],
    obstacles: Mapping[Node, str],
    banned: Mapping[str, str],
) -> Iterator[pb.RemainingNode]:
    for index, nodes in enumerate(placement.on_cpu):
        reasons = causes.find(target, placement.file, index, placement.verdicts[index])
        for place in nodes:
            op = placement.file.subgraphs[index].ops[place]
            entry = pb.RemainingNode(subgraph=index, node=place, op=op, reason=_STRANDED)
            if place in reasons:
                node = origins[index][place]
                entry.reason, entry.obstacle = reasons[place], _obstacle(node, obstacles, banned)
            yield entry


def target_notes(before: Placement, after: Placement) -> Iterator[str]:
    old, new = (dict.fromkeys(each.verdicts[0].notes) for each in (before, after))
    yield from (f"before, {note}" for note in old if note not in new)
    yield from (note if note in old else f"after, {note}" for note in new)


def _obstacle(node: Node, obstacles: Mapping[Node, str], banned: Mapping[str, str]) -> str:
    for each in fitting(REWRITES, node):
        if each.name in banned:
            return f"with {each.name}, {banned[each.name]}"
    if node.op == "SHAPE":
        return NEEDS_FIXED_SIZES
    return obstacles.get(node) or "no rewrite expresses it"
