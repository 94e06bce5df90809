"""Finds the layers that cannot be narrowed, by running trial models on the samples.

Layers go down one precision at a time. If all of them together do too much harm, runs of
neighbouring layers are measured alone, and the worst run is halved, a bounded number of times.
Then as many runs are narrowed as the goal allows, those that harm least for their gain first.
"""

import math
from bisect import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TypeAlias

import numpy as np

from outboard_workers.core.runtime.agreement import Values
from outboard_workers.litert.quantization.error import relative_error
from outboard_workers.litert.quantization.layers import Layer, Plan, Precision

#: The share of the goal that may be spent when a precision is reached. Errors add as squares.
_SHARES = {Precision.FLOAT16_WEIGHTS: 0.4, Precision.INT8_WEIGHTS: 0.65, Precision.DYNAMIC: 0.95}
#: If more of the weights stay wide, they get the whole goal: size comes before speed.
_MOST_WIDE = 0.3
_FIRST_GROUPS, _MOST_PROBES = 8, 48

#: The share of the goal that a plan spends: more than 1 misses it.
Spent: TypeAlias = Callable[[Plan], float]
#: A plan's outputs on a few samples, or None if it does not run.
Probe: TypeAlias = Callable[[Plan], Sequence[Values] | None]


@dataclass(frozen=True)
class Group:
    layers: Sequence[Layer]
    #: What narrowing only these does to the outputs.
    error: float


class Search:
    def __init__(self, spent: Spent, probe: Probe) -> None:
        self._spent, self._probe = spent, probe
        #: For each layer that was kept wide, the error that decided it.
        self.errors: dict[Layer, float] = {}

    def run(self, widest: Plan, steps: Sequence[Precision]) -> Plan:
        narrowest = {layer: layer.narrowest(steps) or start for layer, start in widest.items()}
        if self._spent(narrowest) <= 1:
            return narrowest
        plan = widest
        for step in steps:
            movable = [each for each in plan if step in each.choices and each not in self.errors]
            share = 1 if step == steps[-1] else _SHARES[step]
            plan = self._narrow(plan, movable, step, share) if movable else plan
        return plan

    def groups(self, plan: Plan, layers: Sequence[Layer], step: Precision) -> list[Group]:
        """The layers in runs, which are shortest where the error is largest."""
        before = self._probe(plan)

        def measure(part: Sequence[Layer]) -> Group:
            after = self._probe({**plan, **dict.fromkeys(part, step)})
            return Group(part, relative_error(before, after) if before and after else math.inf)

        groups = list(map(measure, _cut(layers, _FIRST_GROUPS)))
        for _ in range((_MOST_PROBES - len(groups)) // 2):
            divisible = (group for group in groups if len(group.layers) > 1)
            if not (worst := max(divisible, key=lambda group: group.error, default=None)):
                break
            groups.remove(worst)
            groups += map(measure, _cut(worst.layers, 2))
        return groups

    def _narrow(self, plan: Plan, layers: Sequence[Layer], step: Precision, share: float) -> Plan:
        def narrowed(groups: Sequence[Group]) -> Plan:
            return {**plan, **{layer: step for group in groups for layer in group.layers}}

        if self._spent(everything := {**plan, **dict.fromkeys(layers, step)}) <= share:
            return everything
        gains = _gains(layers, step)
        groups = self.groups(plan, layers, step)
        groups.sort(key=lambda group: group.error**2 / sum(map(gains.__getitem__, group.layers)))

        def most(within: float, stop: int) -> int:
            """Whatever the order of their errors, the count that bisection ends on was tried."""
            return bisect(range(1, stop), within, key=lambda n: self._spent(narrowed(groups[:n])))

        count = most(share, len(groups))
        wide = sum(layer.weights for group in groups[count:] for layer in group.layers)
        if step == Precision.INT8_WEIGHTS and wide > _MOST_WIDE * sum(k.weights for k in plan):
            count = max(count, most(1, len(groups) + 1))
        self.errors |= {layer: group.error for group in groups[count:] for layer in group.layers}
        return narrowed(groups[:count])


def _cut(layers: Sequence[Layer], parts: int) -> list[Sequence[Layer]]:
    ends = np.linspace(0, len(layers), min(parts, len(layers)) + 1).round().astype(int)
    return [layers[start:end] for start, end in pairwise(ends)]


def _gains(layers: Sequence[Layer], step: Precision) -> dict[Layer, float]:
    """Bytes or multiplications, and a little more, so that no layer stays wide for being small."""
    stores = step <= Precision.INT8_WEIGHTS
    sizes = [layer.weights if stores else layer.work for layer in layers]
    bonus = max(sum(sizes) / len(sizes) / 4, 1)
    return {layer: size + bonus for layer, size in zip(layers, sizes, strict=True)}
