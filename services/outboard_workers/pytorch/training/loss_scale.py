"""Dynamic loss scaling, by the rule and the defaults of torch.amp.GradScaler.

That class cannot be used: it keeps gradients scaled between the batches of an update, and finds
an overflow inside the optimizer's step, where nothing can be undone.
"""

import math
from dataclasses import dataclass

_GROWTH_INTERVAL = 2000
#: It grows without end while every gradient is zero.
_LARGEST = 2.0**64


@dataclass(frozen=True, slots=True)
class LossScale:
    """The factor that keeps small gradients from rounding to zero in float16."""

    #: A power of two, so that dividing by it again is exact.
    value: float = 2.0**16
    #: The updates since it last changed.
    steady: int = 0
    #: The updates that were left out, because a gradient overflowed.
    skipped: int = 0

    def __post_init__(self) -> None:
        if not (1 <= self.value <= _LARGEST and math.frexp(self.value)[0] == 0.5):
            raise ValueError(f"a loss scale is a power of two, not {self.value}")
        if min(self.steady, self.skipped) < 0:
            raise ValueError("a counter is negative")

    @property
    def may_overflow(self) -> bool:
        """At 1, a gradient that is not finite has another cause."""
        return self.value > 1

    def after_update(self) -> "LossScale":
        if self.steady + 1 < _GROWTH_INTERVAL:
            return LossScale(self.value, self.steady + 1, self.skipped)
        return LossScale(min(self.value * 2, _LARGEST), 0, self.skipped)

    def after_overflow(self, skipped: bool = True) -> "LossScale":
        return LossScale(self.value / 2, 0, self.skipped + skipped)
