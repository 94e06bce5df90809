"""Splits a graph into node subsets exactly as the TFLite runtime does.

The runtime sweeps the whole plan, again and again, for each subset. This visits the same nodes in
the same order by keeping the ready ones in heaps, so it touches each node and edge once.
"""

import enum
import heapq
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from outboard.errors import InvalidArgumentError, InvalidModelError
from outboard_workers.litert.formats.graph import OMITTED, Graph


class Mode(enum.Enum):
    GREEDY = enum.auto()
    IN_ORDER = enum.auto()
    SINGLE_NODE = enum.auto()
    FEWEST = enum.auto()


def ordering_edges(graph: Graph, mode: Mode) -> Sequence[tuple[int, int]]:
    if graph.control_edges is not None:
        return graph.control_edges
    if mode not in (Mode.GREEDY, Mode.FEWEST):
        return ()
    return list(pairwise(i for i, node in enumerate(graph.nodes) if node.might_have_side_effect))


class Subset(NamedTuple):
    delegated: bool
    nodes: list[int]
    input_tensors: list[int]
    output_tensors: list[int]


@dataclass(frozen=True)
class Limits:
    """What a delegate applies to the partitioner's answer. Zero means no limit."""

    max_partitions: int = 0
    min_nodes: int = 0


def partition_within(
    graph: Graph, supported: Collection[int], mode: Mode, limits: Limits
) -> list[Subset]:
    """Keep the largest delegated subsets, and partition again with only their nodes."""
    subsets = partition(graph, supported, mode)
    offered = sorted((s.nodes for s in subsets if s.delegated), key=len, reverse=True)
    kept = [n for n in offered[: limits.max_partitions or None] if len(n) >= limits.min_nodes]
    if len(kept) == len(offered):
        return subsets
    return partition(graph, [node for nodes in kept for node in nodes], mode)


def partition(graph: Graph, supported: Collection[int], mode: Mode = Mode.GREEDY) -> list[Subset]:
    delegated = [False] * len(graph.nodes)
    for node in supported:
        if not 0 <= node < len(delegated):
            raise InvalidArgumentError(f"there is no node {node} in a graph of {len(delegated)}")
        delegated[node] = True
    groups = list(_Schedule(graph, delegated, mode).groups())
    if mode is Mode.FEWEST:
        # Starting on the CPU reaches the lower bound, which is the most separate supported runs
        # along any one path. Where the runtime's answer reaches it too, that answer is kept.
        other = list(_Schedule(graph, delegated, mode).groups(cpu_first=True))
        groups = min(groups, other, key=lambda each: sum(delegated[nodes[0]] for nodes in each))
    if sum(map(len, groups)) < len(delegated):
        raise InvalidModelError("the graph's nodes depend on each other in a cycle")
    return [
        Subset(delegated[nodes[0]], nodes, sorted(inputs), sorted(outputs))
        for nodes, inputs, outputs in zip(groups, *boundaries(graph, groups), strict=True)
    ]


class _Schedule:
    def __init__(self, graph: Graph, delegated: list[bool], mode: Mode) -> None:
        self._nodes = graph.nodes
        self._delegated = delegated
        self._mode = mode
        #: How many tensors and control predecessors each node still waits for.
        self._waiting = [0] * len(graph.nodes)
        self._readers: dict[int, list[int]] = defaultdict(list)
        self._followers: dict[int, list[int]] = defaultdict(list)
        produced = {tensor for node in graph.nodes for tensor in node.outputs} - {OMITTED}
        for index, node in enumerate(graph.nodes):
            for tensor in node.inputs:
                if tensor in produced:
                    self._readers[tensor].append(index)
                    self._waiting[index] += 1
        for before, after in ordering_edges(graph, mode):
            if not (0 <= before < len(delegated) and 0 <= after < len(delegated)):
                raise InvalidModelError(f"the control edge {before} to {after} names no node")
            self._followers[before].append(after)
            self._waiting[after] += 1
        #: Heaps of the ready nodes: those for the CPU, and those for the delegate.
        self._ready: tuple[list[int], list[int]] = ([], [])
        for index, count in enumerate(self._waiting):
            if not count:
                self._ready[delegated[index]].append(index)

    def groups(self, cpu_first: bool = False) -> Iterator[list[int]]:
        on_cpu, on_delegate = self._ready
        if cpu_first and on_cpu:
            yield self._fill(on_cpu)
        while on_cpu or on_delegate:
            delegate_first = not on_cpu or (bool(on_delegate) and on_delegate[0] < on_cpu[0])
            yield self._fill(self._ready[delegate_first])

    def _fill(self, ready: list[int]) -> list[int]:
        group: list[int] = []
        behind: list[int] = []  # Became ready after the sweep had passed them.
        while ready:
            node = heapq.heappop(ready)
            group.append(node)
            for freed in self._place(node):
                heap = self._ready[self._delegated[freed]]
                heapq.heappush(behind if heap is ready and freed < node else heap, freed)
            if self._mode is Mode.SINGLE_NODE:
                break
            at_end = node + 1 == len(self._nodes)
            if self._mode is Mode.IN_ORDER and not at_end and ready[:1] != [node + 1]:
                break
            if not ready:
                ready += behind
                behind.clear()
        for node in behind:
            heapq.heappush(ready, node)
        return group

    def _place(self, node: int) -> Iterator[int]:
        """Yields the nodes that were waiting only for this one."""
        waiters = self._followers.pop(node, [])
        for tensor in self._nodes[node].outputs:
            waiters += self._readers.pop(tensor, ())
        for waiter in waiters:
            self._waiting[waiter] -= 1
            if not self._waiting[waiter]:
                yield waiter


def boundaries(graph: Graph, groups: list[list[int]]) -> tuple[list[set[int]], list[set[int]]]:
    """What each group of nodes reads from outside itself, and what it makes for others."""
    inputs: list[set[int]] = [set() for _ in groups]
    outputs: list[set[int]] = [set() for _ in groups]
    made_in: dict[int, int] = {}
    for epoch, group in enumerate(groups):
        for index in group:
            node = graph.nodes[index]
            for tensor in node.outputs:
                if tensor != OMITTED:
                    made_in[tensor] = epoch
            for tensor in node.inputs:
                source = made_in.get(tensor)
                if source != epoch and tensor != OMITTED:
                    inputs[epoch].add(tensor)
                    if source is not None:
                        outputs[source].add(tensor)
    for tensor in graph.outputs:
        if tensor in made_in:
            outputs[made_in[tensor]].add(tensor)
    return inputs, outputs
