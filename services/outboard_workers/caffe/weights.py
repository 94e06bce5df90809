"""Matches the blobs of a .caffemodel to a net's layers."""

import math

import numpy as np

from outboard.caffe.v1.schema_pb2 import BlobProto, NetParameter
from outboard.errors import InvalidModelError
from outboard.wire.tensors import Array
from outboard_workers.caffe.layers import Shape
from outboard_workers.caffe.net import Layer, Net

_LEGACY_DIMS = ("num", "channels", "height", "width")


def attach(net: Net, weights: NetParameter) -> None:
    """As in Caffe, layers match by name, and those that only the weights have are ignored."""
    stored = {layer.name: layer.blobs for layer in weights.layer if layer.blobs}
    for layer in net.layers:
        if blobs := stored.get(layer.definition.name):
            expected = layer.param_shapes
            if expected is not None and len(expected) != len(blobs):
                raise InvalidModelError(
                    f"layer {layer.definition.name!r} takes {len(expected)} blobs, and the "
                    f"weights have {len(blobs)}"
                )
            layer.params = [_array(layer, index, blob) for index, blob in enumerate(blobs)]


def _array(layer: Layer, index: int, blob: BlobProto) -> Array:
    legacy = any(blob.HasField(name) for name in _LEGACY_DIMS)  # type: ignore[arg-type]
    stored: Shape = tuple((getattr(blob, n) for n in _LEGACY_DIMS) if legacy else blob.shape.dim)
    shape = stored if layer.param_shapes is None else layer.param_shapes[index]
    where = f"blob {index} of layer {layer.definition.name!r}"
    # Old files give every blob four dimensions.
    if stored != ((1,) * (4 - len(shape)) + shape if legacy else shape):
        raise InvalidModelError(
            f"{where} has shape {list(stored)} in the weights and {list(shape)} in the net"
        )
    values = np.array(blob.double_data or blob.data, np.float32)
    if values.size != math.prod(shape) or min(shape, default=0) < 0:
        raise InvalidModelError(f"{where} has shape {list(shape)} and {values.size} values")
    return values.reshape(shape)
