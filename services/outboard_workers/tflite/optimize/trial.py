"""A form of the model, and what the target makes of it."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from outboard_workers.litert.formats import packing
from outboard_workers.litert.formats.editable import EditableModel, Node
from outboard_workers.litert.formats.model_file import Flatbuffer
from outboard_workers.tflite.optimize import cleanup
from outboard_workers.tflite.optimize.repair import Replacement
from outboard_workers.tflite.partition.subsets import (
    Limits,
    Mode,
    Subset,
    partition,
    partition_within,
)
from outboard_workers.tflite.partition.targets import Target


class Cost(NamedTuple):
    """Less is better, and the first counts most."""

    #: Delegated partitions past the first of each subgraph.
    splits: int
    cpu_nodes: int


class Placement:
    """Where a file's nodes run."""

    def __init__(self, content: bytes, target: Target) -> None:
        self.content, self.file = content, Flatbuffer(content)
        self.verdicts = target.judge(self.file)

    def subsets(self, mode: Mode = Mode.GREEDY) -> list[list[Subset]]:
        """For each subgraph, before the target's own limit on partitions."""
        pairs = zip(self.file.subgraphs, self.verdicts, strict=True)
        return [partition(each.graph, verdict.supported, mode) for each, verdict in pairs]

    def partitions(self, mode: Mode = Mode.GREEDY) -> list[int]:
        return [sum(each.delegated for each in subsets) for subsets in self.subsets(mode)]

    @cached_property
    def on_cpu(self) -> list[list[int]]:
        found = []
        for subgraph, verdict in zip(self.file.subgraphs, self.verdicts, strict=True):
            limits = Limits(verdict.max_partitions)
            subsets = partition_within(subgraph.graph, verdict.supported, Mode.GREEDY, limits)
            found.append(sorted(n for each in subsets if not each.delegated for n in each.nodes))
        return found

    def cost(self, mode: Mode = Mode.GREEDY) -> Cost:
        splits = sum(max(count - 1, 0) for count in self.partitions(mode))
        return Cost(splits, sum(map(len, self.on_cpu)))


class Trial:
    def __init__(
        self, base: EditableModel, replacements: Sequence[Replacement], target: Target
    ) -> None:
        self._target, self._model = target, base.copy()
        #: For each node here, the one of ``base`` or of a replacement that it is a copy of.
        self._origins: dict[Node, Node] = {}
        self._unread: set[Node] = set()
        by_node = {each.old: each for each in replacements}
        for graph, source in zip(self._model.subgraphs, base.subgraphs, strict=True):
            self._origins.update(zip(graph.nodes, source.nodes, strict=True))
            new = {
                node: [self._copy(each) for each in by_node[old].new]
                for node, old in zip(graph.nodes, source.nodes, strict=True)
                if old in by_node
            }
            graph.replace(dict(new))
            read = cleanup.tidy(graph, {node for nodes in new.values() for node in nodes})
            self._unread.update(old for old in source.nodes if read.isdisjoint(old.outputs))
        self.replacements = replacements
        self.placement = Placement(packing.pack(self._model), target)
        #: As it will be once it is ``reordered``.
        self.cost = self.placement.cost(Mode.FEWEST)

    def origin(self, subgraph: int, node: int) -> Node:
        return self._origins[self._model.subgraphs[subgraph].nodes[node]]

    def origins(self) -> list[list[Node]]:
        return [[self._origins[node] for node in graph.nodes] for graph in self._model.subgraphs]

    def surviving(self) -> list[Replacement]:
        """Without those whose results nothing reads any more."""
        return [each for each in self.replacements if each.old not in self._unread]

    @cached_property
    def refused(self) -> set[Node]:
        return {
            self.origin(index, node)
            for index, verdict in enumerate(self.placement.verdicts)
            for node in range(len(self._model.subgraphs[index].nodes))
            if node not in verdict.supported
        }

    def doubtful(self) -> Iterator[list[Replacement]]:
        """Groups of replacements that the model may be better without."""
        owners: Mapping[Node, Replacement] = {n: r for r in self.replacements for n in r.new}
        unplaced: dict[str, dict[Replacement, None]] = {}
        for index, nodes in enumerate(self.placement.on_cpu):
            for owner in filter(None, (owners.get(self.origin(index, node)) for node in nodes)):
                unplaced.setdefault(owner.rewrites[0], {})[owner] = None
        yield from map(list, unplaced.values())
        for index, subsets in enumerate(self.placement.subsets(Mode.FEWEST)):
            delegated = [each.nodes for each in subsets if each.delegated]
            for nodes in delegated if len(delegated) > 1 else ():
                found = [owners.get(self.origin(index, node)) for node in nodes]
                if all(found):  # A partition that only new nodes make.
                    yield list(filter(None, dict.fromkeys(found)))

    def reorder(self) -> bool:
        """The runtime starts on the first node's side, and the CPU's can save a partition."""
        placement = self.placement
        counts = zip(placement.partitions(), placement.partitions(Mode.FEWEST), strict=True)
        gains = [fewest < present for present, fewest in counts]
        for graph, subsets, gain in zip(
            self._model.subgraphs, placement.subsets(Mode.FEWEST), gains, strict=True
        ):
            if gain:
                graph.nodes = [graph.nodes[node] for each in subsets for node in each.nodes]
        if any(gains):
            self.placement = Placement(packing.pack(self._model), self._target)
        return any(gains)

    def _copy(self, node: Node) -> Node:
        self._origins[copy := node.copy()] = node
        return copy
