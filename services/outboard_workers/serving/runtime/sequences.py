"""The state of each sequence that an instance serves."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from outboard.errors import InvalidArgumentError, LimitExceededError
from outboard.v1.publish_pb2 import ModelSettings
from outboard_workers.core.common.internal_pb2 import Step
from outboard_workers.core.runtime.servable import State


class Sequences:
    def __init__(self, settings: ModelSettings) -> None:
        self._most = settings.max_sequences
        self._idle_seconds = settings.sequence_idle_seconds
        #: Each one's state and when it was last used, the longest idle first.
        self._open: dict[str, tuple[State, float]] = {}

    @contextmanager
    def state_for(self, step: Step) -> Iterator[State]:
        """If the block fails, the sequence ends, since its state may be half changed."""
        self.expire()
        state, used_at = self._open.pop(step.sequence, (None, 0))
        if step.start:
            if len(self._open) >= self._most and not step.end:
                raise LimitExceededError(
                    f"the instance holds {self._most} sequences; end some with sequence_end, or "
                    "raise max_sequences"
                )
            state = {}
        # While another version was live, the sequence may have gone on or begun again there.
        elif state is None or used_at < step.live_since:
            raise InvalidArgumentError(
                f"sequence {step.sequence} is not open: it never started, has ended or failed, was "
                f"idle for {self._idle_seconds:g} s, or the model was restarted or replaced; begin "
                "with sequence_start"
            )
        yield state
        if not step.end:
            self._open[step.sequence] = state, time.monotonic()

    def expire(self) -> None:
        used_before = time.monotonic() - self._idle_seconds
        while self._open and self._open[oldest := next(iter(self._open))][1] < used_before:
            del self._open[oldest]
