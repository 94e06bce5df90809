"""The fillers that involve no chance, which give a blob that the weights lack its numbers."""

import math

import numpy as np

from outboard.caffe.v1.schema_pb2 import FillerParameter
from outboard.wire.tensors import Array

KNOWN = ("bilinear", "constant", "gaussian", "msra", "positive_unitball", "uniform", "xavier")


def fill(filler: FillerParameter, shape: tuple[int, ...]) -> Array | None:
    """A read-only array, or None for a filler that is random."""
    if filler.type == "constant":
        return np.broadcast_to(np.float32(filler.value), shape)
    if filler.type == "bilinear" and len(shape) == 4 and shape[2] == shape[3]:
        factor = math.ceil(shape[3] / 2)
        centre = (2 * factor - 1 - factor % 2) / (2 * factor)
        ramp = 1 - np.abs(np.arange(shape[3]) / factor - centre)
        return np.broadcast_to(np.outer(ramp, ramp).astype(np.float32), shape)
    return None
