"""Decides which nodes go into which piece, and what passes between the pieces."""

from bisect import bisect_left
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from outboard.errors import InvalidArgumentError
from outboard_workers.litert.formats.graph import OMITTED
from outboard_workers.litert.formats.model_file import Subgraph
from outboard_workers.tflite.partition.subsets import boundaries


@dataclass(frozen=True)
class Cut:
    """One piece, in the whole model's numbers."""

    #: The position of the group of nodes that it came from.
    group: int
    nodes: list[int]
    inputs: list[int]
    outputs: list[int]


class Cutter:
    def __init__(self, subgraph: Subgraph, calls_with_state: Collection[int]) -> None:
        """``calls_with_state`` are the nodes that run a subgraph which touches resources."""
        self._subgraph = subgraph
        self._nodes = subgraph.graph.nodes
        self._unpackers = subgraph.unpackers
        self._producers = {n: i for i, node in enumerate(self._nodes) for n in node.outputs}
        #: Nodes that must share a piece, by what they share.
        self._bonds: dict[str, list[int]] = {"the model's resources": list(calls_with_state)}
        for index, node in enumerate(self._nodes):
            for number in {*node.inputs, *node.outputs} - {OMITTED}:
                info, kind = subgraph.tensors[number], subgraph.types[number]
                if kind == "resource":  # Handles to one resource can be made anywhere, by name.
                    self._bonds["the model's resources"].append(index)
                elif info.variable or kind == "variant":
                    self._bonds.setdefault(
                        f"the state in tensor {number} ({info.spec.name})", []
                    ).append(index)

    def at_tensors(self, names: Sequence[str]) -> list[Cut]:
        numbers = sorted({self._find(name) for name in names}, key=self._producers.__getitem__)
        left, groups = set(range(len(self._nodes))), []
        for number in numbers:
            group, pending = [], [self._producers[number]]
            while pending:
                if (index := pending.pop()) in left:
                    left.remove(index)
                    group.append(index)
                    pending += (self._producers.get(n, -1) for n in self._nodes[index].inputs)
            groups.append(sorted(group))
        return self.into([*groups, sorted(left)], exposed=numbers)

    def into_segments(self, count: int, seconds: Mapping[int, float] | None = None) -> list[Cut]:
        """Balanced by the nodes' ``seconds``, or without them, by bytes."""
        order = sorted(set(range(len(self._nodes))) - set(self._unpackers.values()))
        places = {index: place for place, index in enumerate(order)}
        blocked = [0] * (len(order) + 1)
        for bond in filter(None, self._bonds.values()):
            blocked[places[min(bond)] + 1] += 1
            blocked[places[max(bond)] + 1] -= 1
        allowed = [
            p for p, depth in enumerate(accumulate(blocked)) if not depth and 0 < p < len(order)
        ]
        if not 0 < count <= len(allowed) + 1:
            raise InvalidArgumentError(
                f"this model makes 1 to {len(allowed) + 1} segments, not {count}, because each "
                "needs a node, and state stays in one"
            )
        costs = (
            self._bytes(each) if seconds is None else 1 + round(seconds.get(each, 0) * 1e9)
            for each in order
        )
        before = [0, *accumulate(costs)]
        starts = _balance([before[place] for place in (0, *allowed, len(order))], count)
        edges = [0, *(allowed[start - 1] for start in starts), len(order)]
        return self.into([order[start:end] for start, end in pairwise(edges)])

    def into(self, groups: Sequence[Sequence[int]], exposed: Sequence[int] = ()) -> list[Cut]:
        """Pieces for groups that can run in this order. ``exposed`` tensors become outputs."""
        self._check_bonds(groups)
        unpacking = set(self._unpackers.values())
        working = [[index for index in group if index not in unpacking] for group in groups]
        reads, writes = boundaries(self._subgraph.graph, working)
        made = {
            n: place
            for place, group in enumerate(working)
            for i in group
            for n in self._nodes[i].outputs
        }
        for number in (*exposed, *self._subgraph.outputs):
            if number in made:
                writes[made[number]].add(number)
            elif number not in self._subgraph.inputs:  # A constant or a variable.
                writes[next((p for p, each in enumerate(reads) if number in each), -1)].add(number)
        passed = {*made, *self._subgraph.inputs}
        with_state = {index for bond in self._bonds.values() for index in bond}
        return [
            Cut(
                place,
                self._unpacking_for(read | written) + group,
                sorted(read & passed),
                sorted(written),
            )
            for place, (group, read, written) in enumerate(zip(working, reads, writes, strict=True))
            if written or not with_state.isdisjoint(group)
        ]

    def _unpacking_for(self, tensors: Collection[int]) -> list[int]:
        """Each piece unpacks its own weights, which its kernels need to see as constants."""
        needed = set()
        for number in tensors:
            while number in self._unpackers:
                needed.add(self._unpackers[number])
                number = self._nodes[self._unpackers[number]].inputs[0]
        return sorted(needed)

    def _bytes(self, index: int) -> int:
        node, tensors = self._nodes[index], self._subgraph.tensors
        weights = (
            n for n in node.inputs if n != OMITTED and (tensors[n].constant or n in self._unpackers)
        )
        return 1 + sum(tensors[number].size for number in (*weights, *node.outputs))

    def _check_bonds(self, groups: Sequence[Sequence[int]]) -> None:
        places = {index: place for place, group in enumerate(groups) for index in group}
        ops = self._subgraph.ops
        for shared, bond in self._bonds.items():
            for first, second in pairwise(sorted(bond)):
                if places[first] != places[second]:
                    raise InvalidArgumentError(
                        f"this cut parts node {first} ({ops[first]}) from node {second} "
                        f"({ops[second]}), which share {shared}; state must stay in one piece, "
                        f"here from node {min(bond)} to node {max(bond)}"
                    )

    def _find(self, name: str) -> int:
        tensors = self._subgraph.tensors
        found = [number for number, info in enumerate(tensors) if info.spec.name == name]
        if not found and name.isdecimal() and len(name) < 10 and int(name) < len(tensors):
            found = [int(name)]
        if len(found) != 1:
            problem = f"names the tensors {found}; give a number" if found else "names no tensor"
            raise InvalidArgumentError(f"{name!r} {problem}")
        if found[0] not in self._producers or found[0] in self._unpackers:
            raise InvalidArgumentError(f"{name!r} is an input or a weight, so nothing ends at it")
        return found[0]


def _balance(totals: Sequence[int], count: int) -> list[int]:
    """Where to start all runs but the first, so that the costliest is as cheap as can be.

    ``totals`` holds the cost before each block, and then the cost of all.
    """
    blocks = len(totals) - 1

    def starts_within(budget: int) -> list[int]:
        starts = [0]
        for left in range(count - 1, 0, -1):
            furthest = bisect_left(totals, totals[starts[-1]] + budget + 1) - 1
            starts.append(min(max(furthest, starts[-1] + 1), blocks - left))
        return starts

    def fits(budget: int) -> bool:
        return all(
            totals[b] - totals[a] <= budget for a, b in pairwise([*starts_within(budget), blocks])
        )

    return starts_within(bisect_left(range(totals[-1] + 1), True, key=fits))[1:]
