"""Chooses the rows of a long list that a page folds away."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

#: A fold takes a row and a click, so it has to hide more than a few.
_LEAST_HIDDEN = 8
_PERIODS_TRIED = 48


class Fold(NamedTuple):
    start: int
    end: int
    #: The rows in it repeat this many rows before it.
    period: int


def repeats(keys: Sequence[Hashable], offset: int = 0) -> Iterator[Fold]:
    """In order. Of each run of equal blocks the first stays, with its own repeats folded."""
    places = defaultdict(list)
    for place, key in enumerate(keys):
        places[key].append(place)
    at = 0
    while at < len(keys):
        later = places[keys[at]]
        first = bisect_right(later, at)
        periods = (each - at for each in later[first : first + _PERIODS_TRIED])
        period, hidden = max(
            ((each, _repeated(keys, at, each)) for each in periods),
            key=lambda found: found[1],
            default=(0, 0),
        )
        if hidden < _LEAST_HIDDEN:
            at += 1
            continue
        yield from repeats(keys[at : at + period], offset + at)
        yield Fold(offset + at + period, offset + at + period + hidden, period)
        at += period + hidden


def _repeated(keys: Sequence[Hashable], start: int, period: int) -> int:
    """How many rows after the block are whole copies of it."""
    end = start + period
    while end < len(keys) and keys[end] == keys[end - period]:
        end += 1
    return (end - start - period) // period * period
