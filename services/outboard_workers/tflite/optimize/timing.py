"""Times forms of a model on their target, or on the CPU where the worker has no such hardware."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from outboard.errors import ExecutionError, InvalidModelError, UnsupportedError
from outboard_workers.litert.runner import latencies
from outboard_workers.tflite.optimize.model_check import Entry
from outboard_workers.tflite.partition import gpu_probe, targets

#: Two measurements of one file differ by about this much: a share, and for tiny models, seconds.
_NOISE, _NOISE_SECONDS = 0.02, 1e-6
#: A result that seems slower is measured again, with new interpreters, this many times.
_ATTEMPTS = 7
_CPU = "one CPU thread, with XNNPACK"
_CANNOT_RUN = (ExecutionError, InvalidModelError, UnsupportedError)


@dataclass(frozen=True)
class Times:
    before: float
    after: float
    where: str
    #: Whether that is the target. A CPU's time says nothing of an accelerator's.
    on_target: bool

    @property
    def is_slower(self) -> bool:
        return self.on_target and self.after > self.before * (1 + _NOISE) + _NOISE_SECONDS


class Timer:
    def __init__(
        self, target: targets.Target, entries: Sequence[Entry], between: Callable[[], None]
    ) -> None:
        self._target, self._entries, self._between = target, entries, between
        #: Why the target, or the model, could not be timed.
        self.notes: dict[str, None] = {}

    def compare(self, source: bytes, result: bytes) -> Times | None:
        files = [source] if result is source else [source, result]
        target = self._target
        try:
            if isinstance(target, targets.Gpu) and not gpu_probe.is_software(target.adapter):
                return _typical(lambda: list(map(_on_gpu, files)), target.adapter)
            if isinstance(target, targets.Delegate) and target.library:
                return _typical(lambda: self._in_interpreter(files, target.load), target.name)
        except _CANNOT_RUN as error:
            self.notes[f"it could not be timed on {target.name}: {error.message}"] = None
        is_xnnpack = isinstance(target, targets.Delegate) and not target.library
        try:
            times = _typical(lambda: self._in_interpreter(files, lambda: None), _CPU, is_xnnpack)
        except _CANNOT_RUN as error:
            self.notes[f"it could not be timed: {error.message}"] = None
            return None
        if not is_xnnpack:
            self.notes[f"the times are the CPU's, and say nothing of {target.name}"] = None
        return times

    def _in_interpreter(self, files: list[bytes], delegate: Callable[[], object]) -> list[float]:
        each_entry = [
            latencies([entry.ready(each, delegate) for each in files], between=self._between)
            for entry in self._entries
        ]
        return [sum(times) for times in zip(*each_entry, strict=True)]


def _on_gpu(content: bytes) -> float:
    return gpu_probe.compile_model(content, timed=True).seconds


def _typical(measure: Callable[[], list[float]], where: str, on_target: bool = True) -> Times:
    """The median attempt. Under load, one lucky call would set a best time that none can match."""
    attempts: list[Times] = []
    for _ in range(_ATTEMPTS):
        seconds = measure()
        attempts.append(Times(seconds[0], seconds[-1], where, on_target))
        attempts.sort(key=lambda each: each.after - each.before)
        if not (times := attempts[len(attempts) // 2]).is_slower:
            break
    return times
