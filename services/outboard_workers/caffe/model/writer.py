"""Turns a net back into a definition and a .caffemodel."""

from collections.abc import Iterable, Iterator, Sequence

from outboard.caffe.v1.schema_pb2 import LayerParameter, NetParameter
from outboard.wire import wire_format
from outboard.wire.tensors import Bytes
from outboard_workers.caffe.messages import blobs
from outboard_workers.caffe.messages.blobs import Blob
from outboard_workers.caffe.model.net import Net
from outboard_workers.caffe.model.nodes import Layer


def flattened(net: Net, layers: Sequence[Layer]) -> NetParameter:
    """A definition of these layers alone, with no rules left to apply."""
    definition = NetParameter()
    definition.CopyFrom(net.source.definition)
    definition.ClearField("state")
    definition.ClearField("layer")
    definition.layer.extend(layer.definition for layer in layers)
    for layer in definition.layer:
        layer.ClearField("include")
        layer.ClearField("exclude")
    return definition


def weights_of(layers: Iterable[Layer]) -> dict[str, Sequence[Blob]]:
    """What the layers compute with, which for shared blobs may not be what was stored."""
    weights: dict[str, Sequence[Blob]] = {}
    for layer in layers:
        if arrays := layer.arrays:
            weights.setdefault(layer.name, [Blob(array.shape, array.ravel()) for array in arrays])
    return weights


def definition_of(net: Net) -> NetParameter:
    """For every state, with the shapes that its Input layers were given."""
    definition = NetParameter()
    definition.CopyFrom(net.source.definition)
    for layer in definition.layer:
        shapes = [net.inputs[top].shape if top in net.inputs else None for top in layer.top]
        if layer.type == "Input" and None not in shapes and net.input_shapes.keys() & layer.top:
            declare(layer, shapes)
    return definition


def declare(layer: LayerParameter, shapes: Iterable[Sequence[int] | None]) -> None:
    layer.ClearField("input_param")
    for shape in shapes:
        layer.input_param.shape.add(dim=shape)


def caffemodel(net: Net) -> Iterator[Bytes]:
    """The file that the weights came from, if they are unchanged. Otherwise a new one, which
    describes its own layers, as Caffe's snapshots do.
    """
    if net.source.weights_file is not None:
        yield net.source.weights_file
        return
    weights = {**net.source.weights, **weights_of(net.layers)}
    definition = definition_of(net)
    layers = [layer.SerializePartialToString() for layer in definition.layer]
    names = [layer.name for layer in definition.layer]
    definition.ClearField("layer")
    yield definition.SerializePartialToString()
    for name, layer in zip(names, layers, strict=True):
        pieces: list[Bytes] = [layer]
        for blob in weights.get(name, ()):
            pieces += wire_format.delimited(LayerParameter.BLOBS_FIELD_NUMBER, blobs.encode(blob))
        yield from wire_format.delimited(NetParameter.LAYER_FIELD_NUMBER, pieces)
