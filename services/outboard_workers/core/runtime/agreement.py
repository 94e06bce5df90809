"""Measures how far two models' outputs agree, and says how much agreement to ask for."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from outboard.errors import ExecutionError
from outboard.v1.verification_pb2 import OutputDifference
from outboard.wire.tensors import Array

#: One call's inputs or outputs, by name.
Values: TypeAlias = Mapping[str, Array]

#: The largest difference that rounding explains in a float32 model.
TOLERANCE = 1e-4
#: The same for narrower types: about ten of their steps.
_TOLERANCES = {"float16": 1e-2, "bfloat16": 8e-2}
#: A smaller output is measured against this. Near zero, errors stop shrinking with the value:
#: onnxruntime's sigmoid is off by 1e-7, however small its result.
FLOOR = 1e-2
#: A sample whose output is under this share of the largest one's has no direction worth measuring.
_NEGLIGIBLE = 0.05
#: Masks put values from here down in place of scores. They are this many times any real score.
_MASKED, _MASK_MARGIN = -1e4, 10


def tolerance_for(types: Iterable[str]) -> float:
    """For a model that rounds its values to these types, by their NumPy names."""
    return max((_TOLERANCES.get(name, TOLERANCE) for name in types), default=TOLERANCE)


def compare_outputs(wanted: Sequence[Values], got: Sequence[Values]) -> list[OutputDifference]:
    """Each of the source's outputs, over one call or more."""
    return [
        compare(name, [each[name] for each in wanted], [each[name] for each in got])
        if all(name in each for each in got)
        else _incomparable(name, "is missing")
        for name in wanted[0]
    ]


def compare(name: str, wanted: Sequence[Array], got: Sequence[Array]) -> OutputDifference:
    """One output, over one call or more. Dequantize a quantized one first."""
    wanted, got = [*map(np.asarray, wanted)], [*map(np.asarray, got)]
    for truth, result in zip(wanted, got, strict=True):
        if _described(truth) != _described(result):
            return _incomparable(
                name, f"is {_described(result)}, and the source's is {_described(truth)}"
            )
    truth, result = (np.concatenate([each.ravel() for each in side]) for side in (wanted, got))
    with np.errstate(all="ignore"):
        gaps = _gaps(truth, result)
        magnitudes = np.ones(truth.size) if _is_text(truth) else _magnitudes(truth, gaps)
        largest = gaps.max(initial=0)
        output = OutputDifference(
            name=name,
            difference=largest / magnitudes.max(initial=FLOOR),
            max_absolute=largest,
            mean_absolute=gaps.sum() / max(gaps.size, 1),
            relative=_share(float(np.linalg.norm(gaps)), float(np.linalg.norm(magnitudes))),
        )
        if is_float(truth.dtype) and truth.size:
            _add_similarity(output, wanted, got)
        elif truth.dtype.kind in "iu" and truth.itemsize > 2 and largest:
            # An index or an id that is off by one is wrong, however large it is.
            output.difference = max(output.difference, np.count_nonzero(gaps) / gaps.size)
    return output


def rounding_noise(
    model: Callable[[Values], Values], inputs: Values, name: str, tolerance: float
) -> float:
    """How far an output moves when the model's inputs move by a few roundings.

    A long chain of layers magnifies that, and a near tie turns it into another choice. No
    conversion can agree with the model more closely.
    """
    random, noise = np.random.default_rng(0), 0.0
    step = tolerance / (100 if tolerance <= TOLERANCE else 10)

    def moved(array: Array) -> Array:
        factors = random.uniform(1 - step, 1 + step, array.shape)
        return np.asarray(array * factors).astype(array.dtype) if is_float(array.dtype) else array

    try:
        usual = model(inputs)[name]
        if compare(name, [usual], [model(inputs)[name]]).difference > tolerance:
            return 0  # It is random or keeps state, which is no rounding.
        for _ in range(3):
            other = model({key: moved(array) for key, array in inputs.items()})[name]
            noise = max(noise, compare(name, [usual], [other]).difference)
    except ExecutionError:
        return 0
    return noise if math.isfinite(noise) else 0


def is_float(dtype: np.dtype[np.generic]) -> bool:
    """NumPy's own test leaves out bfloat16 and float8."""
    return "float" in dtype.name


def class_scores(array: Array) -> Array | None:
    """As a row for each example, if the array has the shape of a classifier's output."""
    long_axes = [size for size in array.shape[1:] if size != 1]
    is_scores = is_float(array.dtype) and array.size and len(long_axes) == 1
    return array.reshape(len(array), -1) if is_scores else None


def _magnitudes(truth: Array, gaps: Array) -> Array:
    """Without a mask's fill, if both sides have it: beside -1e9, any error would look small."""
    magnitudes = np.abs(values := _finite(truth))
    if is_float(truth.dtype) and (masked := values <= _MASKED).any() and not gaps[masked].any():
        scores = np.where(masked, 0, magnitudes)
        if scores.max() * _MASK_MARGIN < magnitudes[masked].min():
            return scores
    return magnitudes


def _add_similarity(
    output: OutputDifference, wanted: Sequence[Array], got: Sequence[Array]
) -> None:
    pairs = [(_finite(a).ravel(), _finite(b).ravel()) for a, b in zip(wanted, got, strict=True)]
    dots, ours, theirs = np.array([(a @ b, a @ a, b @ b) for a, b in pairs]).T
    output.cosine = _cosine(dots.sum(), ours.sum(), theirs.sum())
    telling = ours >= _NEGLIGIBLE**2 * ours.max()
    output.min_cosine = min(map(_cosine, dots[telling], ours[telling], theirs[telling]))
    agreed = []
    for truth, result in zip(map(class_scores, wanted), map(class_scores, got), strict=True):
        if truth is None or result is None:
            return
        chosen = np.take_along_axis(truth, result.argmax(1)[:, None], 1)[:, 0]
        agreed += list(chosen == truth.max(1))  # Either side of a tie is right.
    output.top_class = float(np.mean(agreed))


def _cosine(dot: float, first_squared: float, second_squared: float) -> float:
    if not (first_squared and second_squared):
        return float(first_squared == second_squared)
    return float(np.clip(dot / math.sqrt(first_squared) / math.sqrt(second_squared), -1, 1))


def _gaps(truth: Array, result: Array) -> Array:
    """A NaN or an infinity equals itself, and is infinitely far from anything else."""
    if _is_text(truth):
        return np.asarray(truth != result, np.float64)
    if truth.dtype.kind in "iu":  # Neighbouring 64-bit integers can be the same float.
        return np.asarray(np.maximum(np.abs(_wide(truth) - _wide(result)), truth != result))
    truth, result = _wide(truth), _wide(result)
    agree = (truth == result) | (np.isnan(truth) & np.isnan(result))
    gaps = np.where(agree, 0, np.abs(truth - result))
    gaps[np.isnan(gaps)] = np.inf
    return gaps


def _incomparable(name: str, mismatch: str) -> OutputDifference:
    far = math.inf
    return OutputDifference(
        name=name,
        mismatch=mismatch,
        difference=far,
        max_absolute=far,
        mean_absolute=far,
        relative=far,
    )


def _described(array: Array) -> str:
    return f"{'string' if _is_text(array) else array.dtype.name}{list(array.shape)}"


def _is_text(array: Array) -> bool:
    return array.dtype.kind in "OSU"


def _wide(array: Array) -> Array:
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def _finite(array: Array) -> Array:
    return np.nan_to_num(_wide(array), copy=False, posinf=0, neginf=0)


def _share(part: float, whole: float) -> float:
    return part / whole if whole else math.inf if part else 0.0
