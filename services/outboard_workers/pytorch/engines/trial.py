"""Exports a PyTorch model for onnxruntime, checks that against eager PyTorch, and times both."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import TypeAlias

import numpy as np

from outboard.errors import ConversionDivergedError, UnsupportedError
from outboard.v1.publish_pb2 import ModelSettings
from outboard.v1.tensor_pb2 import TensorSpec
from outboard.wire.tensors import Array
from outboard_workers.core.runtime.agreement import compare, tolerance_for
from outboard_workers.core.runtime.operations import failing_as
from outboard_workers.core.runtime.sample_inputs import Shapes, random_inputs
from outboard_workers.core.runtime.servable import Servable
from outboard_workers.pytorch.base.devices import GPUS
from outboard_workers.pytorch.engines import AUTO, EAGER, ONNXRUNTIME
from outboard_workers.pytorch.engines.choice import Choice
from outboard_workers.pytorch.engines.eager import Eager
from outboard_workers.pytorch.engines.embeddings import refuse_negative_indices
from outboard_workers.pytorch.engines.onnx_session import OnnxSession
from outboard_workers.pytorch.engines.sizes import varied_shapes
from outboard_workers.pytorch.onnx import exporter

Arrays: TypeAlias = list[Array]

_FEWEST_ROUNDS, _MOST_ROUNDS, _TIMING_SECONDS = 3, 200, 1.5


def run(eager: Eager, specs: Sequence[TensorSpec], settings: ModelSettings, path: Path) -> Choice:
    """Leaves the exported file at ``path``. Raises unless that gives the model's answers."""
    _check_exportable(eager, specs)
    with GPUS.full_precision():
        runs_at = cache(lambda shapes: _eager_runs(eager, specs, shapes))
        sizes = varied_shapes(specs, settings, lambda shapes: bool(runs_at(shapes)))
    runs = [each for shapes in sizes for each in runs_at(shapes)]
    usual = runs[0][0]
    _run(eager, usual)  # TorchScript names its outputs as it runs.
    names = [spec.name for spec in eager.outputs]

    # The older exporter may take a size of 1 for a constant, so it gets the largest sample.
    largest = max((inputs for inputs, _ in runs), key=lambda xs: sum(x.size for x in xs))
    sample = {spec.name: x for spec, x in zip(eager.inputs, largest, strict=True)}
    dynamic = [[axis for axis, size in enumerate(spec.shape) if size < 0] for spec in specs]
    exporter.write(
        eager.graph, eager.device, [sample], path, dict(zip(sample, dynamic, strict=True))
    )
    refuse_negative_indices(path, eager.graph.module)
    session = OnnxSession(path, specs, eager.outputs, eager.device, settings.threads)

    types = [str(t.dtype).removeprefix("torch.") for t in eager.graph.module.parameters()]
    tolerance = tolerance_for([*types, *(x.dtype.name for x in usual)])
    worst = max(_difference(session, names, tolerance, *each) for each in runs)
    checked = f"its outputs are within {worst:.1g} of eager PyTorch's"
    checked += f" at {len(sizes)} input sizes" if sizes[1:] else ""
    timed = [partial(_run, each, usual) for each in (eager, session)]
    return decide(settings, checked, timed, f"inputs of {_listed(usual)}", names)


def decide(
    settings: ModelSettings,
    checked: str,
    runs: Sequence[Callable[[], object]],
    inputs: str,
    names: Sequence[str] = (),
) -> Choice:
    """For an export that has been ``checked``. ``runs`` are eager PyTorch's, then its own."""
    if settings.engine != AUTO:
        return Choice(ONNXRUNTIME, f"the settings name it, and {checked}", list(names))
    eagerly, exported = _best_times(runs)
    timed = (
        f"on {inputs}, onnxruntime took {exported * 1e3:.3g} ms and eager PyTorch "
        f"{eagerly * 1e3:.3g} ms"
    )
    if exported < eagerly:
        return Choice(ONNXRUNTIME, f"it is faster: {timed}; {checked}", list(names))
    return Choice(EAGER, f"it is faster: {timed}")


def _check_exportable(eager: Eager, specs: Sequence[TensorSpec]) -> None:
    if eager.stateful:
        raise UnsupportedError("it keeps state between calls, which an ONNX file cannot")
    for spec in specs:
        if spec.optional:
            raise UnsupportedError(f"its input {spec.name!r} is optional")
        if spec.unknown_rank or not spec.dtype:
            raise UnsupportedError(
                f"its file has no type or shape for {spec.name!r}; give that input's dtype and "
                "shape in the settings"
            )


def _eager_runs(
    eager: Eager, specs: Sequence[TensorSpec], shapes: Shapes
) -> list[tuple[Arrays, Arrays]]:
    """Inputs of these shapes that it takes, with its outputs. NaNs would agree with anything."""
    runs = []
    for low in (0.1, -1.0):  # Masks of ones and positive numbers, and then mixed ones.
        inputs = list(random_inputs(specs, shapes, low).values())
        with suppress(Exception):
            outputs = _run(eager, inputs)
            if not any(each.dtype.kind == "f" and np.isnan(each).any() for each in outputs):
                runs.append((inputs, outputs))
    return runs


def _difference(
    session: Servable, names: Sequence[str], tolerance: float, inputs: Arrays, wanted: Arrays
) -> float:
    where = f"on inputs of {_listed(inputs)}"
    with failing_as(ConversionDivergedError, f"{where}, the exported model failed"):
        got = _run(session, inputs)
    if [each.dtype for each in got] != [each.dtype for each in wanted]:
        raise ConversionDivergedError(f"{where}, the exported model has other outputs or types")
    worst = 0.0
    for name, truth, result in zip(names, wanted, got, strict=True):
        worst = max(worst, compare(name, [truth], [result]).difference)
        if worst > tolerance:
            raise ConversionDivergedError(
                f"{where}, the exported model's {name!r} differs from eager PyTorch's by "
                f"{worst:.3g} of its largest value, past the tolerance {tolerance:g}"
            )
    return worst


def _best_times(runs: Sequence[Callable[[], object]]) -> list[float]:
    """They take turns, and only the best run counts, since other processes may be at work."""
    best, stop_at = [math.inf] * len(runs), time.monotonic() + _TIMING_SECONDS
    for done in range(_MOST_ROUNDS):
        if done >= _FEWEST_ROUNDS and time.monotonic() > stop_at:
            break
        for at, timed in enumerate(runs):
            started = time.perf_counter()
            timed()
            best[at] = min(best[at], time.perf_counter() - started)
    return best


def _run(model: Servable, inputs: Arrays) -> Arrays:
    """On copies, since a model may write to its inputs and reuse its outputs."""
    return [np.array(each) for each in model.infer([each.copy() for each in inputs])]


def _listed(inputs: Arrays) -> str:
    return ", ".join(str(list(each.shape)) for each in inputs)
