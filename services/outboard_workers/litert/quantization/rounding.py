"""Chooses scales and zero points, and rounds constants to them."""

from dataclasses import dataclass

import numpy as np

from outboard.wire.tensors import Array
from outboard_workers.litert.formats.editable import Quantization, Tensor
from outboard_workers.litert.quantization.calibration import Range
from outboard_workers.litert.quantization.moments import Moments

#: Products of scales must stay normal numbers in float32.
_FINEST = 1e-12
#: Weights are symmetric, so -128 is never used.
_LARGEST_WEIGHT = 127


def for_range(span: Range, dtype: str, finest: float = 0) -> Quantization:
    """Zero is always exact. int16 is symmetric, as its kernels demand."""
    low, high = (min(span[0], 0), max(span[1], 0)) if any(span) else (-1, 1)
    if dtype == "int16":  # A tenth more, for values that the samples did not reach.
        return Quantization.of(max(1.1 * max(-low, high) / 32767, finest, _FINEST))
    scale = max((high - low) / 255, finest, _FINEST)
    return Quantization.of(scale, round(-128 - low / scale))


def for_fixed_range(span: Range, dtype: str) -> Quantization:
    scale = (span[1] - span[0]) / 256
    if dtype == "int16":
        return Quantization.of(1 / 32768)
    return Quantization.of(scale, round(-128 - span[0] / scale))


def rounded(constant: Tensor, dtype: str, quantization: Quantization) -> Tensor:
    limits = np.iinfo(dtype)
    stored = np.rint(constant.array.astype(np.float64) / quantization.scale)
    stored = np.clip(stored + quantization.zero_point, limits.min, limits.max)
    return Tensor.constant(constant.name, stored.astype(dtype), quantization)


def channel_scales(weights: Array, axis: int) -> Array:
    largest = np.abs(weights).max(tuple(each for each in range(weights.ndim) if each != axis))
    return np.asarray(np.maximum(largest / _LARGEST_WEIGHT, _FINEST), np.float32)


@dataclass(frozen=True)
class Weights:
    """int8 weights with a scale for each channel."""

    tensor: Tensor
    #: What their rounding adds to each channel of the result on average, for the bias to undo.
    drift: Array | float


def int8_weights(weights: Tensor, axis: int, scales: Array, moments: Moments | None) -> Weights:
    real = weights.array
    steps = scales.reshape([-1 if each == axis else 1 for each in range(real.ndim)])
    if moments and (correlations := moments.correlations()) is not None:
        stored = _round_together((real / steps).reshape(len(real), -1), correlations)
    else:
        stored = _round(real / steps)
    stored = stored.reshape(real.shape)
    tensor = Tensor.constant(weights.name, stored.astype(np.int8), Quantization.of(scales, 0, axis))
    return Weights(tensor, moments.drift(stored * steps - real) if moments else 0.0)


def _round(weights: Array) -> Array:
    return np.asarray(np.rint(weights).clip(-_LARGEST_WEIGHT, _LARGEST_WEIGHT))


def _round_together(filters: Array, correlations: Array) -> Array:
    """Each weight makes up for the errors of those rounded before it, as in GPTQ.

    With correlations L L', a filter's mean squared error is |L' e|^2. Working from the last place
    to the first, each choice brings one more term of that as near to zero as it can.
    """
    order = np.argsort(np.diag(correlations), kind="stable")
    lower = np.linalg.cholesky(correlations[np.ix_(order, order)])
    feedback = np.ascontiguousarray((lower / np.diag(lower)).T, np.float32)
    wanted = filters.T[order]
    stored, errors = np.empty_like(wanted), np.empty_like(wanted)
    for place in reversed(range(len(order))):
        stored[place] = _round(wanted[place] + feedback[place, place + 1 :] @ errors[place + 1 :])
        errors[place] = wanted[place] - stored[place]
    return np.asarray(stored[np.argsort(order)].T)
