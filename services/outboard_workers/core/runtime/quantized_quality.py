"""Judges a quantized model, which is meant to differ from its source, by its answers."""

import math
from collections.abc import Sequence

from outboard.v1.tensor_pb2 import TensorSpec
from outboard.v1.verification_pb2 import OutputDifference
from outboard.wire.tensors import Array
from outboard_workers.core.runtime.agreement import FLOOR, Values

#: One sample in this many is kept from calibration.
_HELD_OUT = 5
#: Below these an output is plainly broken, and below these it gets a warning.
_BROKEN_COSINE, _BROKEN_TOP_CLASS = 0.8, 0.5
_SUSPECT_COSINE, _SUSPECT_TOP_CLASS = 0.97, 0.9
#: Fewer examples than this say too little about the top class to refuse a model.
_FEWEST_EXAMPLES = 4


def hold_out(
    samples: Sequence[Values], inputs: Sequence[TensorSpec]
) -> tuple[list[Values], list[Values]]:
    """The samples to calibrate on, and those to measure on. A lone example leaves none for that."""
    if len(samples) == 1:
        return _split_batch(samples[0], inputs)
    # Spread over all of them, since samples often come sorted by class.
    held = range(len(samples) - 1, 0, -_HELD_OUT)[::-1]
    kept = [sample for index, sample in enumerate(samples) if index not in held]
    return kept, [samples[index] for index in held]


def breakage(output: OutputDifference, examples: int) -> str:
    """What is plainly wrong with an output that was measured on so many examples, if anything."""
    if output.mismatch:
        return output.mismatch
    if math.isinf(output.max_absolute):
        return "has a NaN or an infinity that the source's lacks, or lacks one that it has"
    if output.max_absolute < FLOOR and output.difference == output.max_absolute / FLOOR:
        return ""  # It is near zero throughout, as a detector's scores are for an empty scene.
    # Less one standard error, so that a few unlucky examples refuse no good model.
    least = _BROKEN_TOP_CLASS - 0.5 / math.sqrt(examples) if examples >= _FEWEST_EXAMPLES else 0
    return _shortfall(output, _BROKEN_COSINE, least)


def doubt(output: OutputDifference) -> str:
    """What an output's owner should look into, if anything."""
    if not output.HasField("cosine") and output.relative > _error_at(_SUSPECT_COSINE):
        return _off_by(output)
    return _shortfall(output, _SUSPECT_COSINE, _SUSPECT_TOP_CLASS)


def lost_labels(wanted: Sequence[Array], got: Sequence[Array]) -> str:
    """For an output of labels, which are wrong however near their numbers are."""
    if wanted[0].dtype.kind not in "iu" or wanted[0].itemsize <= 2:
        return ""
    kept = sum(int((a == b).sum()) for a, b in zip(wanted, got, strict=True))
    if kept >= _BROKEN_TOP_CLASS * (count := sum(each.size for each in wanted)):
        return ""
    return f"keeps {kept / count:.0%} of the source's integers"


def _shortfall(output: OutputDifference, cosine: float, top_class: float) -> str:
    if not output.HasField("cosine"):  # The distance between two labels means nothing.
        return ""
    if output.HasField("top_class") and output.top_class < top_class:
        return f"keeps the source's top class on {output.top_class:.0%} of the examples"
    if output.cosine < cosine:
        return f"has a cosine similarity of {output.cosine:.3f} to the source's"
    return _off_by(output) if output.relative > _error_at(cosine) else ""  # The scale is wrong.


def _error_at(cosine: float) -> float:
    """The relative distance between two vectors of one length, at this cosine."""
    return math.sqrt(2 - 2 * cosine)


def _off_by(output: OutputDifference) -> str:
    return f"differs from the source's by {output.relative:.0%} of its norm"


def _split_batch(sample: Values, inputs: Sequence[TensorSpec]) -> tuple[list[Values], list[Values]]:
    batched = all(spec.shape and spec.shape[0] < 0 for spec in inputs)
    sizes = {len(array) for array in sample.values()} if batched else set()
    if len(sizes) != 1 or (size := sizes.pop()) < 2:
        return [sample], []
    cut = size - max(size // _HELD_OUT, 1)
    return [{n: a[:cut] for n, a in sample.items()}], [{n: a[cut:] for n, a in sample.items()}]
