"""Puts stored weights into a net's layers."""

import math
from collections.abc import Mapping, Sequence

from outboard_workers.caffe.layers import fillers
from outboard_workers.caffe.messages.blobs import Blob
from outboard_workers.caffe.messages.problems import Severity
from outboard_workers.caffe.model.nodes import Layer, Param

#: No file holds these numbers, so a few lines could otherwise ask for any amount of memory.
MAX_FILLED = 1 << 27  # Limit: Numbers from fillers, for layers that the weights lack (UNSUPPORTED)
FILLED = "the weights lack it, so it keeps its fillers' numbers"


def load_weights(
    layers: Sequence[Layer], named: Mapping[str, Layer], weights: Mapping[str, Sequence[Blob]]
) -> None:
    """As in Caffe, layers match by name, and those that only the weights have are ignored."""
    for name, stored in weights.items():
        if name in named:
            _load(named[name], stored)
    room = MAX_FILLED
    for layer in layers if weights else ():
        if layer.arrays is None and not layer.problems:
            room -= _fill(layer, room)


def _load(layer: Layer, stored: Sequence[Blob]) -> None:
    if not layer.shapes:
        layer.params = [Param(f"{layer.name}.{i}", blob.shape) for i, blob in enumerate(stored)]
    if len(stored) != len(layer.params):
        layer.refuse(f"it takes {len(layer.params)} blobs, and the weights have {len(stored)}")
        return
    for index, (blob, shape) in enumerate(zip(stored, layer.param_shapes, strict=True)):
        if blob.flaw:
            layer.report(Severity.ERROR, f"its blob {index} {blob.flaw}")
        elif layer.shapes and not blob.fits(shape):
            layer.refuse(
                f"its blob {index} has shape {list(blob.shape)} in the weights and "
                f"{list(shape)} in the net"
            )
        else:
            layer.params[index].values = blob.values


def _fill(layer: Layer, room: int) -> int:
    """Caffe leaves a layer that the weights lack as its fillers made it, and says nothing.

    Returns how many numbers it made.
    """
    pairs = zip(layer.params, layer.behaviour.fillers(), strict=False)
    unset = {param: filler for param, filler in pairs if param.values is None}
    if (count := sum(math.prod(param.shape) for param in unset)) > room:
        note = f"the weights lack it, and fillers make at most {MAX_FILLED} numbers in a net"
        layer.report(Severity.BLOCKER, note)
        return 0
    made = {param: fillers.fill(filler, param.shape) for param, filler in unset.items()}
    if any(values is None for values in made.values()):
        layer.report(Severity.BLOCKER, "the weights lack it, and its filler is random")
        return 0
    for param, values in made.items():
        param.values = values
    layer.report(Severity.WARNING, FILLED)
    return count
