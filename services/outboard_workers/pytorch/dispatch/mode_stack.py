"""The lease's stack of dispatch modes.

The modes are entered around the client's computations, and not for the life of the process, so that
they never see the worker load a file or copy a result.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

from outboard.errors import InvalidArgumentError, LimitExceededError, UnsupportedError
from outboard.pytorch.v1 import modes_pb2 as pb
from outboard_workers.core.runtime.handles import LeaseObject
from outboard_workers.pytorch.base.private_api import FakeTensorMode
from outboard_workers.pytorch.dispatch.location import LOCATION
from outboard_workers.pytorch.dispatch.modes import Flops, Memory, NanFinder, Observer, Trace

MAX_DEPTH = 32  # Limit: Dispatch modes on a stack (LIMIT_EXCEEDED)
DEFAULT_TRACED_OPS = 10_000
MAX_TRACED_OPS = 100_000  # Limit: Operators in a trace (LIMIT_EXCEEDED)
_OBSERVERS: dict[int, type[Flops | NanFinder | Memory]] = {
    pb.MODE_KIND_FLOPS: Flops,
    pb.MODE_KIND_NAN: NanFinder,
    pb.MODE_KIND_MEMORY: Memory,
    pb.MODE_KIND_FAKE: Memory,
}
_NOTHING = nullcontext()


class Mode(LeaseObject):
    noun = "a dispatch mode"

    def __init__(self, kind: pb.ModeKind.ValueType, max_ops: int) -> None:
        self.description = pb.Mode(kind=kind)
        self.closed = False
        self.observer: Observer
        if max_ops > MAX_TRACED_OPS:
            raise LimitExceededError(f"a trace records at most {MAX_TRACED_OPS} operators")
        if kind == pb.MODE_KIND_TRACE:
            self.observer = Trace(max_ops or DEFAULT_TRACED_OPS)
        elif kind in _OBSERVERS:
            self.observer = _OBSERVERS[kind]()
        else:
            raise InvalidArgumentError(f"there is no kind of mode numbered {kind}")
        # A graph's constants stay real.
        self.fake = (
            FakeTensorMode(allow_non_fake_inputs=True) if kind == pb.MODE_KIND_FAKE else None
        )

    def close(self) -> None:
        """A mode that nobody can name must not go on changing what calls do."""
        self.closed = True
        STACK.modes = [mode for mode in STACK.modes if mode is not self]


class ModeStack:
    def __init__(self) -> None:
        #: From the bottom up.
        self.modes: list[Mode] = []

    @property
    def fake(self) -> FakeTensorMode | None:
        """The mode that makes calls dry runs, if there is one."""
        return next((mode.fake for mode in reversed(self.modes) if mode.fake), None)

    def push(self, mode: Mode) -> None:
        if len(self.modes) >= MAX_DEPTH:
            raise LimitExceededError(f"the stack already holds {MAX_DEPTH} modes; pop one")
        self.modes.append(mode)

    def take(self, everything: bool = False) -> list[Mode]:
        if not self.modes:
            raise InvalidArgumentError("the stack of dispatch modes is empty; push one first")
        cut = 0 if everything else len(self.modes) - 1
        taken, self.modes = self.modes[cut:], self.modes[:cut]
        return taken

    def refuse_dry_run(self) -> None:
        if self.fake:
            raise UnsupportedError(
                "under the fake mode, only running a model and a single training step are "
                "possible; pop or stash it first"
            )

    def active(self, phase: str) -> AbstractContextManager[None]:
        return self._entered(phase) if self.modes else _NOTHING

    @contextmanager
    def _entered(self, phase: str) -> Iterator[None]:
        outer, LOCATION.phase, LOCATION.module = LOCATION.phase, phase, ""
        with ExitStack() as entered:
            entered.callback(setattr, LOCATION, "phase", outer)
            if outer:  # LBFGS runs the model inside its step, where the modes are already entered.
                yield
                return
            if fake := self.fake:
                entered.enter_context(fake)
            for mode in self.modes:
                if not (fake and isinstance(mode.observer, NanFinder)):  # It needs values.
                    entered.enter_context(mode.observer)
            yield


#: A runtime process serves one lease.
STACK = ModeStack()


class Stash(LeaseObject):
    """Holds modes off the stack for as long as it lives."""

    noun = "a stash guard"

    def __init__(self, modes: list[Mode]) -> None:
        self.modes = modes

    def close(self) -> None:
        STACK.modes.extend(mode for mode in self.modes if not mode.closed)
