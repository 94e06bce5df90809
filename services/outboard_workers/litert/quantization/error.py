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
#: An error of this share of the top class's lead, in a close call, seldom changes the answer.
_SHARE_OF_LEAD = 0.03


def default_goal(outputs: Sequence[Values]) -> float:
    """The error that keeps these answers. The closer a classifier's calls, the less that is."""
    goal = _LOOSEST
    for name in outputs[0]:
        leads = [lead for each in outputs for lead in _leads(each[name])]
        goal = min(goal, _SHARE_OF_LEAD * float(np.quantile(leads, 0.25))) if leads else goal
    return max(goal, _STRICTEST)


def _leads(output: Array) -> Sequence[float]:
    """For each example, how far its top class is ahead, over the scale of that score's error."""
    scores = class_scores(output)
    if scores is None or not np.isfinite(scores).all():
        return []
    # The errors of logits are spread over all classes, and those of probabilities fall on the top.
    are_probabilities = np.allclose(scores.sum(1), 1, atol=0.01) and scores.min() >= 0
    scales = np.linalg.norm(scores, axis=1) / (1 if are_probabilities else scores.shape[1] ** 0.5)
    second, first = np.sort(scores, 1)[:, -2:].T
    return list((first - second) / np.maximum(scales, _NEGLIGIBLE))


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
