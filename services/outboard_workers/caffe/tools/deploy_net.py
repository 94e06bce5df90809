"""Derives a deploy net from a training net."""

from dataclasses import replace

from outboard.caffe.v1.schema_pb2 import TEST, LayerParameter, NetState
from outboard.errors import InvalidArgumentError
from outboard_workers.caffe.layers.base import Shape
from outboard_workers.caffe.layers.losses import Loss
from outboard_workers.caffe.layers.normalization import BatchNorm
from outboard_workers.caffe.layers.onnx_builder import Names
from outboard_workers.caffe.layers.sources import Data
from outboard_workers.caffe.messages.prototxt import value_text
from outboard_workers.caffe.model.net import Net
from outboard_workers.caffe.model.nodes import Layer, Version
from outboard_workers.caffe.model.writer import declare, flattened


def derive_deploy(net: Net) -> tuple[Net, list[str]]:
    """The layers that the predictions depend on, between an Input layer and the activations that
    the losses applied. Also returns what was changed, in sentences.
    """
    losses = {e: e.behaviour for e in net.layers if isinstance(e.behaviour, Loss)}
    predictions = [v for layer, loss in losses.items() for v in layer.reads[: loss.predictions]]
    others = (net.blobs[name] for name in net.outputs)
    measures = _following_losses(net)
    predictions += [v for v in others if not (v.is_input or v in measures)]
    steps, inputs = net.upstream(predictions)
    kept = net.layers_among(steps)
    if not kept:
        raise InvalidArgumentError("the net computes no predictions, so there is nothing to deploy")

    notes: list[str] = []
    definition = flattened(net, kept)
    for layer, written in zip(kept, definition.layer, strict=True):
        _strip_training(layer, written, notes)
    layer_names, blob_names = Names(layer.name for layer in kept), Names(net.blobs)
    for version in reversed(inputs):
        declared = LayerParameter(
            name=layer_names.fresh(version.blob), type="Input", top=[version.blob]
        )
        declare(declared, [_shape(version, notes)])
        definition.layer.insert(0, declared)
    for layer, loss in losses.items():
        if loss.activation:
            top = blob_names.fresh("prob")
            added = definition.layer.add(name=layer_names.fresh(top), type=loss.activation)
            added.bottom.append(layer.definition.bottom[0])
            added.top.append(top)
            if loss.settings is not None and loss.settings.HasField("axis"):
                added.softmax_param.axis = loss.settings.axis
            notes.append(f"{layer.name!r} became the {loss.activation} layer {added.name!r}")
        else:
            notes.append(f"{layer.name!r} ({layer.definition.type}) was dropped")

    names = {layer.name for layer in kept}
    weights = {name: blobs for name, blobs in net.source.weights.items() if name in names}
    source = replace(net.source, definition=definition, weights=weights, weights_file=None)
    return Net(replace(source, lines=(), problems=()), NetState(phase=TEST), {}), notes


def _following_losses(net: Net) -> set[Version]:
    found: set[Version] = set()
    for step in net.steps:
        is_loss = isinstance(step.behaviour, Loss) or any(step.definition.loss_weight)
        if is_loss or not found.isdisjoint(step.reads):
            found.update(version for version in step.writes if not version.is_input)
    return found


def _strip_training(layer: Layer, written: LayerParameter, notes: list[str]) -> None:
    for name in ("loss_weight", "propagate_down", "phase"):
        written.ClearField(name)
    if not any(spec.name for spec in written.param):  # A name shares a blob.
        written.ClearField("param")
    settings = written.batch_norm_param
    explicit = isinstance(layer.behaviour, BatchNorm) and settings.HasField("use_global_stats")
    if explicit and not settings.use_global_stats:
        settings.use_global_stats = True
        notes.append(f"{layer.name!r} now uses its stored statistics")


def _shape(version: Version, notes: list[str]) -> Shape:
    source, name, shape = version.producer, repr(version.blob), version.shape
    is_image = version is source.writes[0]
    if shape is None and is_image and isinstance(source.behaviour, Data):
        shape = source.behaviour.one_image()
        notes.append(
            f"input {name} is taken to be {list(shape or ())}; give its shape if it is not"
        )
    if shape is None:
        raise InvalidArgumentError(
            f"the shape of {name} is in the data set, and not in the net; give it as an input shape"
        )
    if is_image and source.definition.HasField("transform_param"):
        field = LayerParameter.DESCRIPTOR.fields_by_name["transform_param"]
        transform = value_text(field, source.definition.transform_param)
        notes.append(f"the caller must now prepare {name} as its data layer did: {transform}")
    return shape
