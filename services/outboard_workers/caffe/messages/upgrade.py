"""Brings an old net or solver to the current format, as Caffe does on loading."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

from outboard.caffe.v1.schema_pb2 import (
    LayerParameter,
    NetParameter,
    SolverParameter,
    V0LayerParameter,
    V1LayerParameter,
)
from outboard.errors import InvalidModelError
from outboard_workers.caffe.messages import limits, prototxt
from outboard_workers.caffe.messages.reflection import as_text, mend_strings
from outboard_workers.caffe.messages.unknown import carry, unknown_fields

# A V1 type is its current name in upper snake case, but for these.
_IRREGULAR_V1_TYPES = {
    "NONE": "",
    "ABSVAL": "AbsVal",
    "ARGMAX": "ArgMax",
    "BNLL": "BNLL",
    "HDF5_DATA": "HDF5Data",
    "HDF5_OUTPUT": "HDF5Output",
    "IM2COL": "Im2col",
    "LRN": "LRN",
    "MVN": "MVN",
    "RELU": "ReLU",
    "SOFTMAX_LOSS": "SoftmaxWithLoss",
    "TANH": "TanH",
}
# A V0 type is its V1 name in lower case, but for these.
_IRREGULAR_V0_TYPES = {
    "conv": "CONVOLUTION",
    "images": "IMAGE_DATA",
    "innerproduct": "INNER_PRODUCT",
    "pool": "POOLING",
}
# The message that takes the settings of each V0 type, where it is not named after the type.
_V0_SETTINGS = {
    "conv": "convolution_param",
    "images": "image_data_param",
    "innerproduct": "inner_product_param",
    "pool": "pooling_param",
}
_RENAMED_V0_FIELDS = {
    "batchsize": "batch_size",
    "biasterm": "bias_term",
    "cropsize": "crop_size",
    "kernelsize": "kernel_size",
    "meanfile": "mean_file",
    "shuffle_images": "shuffle",
}
_TRANSFORM_FIELDS = ("scale", "mean_file", "crop_size", "mirror")
_TRANSFORMING_LAYERS = ("data_param", "image_data_param", "window_data_param")
# The repeated fields of a V1 layer that became fields of each ParamSpec.
_PARAM_SPEC_FIELDS = {
    "param": "name",
    "blob_share_mode": "share_mode",
    "blobs_lr": "lr_mult",
    "weight_decay": "decay_mult",
}


_SOLVER_TYPES = ("SGD", "Nesterov", "AdaGrad", "RMSProp", "AdaDelta", "Adam")


def upgrade_solver(solver: SolverParameter) -> None:
    if solver.HasField("solver_type"):
        if solver.HasField("type"):
            raise InvalidModelError("the solver has both 'type' and the older 'solver_type'")
        solver.type = _SOLVER_TYPES[solver.solver_type]
        solver.ClearField("solver_type")


def upgrade_net(net: NetParameter) -> list[int | None]:
    """Returns the place that each layer had before, or None for one that is new."""
    if net.layer and net.layers:
        raise InvalidModelError(
            "the net has both 'layer' and the older 'layers'; write all layers in one form"
        )
    limits.check_layers(len(net.layer or net.layers))
    old = list(net.layers)
    for layer in old:
        mend_strings(layer)
        mend_strings(layer.layer)
    places: list[int | None] = list(range(len(old or net.layer)))
    if any(layer.HasField("layer") for layer in old):
        places = [place for place, layer in enumerate(old) if layer.layer.type != "padding"]
        old = [_v0_to_v1(layer) for layer in _absorb_padding(old)]
    for layer in old:
        _move_transform(layer)
        _v1_to_current(layer, net.layer.add())
    net.ClearField("layers")
    if net.input:
        _inputs_to_layer(net)
        places.insert(0, None)
    for current in net.layer:
        if current.type == "BatchNorm" and len(current.param) == 3:
            for statistic in current.param:
                statistic.lr_mult = statistic.decay_mult = 0
    return places


def _assign(message: Any, name: str, value: Any) -> None:
    """Set a field of any kind. One that has since become repeated gains the value."""
    target = getattr(message, name)
    if hasattr(target, "CopyFrom"):
        target.CopyFrom(value)
    elif hasattr(target, "extend"):
        target.extend([value] if isinstance(value, int) else value)
    else:
        setattr(message, name, as_text(value) if isinstance(value, bytes) else value)


def _absorb_padding(layers: Sequence[V1LayerParameter]) -> list[V1LayerParameter]:
    """V0 nets padded with a layer of its own, before a convolution or a pooling."""
    kept = []
    padding: dict[str, V1LayerParameter] = {}
    for layer in layers:
        for index, bottom in enumerate(layer.bottom):
            if source := padding.get(bottom):
                if layer.layer.type not in ("conv", "pool") or len(source.bottom) != 1:
                    raise InvalidModelError(
                        f"padding layer {source.layer.name!r} must have one bottom, and feed only "
                        "convolution or pooling layers"
                    )
                layer.layer.pad = source.layer.pad
                layer.bottom[index] = source.bottom[0]
        for top in layer.top:
            padding.pop(top, None)
        if layer.layer.type == "padding":
            padding.update(dict.fromkeys(layer.top, layer))
        else:
            kept.append(layer)
    return kept


def _v0_to_v1(connection: V1LayerParameter) -> V1LayerParameter:
    old: V0LayerParameter = connection.layer
    layer = V1LayerParameter(bottom=connection.bottom, top=connection.top)
    v1_type = _IRREGULAR_V0_TYPES.get(old.type, old.type.upper())
    if not (isinstance(v1_type, str) and v1_type.isidentifier()):
        raise InvalidModelError(f"layer {old.name!r} has the unknown V0 type {old.type!r}")
    prototxt.merge_text(f"type: {v1_type}", layer)
    for unknown in (*unknown_fields(connection), *unknown_fields(old)):
        carry(layer, f"v0_{unknown.text}" if unknown.name.isdigit() else unknown.text)
    settings = getattr(layer, _V0_SETTINGS.get(old.type, f"{old.type}_param"), None)
    for field, value in old.ListFields():
        name = _RENAMED_V0_FIELDS.get(field.name, field.name).removeprefix("det_")
        if name in _TRANSFORM_FIELDS:
            _assign(layer.transform_param, name, value)
        elif name != "type":
            # Caffe logs a setting that the layer's type does not have, and goes on without it.
            for owner in (layer, settings):
                if owner and name in owner.DESCRIPTOR.fields_by_name:
                    _assign(owner, name, value)
    return layer


def _move_transform(layer: V1LayerParameter) -> None:
    for settings in (getattr(layer, name) for name in _TRANSFORMING_LAYERS):
        for name in filter(settings.HasField, _TRANSFORM_FIELDS):
            _assign(layer.transform_param, name, getattr(settings, name))
            settings.ClearField(name)


def _v1_to_current(old: V1LayerParameter, layer: LayerParameter) -> None:
    for field, value in old.ListFields():
        if field.name == "type":
            layer.type = _current_type(V1LayerParameter.LayerType.Name(value))
        elif field.name not in (*_PARAM_SPEC_FIELDS, "layer"):
            _assign(layer, field.name, value)
    for values in zip_longest(*(getattr(old, name) for name in _PARAM_SPEC_FIELDS)):
        layer.param.add(**dict(zip(_PARAM_SPEC_FIELDS.values(), values, strict=True)))
    for unknown in unknown_fields(old):
        if unknown.name == "type":
            layer.type = _current_type(unknown.text.removeprefix("type: "))
        elif unknown.name.isdigit():  # The number would mean something else in the new message.
            carry(layer, f"v1_{unknown.text}")
        elif prototxt.merge_text(unknown.text, LayerParameter()):
            carry(layer, unknown.text)
        else:
            prototxt.merge_text(unknown.text, layer)


def _current_type(v1_name: str) -> str:
    return _IRREGULAR_V1_TYPES.get(v1_name, v1_name.title().replace("_", ""))


def _inputs_to_layer(net: NetParameter) -> None:
    mend_strings(net)
    dims = net.input_dim
    shapes = [list(shape.dim) for shape in net.input_shape] or [
        dims[start : start + 4] for start in range(0, len(dims), 4)
    ]
    if shapes and (len(shapes) != len(net.input) or len(dims) % 4):
        raise InvalidModelError(
            f"each of the net's {len(net.input)} inputs needs one input_shape or four input_dim"
        )
    layer = LayerParameter(name="input", type="Input", top=net.input)
    for shape in shapes:
        layer.input_param.shape.add(dim=shape)
    net.layer.insert(0, layer)
    for field in ("input", "input_shape", "input_dim"):
        net.ClearField(field)
