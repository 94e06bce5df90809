"""Checks that a model's rows are independent, so that requests may be joined along the first axis.

A few random requests run alone, and then together in several orders. Each must get what it got
alone, to within the rounding of other kernels, and the same whatever its neighbours hold.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import TypeAlias

import numpy as np

from outboard.v1.publish_pb2 import ModelSettings
from outboard.v1.tensor_pb2 import DATA_TYPE_STRING, TensorSpec
from outboard.wire import tensors
from outboard.wire.tensors import Array
from outboard_workers.core.runtime.sample_inputs import candidate_shapes, total_elements
from outboard_workers.core.runtime.servable import Servable

Arrays: TypeAlias = list[Array]

#: The largest value in each request. None is negative, which not every model can take.
_SCALES = (1, 1, 30, 0)
#: Relative to the output's largest value: for the same place in a batch, and against a run alone.
_SAME_KERNELS, _OTHER_KERNELS = 1e-5, 1e-3
_HALF_PRECISION = 2e-2


def why_not_batched(model: Servable, specs: Sequence[TensorSpec], settings: ModelSettings) -> str:
    """Empty if requests may be joined."""
    if not (trials := _run_alone(model, [spec for spec in specs if not spec.optional], settings)):
        return (
            "the model ran on no random inputs, so its rows could not be checked; give each "
            "input's dtype and warm_up_shape"
        )
    rows = len(trials[0][0][0])
    count = max(2, min(len(trials), settings.max_batch_size // rows))
    seen: dict[tuple[int, int], Arrays] = {}
    for start, stride in np.ndindex(len(trials), 2):
        picks = [(start + (stride + 1) * at) % len(trials) for at in range(count)]
        try:
            results = _run(
                model,
                list(map(np.concatenate, zip(*(trials[pick][0] for pick in picks), strict=True))),
            )
        except Exception as error:
            return f"the model fails on {rows * count} rows that it takes {rows} at a time: {error}"
        for spec, result in zip(model.outputs, results, strict=True):
            if result.shape[:1] != (rows * count,):
                return f"output {spec.name!r} does not have a row for each row of the inputs"
        for at, pick in enumerate(picks):
            own = [result[at * rows : (at + 1) * rows] for result in results]
            before = seen.setdefault((at, pick), own)
            compared = zip(model.outputs, own, before, trials[pick][1], trials[0][1], strict=False)
            for spec, got, earlier, alone, usual in compared:
                if not (
                    _agree(got, earlier, usual, _SAME_KERNELS)
                    and _agree(got, alone, usual, _OTHER_KERNELS)
                ):
                    return f"a row of output {spec.name!r} depends on the other rows, or on chance"
    return ""


def _run_alone(
    model: Servable, specs: Sequence[TensorSpec], settings: ModelSettings
) -> list[tuple[Arrays, Arrays]]:
    """Requests of one shape, each with its outputs."""
    if not (specs and all(spec.dtype for spec in specs)):
        return []
    given = {name: each.warm_up_shape for name, each in settings.inputs.items()}
    sized = [TensorSpec(shape=[-1, *(given.get(s.name) or s.shape)[1:]]) for s in specs]
    random, on_cpu = np.random.default_rng(0), settings.device.lower() in ("", "cpu")
    for rows in (1, 2):
        *larger, smallest = candidate_shapes(sized, rows)
        # An axis of one element hides too much, so it comes last.
        for shapes in (*sorted(larger, key=total_elements), smallest):
            trials = []
            for scale in _SCALES:
                inputs = [
                    _draw(random, spec, shape, scale, on_cpu)
                    for spec, shape in zip(specs, shapes, strict=True)
                ]
                with suppress(Exception):
                    trials.append((inputs, _run(model, inputs)))
            if len(trials) > 1:
                return trials
    return []


def _draw(
    random: np.random.Generator, spec: TensorSpec, shape: Sequence[int], scale: int, on_cpu: bool
) -> Array:
    if spec.dtype == DATA_TYPE_STRING:
        return random.integers(0, 1000 * scale + 1, shape).astype("S").astype(object)
    dtype = tensors.numpy_dtype(spec.dtype)
    if dtype.kind not in "iub":
        return random.uniform(0, scale, shape).astype(dtype)
    # Bytes are pixels. Other integers may be indices, and a GPU does not survive a wrong one.
    most = 127 if dtype.name.endswith("int8") else min(scale, 7 if on_cpu else 1)
    return random.integers(0, most + 1 if scale else 1, shape).astype(dtype)


def _run(model: Servable, inputs: Arrays) -> Arrays:
    """On copies, since a model may write to its inputs and reuse its outputs."""
    return [np.array(each) for each in model.infer([each.copy() for each in inputs])]


def _agree(got: Array, want: Array, usual: Array, tolerance: float) -> bool:
    if got.shape != want.shape:
        return False
    if "float" not in got.dtype.name:
        # Rounding can tip an argmax or a quantized value, here and there in a large output.
        return not got.size or bool(np.mean(got != want) <= 10 * tolerance)
    if got.dtype.itemsize < 4:
        tolerance = max(tolerance, _HALF_PRECISION)
    got, want, usual = (each.astype(np.float64) for each in (got, want, usual))
    largest = max(np.abs(each[np.isfinite(each)]).max(initial=0) for each in (want, usual))
    return bool(np.allclose(got, want, rtol=0, atol=tolerance * largest, equal_nan=True))
