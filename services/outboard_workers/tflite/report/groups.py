"""Finds the unsupported ops that are worth removing, alone or only together."""

from collections import Counter
from collections.abc import Collection, Iterable
from itertools import combinations
from typing import NamedTuple

from outboard_workers.tflite.partition.explain import Planning
from outboard_workers.tflite.partition.subsets import Mode, partition

#: Each group costs a partitioning, so the larger a model is, the fewer are tried.
_NODE_VISITS = 500_000
_LEAST_TRIED = 16


class Outcome(NamedTuple):
    """Of a model in which the delegate had every node of some ops."""

    ops: tuple[str, ...]
    #: The nodes of those ops that are refused now.
    refused: list[int]
    #: The nodes that would leave the CPU: those, and any that they strand there.
    moved: list[int]
    partitions: int


def worthwhile(planning: Planning) -> list[Outcome]:
    """Each op alone, unless it gains nothing but its own nodes, and would with others."""
    outcomes = {group: _outcome(planning, group) for group in _candidates(planning)}

    def gain(outcome: Outcome) -> int:
        """Beyond the nodes themselves: partitions saved, and supported nodes set free."""
        freed = len(set(outcome.moved).difference(outcome.refused))
        return max(planning.partitions - outcome.partitions, 0) + freed

    kept: dict[frozenset[str], Outcome] = {}
    for group, outcome in sorted(outcomes.items(), key=lambda item: len(item[0])):
        apart = sum(gain(each) for part, each in kept.items() if part < group)
        if len(group) == 1 or gain(outcome) > apart:
            kept[group] = outcome
    needed_together = {op for group in kept if len(group) > 1 for op in group}
    return [each for each in kept.values() if gain(each) or each.ops[0] not in needed_together]


def _candidates(planning: Planning) -> list[frozenset[str]]:
    """Each op, those that lie between the same two partitions, each pair, and all."""
    supported, ops = planning.verdict.supported, planning.ops
    counts = Counter(op for node, op in enumerate(ops) if op and node not in supported)
    subsets = partition(planning.graph, supported, Mode.GREEDY)
    beside = Counter(
        frozenset(filter(None, (ops[node] for node in each.nodes)))
        for each in subsets
        if not each.delegated
    )
    most = max(_NODE_VISITS // max(len(ops), 1), _LEAST_TRIED)
    common = [op for op, _ in counts.most_common(min(most // 2, 64))]
    groups: Iterable[Collection[str]] = (
        *([op] for op in common),
        *(group for group, _ in beside.most_common()),
        common,
        *combinations(common, 2),
    )
    return list(dict.fromkeys(frozenset(group) for group in groups if group))[:most]


def _outcome(planning: Planning, group: frozenset[str]) -> Outcome:
    supported = planning.verdict.supported
    refused = [n for n, op in enumerate(planning.ops) if op in group and n not in supported]
    subsets = planning.partition(supported.union(refused))
    delegated = {node for each in subsets if each.delegated for node in each.nodes}
    moved = [node for node in planning.on_cpu if node in delegated]
    if len(delegated) - len(moved) < len(planning.ops) - len(planning.on_cpu):
        moved = []  # A delegate that keeps only its largest partitions would drop another for it.
    ops = tuple(dict.fromkeys(planning.ops[node] for node in refused))
    return Outcome(ops, refused, moved, sum(each.delegated for each in subsets))
