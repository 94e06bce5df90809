"""Folds BatchNorm, Scale and Bias layers into the layers that feed them."""

from dataclasses import dataclass, field, replace

import numpy as np

from outboard.caffe.v1.schema_pb2 import LayerParameter
from outboard.errors import InvalidArgumentError
from outboard.wire.tensors import Array
from outboard_workers.caffe.layers.base import Affine, LayerType
from outboard_workers.caffe.messages.blobs import Blob
from outboard_workers.caffe.messages.problems import Severity
from outboard_workers.caffe.model.net import Net
from outboard_workers.caffe.model.nodes import Layer, Version
from outboard_workers.caffe.model.writer import flattened, weights_of


@dataclass(frozen=True)
class Outcome:
    layer: str
    #: The layer that took it in, if one did.
    into: str = ""
    #: Why none did.
    reason: str = ""


@dataclass
class _Host:
    layer: Layer
    arrays: list[Array]
    guests: list[Layer] = field(default_factory=list)


def fold(net: Net) -> tuple[Net, list[Outcome]]:
    """The result has the layers of this net's state alone, and computes the same."""
    candidates = [layer for layer in net.layers if layer.reads and _is_affine(layer.behaviour)]
    if any(layer.params for layer in candidates) and not net.source.weights:
        raise InvalidArgumentError("the net has no weights to fold; load a .caffemodel")
    #: By the blob that each would produce, with its guests so far.
    hosts: dict[Version, _Host] = {}
    outcomes = []
    for layer in candidates:
        bottom = layer.reads[0]
        host = hosts.get(bottom) or _Host(bottom.producer, bottom.producer.arrays or [])
        with np.errstate(all="ignore"):
            arrays = _absorb(host, layer)
        if isinstance(arrays, str):
            outcomes.append(Outcome(layer.name, reason=arrays))
            continue
        hosts.pop(bottom, None)
        hosts[layer.writes[0]] = _Host(host.layer, arrays, [*host.guests, layer])
        outcomes.append(Outcome(layer.name, into=host.layer.name))
    return _rebuild(net, list(hosts.values())), outcomes


def _is_affine(behaviour: LayerType) -> bool:
    return type(behaviour).as_affine is not LayerType.as_affine


def _absorb(host: _Host, guest: Layer) -> list[Array] | str:
    """The host's blobs with the guest in them, or why that would not be sound."""
    bottom, name = guest.reads[0], repr(host.layer.name)
    for layer in (guest, host.layer):
        if blockers := [p for p in layer.problems if p.severity > Severity.WARNING]:
            return f"layer {layer.name!r} is not understood: {blockers[0].message}"
    if bottom.shape is None or guest.arrays is None:
        return "the shape of its bottom is unknown"
    affine = guest.behaviour.as_affine(guest.arrays, bottom.shape)
    if not isinstance(affine, Affine):
        return str(affine)
    arrays = host.layer.behaviour.absorb(host.arrays, affine, bottom.shape)
    if isinstance(arrays, str):
        return f"it follows {name}, which {arrays}"
    if others := [reader.name for reader in bottom.readers if reader is not guest]:
        return f"layer {others[0]!r} also reads {bottom.blob!r}"
    if any(bottom.producer.definition.loss_weight) or any(guest.definition.loss_weight):
        return "a loss_weight counts one of its blobs"
    if len(host.layer.writes) > 1:
        return f"{name} applies its weights to several bottoms"
    if any(param.is_shared for param in host.layer.params):
        return f"{name} shares its weights with another layer"
    if not all(np.isfinite(array.astype(np.float32)).all() for array in arrays):
        return "the folded weights would not be finite"
    return arrays


def _rebuild(net: Net, hosts: list[_Host]) -> Net:
    by_layer = {host.layer: host for host in hosts}
    gone = {guest for host in hosts for guest in host.guests}
    kept = [layer for layer in net.layers if layer not in gone]
    definition, weights = flattened(net, kept), weights_of(kept)
    for layer, written in zip(kept, definition.layer, strict=True):
        if host := by_layer.get(layer):
            _take_over(written, host)
            weights[layer.name] = [Blob.of(array) for array in host.arrays]
    source = replace(net.source, definition=definition, weights=weights, weights_file=None)
    return Net(replace(source, lines=(), problems=()), net.state, net.input_shapes)


def _take_over(written: LayerParameter, host: _Host) -> None:
    written.top[0] = host.guests[-1].definition.top[0]
    settings = getattr(written, host.layer.behaviour.settings_field)
    if not settings.bias_term:
        settings.bias_term = True
