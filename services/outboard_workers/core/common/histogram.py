"""Durations, counted in the buckets that all of a worker's metrics share."""

import operator
from bisect import bisect_left
from dataclasses import dataclass, field

#: Each bucket's upper bound, in seconds. One more bucket takes the rest.
BOUNDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60, 600)


@dataclass(slots=True)
class Histogram:
    """Its owner locks it. Unlike Prometheus' own, it costs a call little, and two can be added."""

    counts: list[int] = field(default_factory=lambda: [0] * (len(BOUNDS) + 1))
    seconds: float = 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(BOUNDS, seconds)] += 1
        self.seconds += seconds

    def copy(self) -> "Histogram":
        return Histogram(list(self.counts), self.seconds)

    def __add__(self, other: "Histogram") -> "Histogram":
        counts = map(operator.add, self.counts, other.counts)
        return Histogram(list(counts), self.seconds + other.seconds)
