"""Filter banks for audio."""

import numpy as np
from onnx import helper

from outboard_workers.interchange.decompositions.symbols import INT64, Symbol, decomposes

_FLOAT = np.dtype(np.float32)


@decomposes("MelWeightMatrix", ranks=(0,) * 5)
def mel_weights(
    bands: Symbol, length: Symbol, rate: Symbol, low: Symbol, high: Symbol, *, output_datatype: int
) -> Symbol:
    """A column for each band: a triangle over the bins, from the band before to the one after."""
    count, size = bands.reshaped().cast(INT64), length.reshaped().cast(INT64)
    first, last = ((hertz.reshaped().cast(_FLOAT) / 700 + 1).apply("Log") for hertz in (low, high))

    def edge(step: int) -> Symbol:
        share = (count.counting(count, 1, 2) + step).cast(_FLOAT) / (count + 2).cast(_FLOAT)
        hertz = ((first + share * (last - first)).apply("Exp") - 1) * 700
        return ((size + 1).cast(_FLOAT) * hertz / rate.cast(_FLOAT)).apply("Floor")

    left, centre, right = map(edge, range(3))
    bins = size.counting(size / 2 + 1, 0, 2).cast(_FLOAT)
    slope = (centre - left).where(bins < centre, right - centre).at_least(1)
    weights = (1 - abs(bins - centre) / slope).at_least(0)
    return weights.cast(helper.tensor_dtype_to_np_dtype(output_datatype))
