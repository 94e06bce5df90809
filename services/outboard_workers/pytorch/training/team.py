"""The processes that train together, and the fixed order in which their numbers are added.

Floating-point addition is not associative. So the shards of a batch are the leaves of a binary
tree that depends on their number alone, and each member adds up one whole subtree.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeVar

import torch

from outboard.errors import OutboardError

T = TypeVar("T")


class Sum(NamedTuple):
    """What some shards of a batch add up to. A tensor is None if none of them has it."""

    loss: float
    tensors: list[torch.Tensor | None]


class Team:
    """This one has a single member. All members make the same calls in the same order."""

    rank = 0
    size = 1

    def fail(self, error: OutboardError) -> None:
        """Have every member raise this, now or from its next call."""
        raise error

    def gather(self, numbers: Sequence[float]) -> Sequence[Sequence[float]]:
        """Every member's numbers, by rank. All give equally many."""
        return [numbers]

    def total(self, own: Sum | None, shards: int) -> Sum:
        """From each member's sum over its subtree. The tensors last until the next call."""
        assert own
        return own

    def check(self) -> None:
        """Called between pieces of long work, which it may interrupt."""


ALONE = Team()


@lru_cache
def subtrees(shards: int, members: int) -> tuple[range, ...]:
    """The shards of each rank. With too few, the last ranks have none."""
    parts = [range(shards)]
    while len(parts) < min(members, shards):
        at = parts.index(max(parts, key=len))
        parts[at : at + 1] = _halves(parts[at])
    return tuple(parts)


def fold(shards: range, known: Mapping[range, Callable[[], T]], add: Callable[[T, T], T]) -> T:
    """Add up a subtree from the values of subtrees that cover it, which are taken in order."""
    if shards in known:
        return known[shards]()
    left, right = _halves(shards)
    return add(fold(left, known, add), fold(right, known, add))


def _halves(shards: range) -> tuple[range, range]:
    middle = (len(shards) + 1) // 2
    return shards[:middle], shards[middle:]
