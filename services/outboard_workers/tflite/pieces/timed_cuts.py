"""Cuts a model into segments that take equal times."""

from collections.abc import Callable

from outboard.errors import ExecutionError
from outboard_workers.litert.profiler import Profiler
from outboard_workers.tflite.model.model import Model
from outboard_workers.tflite.pieces.cuts import Cut, Cutter
from outboard_workers.tflite.pieces.writer import Writer

_ROUNDS = 4


def segments(
    model: Model, cutter: Cutter, writer: Writer, count: int, between: Callable[[], None]
) -> list[Cut]:
    """A node alone has the caches to itself and is fused with no other, so its time is only a first
    guess. Each round times the real segments, and scales their nodes' times to fit."""
    cutter.into_segments(count)  # A count that cannot be is refused before the work.
    try:
        profiler = Profiler(model.path.read_bytes(), between)
        seconds = profiler.nodes(range(len(model.file.subgraphs[0].ops)))
        tried: list[tuple[float, list[Cut]]] = []
        for _ in range(_ROUNDS):
            cuts = cutter.into_segments(count, seconds)
            if any(cuts == earlier for _, earlier in tried):
                break
            times = profiler.in_turn((writer.write(0, cut), cut.inputs) for cut in cuts)
            tried.append((max(times, default=0), cuts))
            for cut, measured in zip(cuts, times, strict=True):
                timed = [node for node in cut.nodes if seconds.get(node)]
                guessed = sum(seconds[node] for node in timed)
                seconds.update({node: seconds[node] * measured / guessed for node in timed})
    except ExecutionError as error:
        raise ExecutionError(f"{error.message}; it cannot be timed, so balance its bytes") from None
    return min(tried, key=lambda each: each[0])[1]
