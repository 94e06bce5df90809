"""Puts weights that were trained from a net's ONNX back into the net."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import safetensors

from outboard.caffe.v1.schema_pb2 import LayerParameter, NetParameter
from outboard.errors import InvalidArgumentError, InvalidCheckpointError
from outboard.wire.tensors import Array
from outboard_workers.caffe.layers.base import Shape
from outboard_workers.caffe.layers.convolution import Convolution, Deconvolution
from outboard_workers.caffe.layers.linear import InnerProduct
from outboard_workers.caffe.layers.normalization import BatchNorm
from outboard_workers.caffe.messages.blobs import Blob
from outboard_workers.caffe.messages.problems import Severity, summary
from outboard_workers.caffe.model import writer
from outboard_workers.caffe.model.net import Net
from outboard_workers.caffe.model.nodes import Layer, Param
from outboard_workers.core.common.inputs import listing
from outboard_workers.core.runtime.operations import failing_as

#: A checkpoint of the PyTorch worker keeps its optimizer's state under such names.
_CHECKPOINT_STATE = "outboard/"
_NAMES_TO_LIST = 5


def read_trained(path: Path) -> dict[str, Array]:
    damaged = failing_as(InvalidCheckpointError, "this is not a whole safetensors file")
    with damaged, safetensors.safe_open(path, "numpy") as opened:
        names = [name for name in opened.keys() if not name.startswith(_CHECKPOINT_STATE)]  # noqa: SIM118
        return {name: np.asarray(opened.get_tensor(name), np.float32) for name in names}


def with_trained(net: Net, trained: Mapping[str, Array]) -> tuple[Net, list[str]]:
    """The new net, and notes on it."""
    trained_layers = {name.rpartition(".")[0] for name in trained}
    if shapeless := [e.name for e in net.layers if e.name in trained_layers and not e.shapes]:
        raise InvalidArgumentError(
            f"the net does not know the shapes of layer {shapeless[0]!r}; load it with input shapes"
        )
    names = [param.name for param in net.params]
    if (unknown := sorted(trained.keys() - names)) or not trained:
        raise InvalidCheckpointError(
            f"the weights are not this net's, whose blobs are named like {listing(names[:2])}: "
            f"{len(unknown)} of their {len(trained)} are unknown "
            f"({listing(unknown[:_NAMES_TO_LIST])})"
        )
    definition = NetParameter()
    definition.CopyFrom(net.source.definition)
    notes = list(_follow_outputs(net, trained, definition))
    # First with no weights, to find the shapes that the new definition takes.
    bare = replace(net.source, definition=definition, weights={}, weights_file=None)
    reshaped = Net(bare, net.state, net.input_shapes)
    _refuse_errors(reshaped)
    before = {param.name: param for param in net.params}
    changed = {
        layer.name: _blobs(layer, trained, before)
        for layer in reshaped.layers
        if any(param.name in trained for param in layer.params)
    }
    if kept := [layer.name for layer in net.layers if layer.params and layer.name not in changed]:
        named = listing(islice(kept, _NAMES_TO_LIST))
        notes.append(f"{len(kept)} layers are not in the file, and keep their weights: {named}")
    weights = {**net.source.weights, **writer.weights_of(net.layers)}
    result = Net(replace(bare, weights=weights).with_weights(changed), net.state, net.input_shapes)
    _refuse_errors(result)
    return result, notes


def _follow_outputs(
    net: Net, trained: Mapping[str, Array], definition: NetParameter
) -> Iterator[str]:
    """Make ``definition`` agree with each layer that now has another number of outputs."""
    for layer in net.layers:
        if not (layer.params and (count := _outputs(layer, trained.get(layer.params[0].name)))):
            continue
        if count == (old := layer.behaviour.settings.num_output):
            continue
        for each in _named(definition, layer):
            getattr(each, layer.behaviour.settings_field).num_output = count
        yield f"layer {layer.name!r} now has num_output {count}, not {old}"
        for later in _downstream(layer):
            for each in _named(definition, later):
                sizes = each.reshape_param.shape.dim
                first = int(not each.reshape_param.axis and len(sizes) > 1)  # Past the batch.
                if old in sizes[first:]:
                    sizes[first + sizes[first:].index(old)] = count
                    yield f"layer {later.name!r} now reshapes to {list(sizes)}"


def _outputs(layer: Layer, weights: Array | None) -> int | None:
    """The num_output that these weights imply, if they differ from the layer's only in that."""
    behaviour = layer.behaviour
    if weights is None or not isinstance(behaviour, Convolution | InnerProduct):
        return None
    transposed = isinstance(behaviour, InnerProduct) and behaviour.settings.transpose
    axis, old = int(transposed or isinstance(behaviour, Deconvolution)), layer.params[0].shape
    if weights.ndim != len(old) or weights.shape[axis] == old[axis]:
        return None
    return int(weights.shape[axis] * behaviour.settings.num_output // old[axis])


def _named(definition: NetParameter, layer: Layer) -> list[LayerParameter]:
    """The layer in every phase."""
    wanted = layer.name, layer.definition.type
    return [each for each in definition.layer if (each.name, each.type) == wanted]


def _downstream(layer: Layer) -> list[Layer]:
    found = [layer]
    for each in found:
        readers = (reader for version in each.writes for reader in version.readers)
        found.extend(reader for reader in readers if reader not in found)
    return found[1:]


def _blobs(layer: Layer, trained: Mapping[str, Array], before: Mapping[str, Param]) -> list[Blob]:
    given = [trained.get(param.name) for param in layer.params]
    if isinstance(layer.behaviour, BatchNorm) and not layer.behaviour.fused and given[2] is None:
        if given[0] is None or given[1] is None:
            raise InvalidCheckpointError(f"the weights have half of {layer.name!r}'s statistics")
        given[2] = np.ones(1, np.float32)  # ONNX has them already divided by this factor.
    blobs = []
    for param, shape, array in zip(layer.params, layer.param_shapes, given, strict=True):
        if array is None:
            array = before[param.name].values
            if array is None or array.size != math.prod(shape):
                raise InvalidCheckpointError(
                    f"the weights lack {param.name!r}, of shape {list(shape)}"
                )
        elif _squeezed(array.shape) != _squeezed(param.shape):
            raise InvalidCheckpointError(
                f"{param.name} has shape {list(array.shape)}, and the net's {list(param.shape)}"
            )
        blobs.append(Blob.of(array.reshape(shape)))
    return blobs


def _squeezed(shape: Shape) -> list[int]:
    """ONNX adds axes of 1, so that a blob broadcasts."""
    return [size for size in shape if size != 1]


def _refuse_errors(net: Net) -> None:
    if errors := [problem for problem in net.problems if problem.severity == Severity.ERROR]:
        raise InvalidCheckpointError(f"the weights do not fit the net: {summary(errors)}")
