"""A subgraph reduced to what partitioning needs: nodes, and the tensors between them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

#: Stands for an operand that was left out.
OMITTED = -1


class Node(NamedTuple):
    inputs: Sequence[int]
    outputs: Sequence[int]
    might_have_side_effect: bool = False


@dataclass(frozen=True)
class Graph:
    nodes: Sequence[Node]
    outputs: Sequence[int]
    #: (before, after) pairs of nodes. Where given, even as none, they replace the default ones.
    control_edges: Sequence[tuple[int, int]] | None = None
