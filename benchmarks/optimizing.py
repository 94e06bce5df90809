"""Public models before and after ``optimize``, in the stock interpreter."""

import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from ai_edge_litert.interpreter import Interpreter

import outboard
from benchmarks.harness import Row, duration, race

_CORPUS = Path(__file__).parents[2] / "shared/tflite/models"
_MODELS = (
    "movenet_lightning_int8",
    "traffic_detector_uint8",
    "dtln_1_hybrid",
    "wakeword_okay_nabu_streaming",
    "deeplabv3_dm05_uint8",
    "mobilenet_v1_025_uint8",
    "kws_int8",
)


def optimizing() -> Iterator[Row]:
    if not _CORPUS.is_dir():
        print("Skipped, because ../shared/tflite is missing", file=sys.stderr)
        return
    counts = []
    with outboard.local("tflite") as ob, tempfile.TemporaryDirectory() as scratch:
        for name in _MODELS:
            source, result = _CORPUS / f"{name}.tflite", Path(scratch, f"{name}.tflite")
            done = ob.tflite.optimize(source, result)
            counts.append((done.before.partitions, done.after.partitions))
            before, after = race(_call(source), _call(result), rounds=50)
            detail = f"{duration(after)} against {duration(before)}"
            yield Row(
                f"Optimized {name}, time over its source's", detail, after / before, "at most", 1.02
            )
    detail = ", ".join(f"{before} to {after}" for before, after in counts)
    most = max(after for _, after in counts)
    yield Row("The most XNNPACK partitions of those", detail, most, "at most", 1)


def _call(path: Path) -> Callable[[], object]:
    interpreter = Interpreter(str(path), num_threads=1)
    interpreter.allocate_tensors()
    for each in interpreter.get_input_details():
        interpreter.tensor(each["index"])().fill(0)
    return lambda: interpreter.invoke()
