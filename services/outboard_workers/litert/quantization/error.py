"""The measure of error that the search makes small, and how small by default."""

import math
from collections.abc import Sequence

import numpy as np

from outboard.wire.tensors import Array
from outboard_workers.core.runtime.agreement import Values, class_scores, is_float

#: Scores under this are too small to decide anything, so their errors count for less.
_NEGLIGIBLE = 1e-3
#: The bounds of the default goal. A detector keeps about 19 boxes in 20 at the upper one.
_STRICTEST, _LOOSEST = 0.02, 0.055
#: Probabilities move most where the call is close, so their error already weighs that.
_FOR_PROBABILITIES = 0.04
#: An error of this share of the top class's lead, in a close call, seldom changes the answer.
_SHARE_OF_LEAD = 0.03


def default_goal(outputs: Sequence[Values]) -> float:
    """The error that keeps these answers. The closer a classifier's calls, the less that is."""
    return min((_goal([each[name] for each in outputs]) for name in outputs[0]), default=_LOOSEST)


def _goal(outputs: Sequence[Array]) -> float:
    batches = [each for each in map(class_scores, outputs) if each is not None]
    rows = [row for batch in batches for row in batch if np.isfinite(row).all()]
    if not rows:
        return _LOOSEST
    if all(row.min() >= 0 and abs(row.sum() - 1) < 0.01 for row in rows):
        return _FOR_PROBABILITIES
    leads = [np.ptp(np.sort(row)[-2:]) / max(np.sqrt(np.mean(row**2)), _NEGLIGIBLE) for row in rows]
    return float(np.clip(_SHARE_OF_LEAD * np.quantile(leads, 0.25), _STRICTEST, _LOOSEST))


def relative_error(wanted: Sequence[Values], got: Sequence[Values]) -> float:
    """The root mean square error of the worst output, as a share of its own.

    Each channel is also measured against its own size. A detector puts boxes in pixels beside
    scores under 1, and one sum over both would not notice if the scores were lost.
    """
    return max(
        (
            _error([each[name] for each in wanted], [each[name] for each in got])
            for name in wanted[0]
        ),
        default=0.0,
    )


def _error(wanted: Sequence[Array], got: Sequence[Array]) -> float:
    if [each.shape for each in wanted] != [each.shape for each in got]:
        return math.inf
    pairs = [(truth, result) for truth, result in zip(wanted, got, strict=True) if truth.size]
    if not pairs:
        return 0.0
    if not is_float(wanted[0].dtype):  # Labels: the share that changed.
        return float(np.mean([np.mean(truth != result) for truth, result in pairs]))
    shapes = {truth.shape for truth, _ in pairs}
    rank = min(map(len, shapes))
    # Any axis of one size may be the channels. None stands for the output as a whole.
    axes = [None, *(a for a in range(1, rank) if len({shape[a] for shape in shapes}) == 1)]
    sums = [np.zeros((2, 1 if axis is None else pairs[0][0].shape[axis])) for axis in axes]
    with np.errstate(all="ignore"):
        for truth, result in pairs:
            squares = _squares(truth, result)
            for axis, total in zip(axes, sums, strict=True):
                others = tuple(each + 1 for each in range(truth.ndim) if each != axis)
                total += squares.mean(others).reshape(2, -1) / len(pairs)
    if not np.isfinite(sums[0]).all():
        return math.inf
    power = float(sums[0][1, 0])
    if not power:
        return math.sqrt(sums[0][0, 0]) / _NEGLIGIBLE
    shares = (total / np.maximum(total[1], min(_NEGLIGIBLE**2, power)) for total in sums)
    return max(math.sqrt(errors.sum() / powers.sum()) for errors, powers in shares)


def _squares(truth: Array, result: Array) -> Array:
    """Of the errors, and of the true values. An infinity or a NaN that is kept counts as 0."""
    both = np.stack([result - truth, truth]).astype(np.float64)
    if not (finite := np.isfinite(truth)).all():
        kept = (truth == result) | (np.isnan(truth) & np.isnan(result))
        both = np.where(~finite & kept, 0, both)
    return np.asarray(np.square(both, out=both))
