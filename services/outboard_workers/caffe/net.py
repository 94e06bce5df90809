"""Builds a net as Caffe does: selects its layers, connects their blobs and infers every shape."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from outboard.caffe.v1.schema_pb2 import LayerParameter, NetParameter, NetState, NetStateRule
from outboard.errors import InvalidArgumentError, InvalidModelError
from outboard.wire.tensors import Array, element_count
from outboard_workers.caffe.layers import LayerError, NotInferableError, Shape, infer


@dataclass
class Layer:
    definition: LayerParameter
    #: None where the layer's type, or the shape of a bottom, is unknown.
    param_shapes: list[Shape] | None
    params: list[Array] = field(default_factory=list)


class Net:
    def __init__(
        self, definition: NetParameter, state: NetState, input_shapes: Mapping[str, Shape]
    ) -> None:
        """``definition`` must be in the current format."""
        self.name = definition.name
        self.layers: list[Layer] = []
        self.blobs: dict[str, Shape | None] = {}
        self.inputs: list[str] = []
        self.warnings: list[str] = []
        self._input_shapes = input_shapes
        #: For each blob, a layer that has read it since it was last written.
        self._readers: dict[str, str] = {}
        for layer in definition.layer:
            try:
                if _is_selected(layer, state):
                    self._add(layer)
            except LayerError as error:
                raise InvalidModelError(f"{_title(layer)}: {error}") from None
        for name, shape in input_shapes.items():
            if name not in self.inputs:
                raise InvalidArgumentError(f"the net has no input {name!r}, only {self.inputs}")
            element_count(shape)

    @property
    def outputs(self) -> list[str]:
        return sorted(self.blobs.keys() - self._readers.keys())

    def _add(self, layer: LayerParameter) -> None:
        self._check_wiring(layer)
        tops, param_shapes = self._infer(layer)
        self._readers.update(dict.fromkeys(layer.bottom, layer.name))
        for name, shape in zip(layer.top, tops, strict=True):
            self._readers.pop(name, None)
            self.blobs[name] = shape if layer.bottom else self._input_shapes.get(name, shape)
        if not layer.bottom and not param_shapes:
            self.inputs.extend(layer.top)
        self.layers.append(Layer(layer, param_shapes))

    def _check_wiring(self, layer: LayerParameter) -> None:
        for name in layer.bottom:
            if name not in self.blobs:
                raise LayerError(f"no earlier layer produces its bottom {name!r}")
        for index, name in enumerate(layer.top):
            in_place = layer.bottom[index : index + 1] == [name]
            if (name in self.blobs and not in_place) or name in layer.top[:index]:
                raise LayerError(f"its top {name!r} has already been produced")
            if name in self._readers:
                raise LayerError(
                    f"it works in place on {name!r}, which layer {self._readers[name]!r} also reads"
                )

    def _infer(self, layer: LayerParameter) -> tuple[list[Shape | None], list[Shape] | None]:
        unknown: list[Shape | None] = [None] * len(layer.top)
        bottoms = [shape for name in layer.bottom if (shape := self.blobs[name]) is not None]
        if len(bottoms) < len(layer.bottom):
            return unknown, None
        try:
            tops, params = infer(layer, bottoms)
        except NotInferableError as cause:
            if layer.bottom:
                self.warnings.append(f"{_title(layer)}: {cause}, so its tops' shapes are unknown")
                return unknown, None
            if missing := [name for name in layer.top if name not in self._input_shapes]:
                self.warnings.append(f"{_title(layer)}: {cause}; give input shapes for {missing}")
            return unknown, []
        return list(tops), params


def _title(layer: LayerParameter) -> str:
    return f"layer {layer.name!r} ({layer.type})"


def _is_selected(layer: LayerParameter, state: NetState) -> bool:
    if layer.include and layer.exclude:
        raise LayerError("it has both include and exclude rules")
    if layer.include:
        return any(_meets(state, rule) for rule in layer.include)
    return not any(_meets(state, rule) for rule in layer.exclude)


def _meets(state: NetState, rule: NetStateRule) -> bool:
    stages = set(state.stage)
    return (
        (not rule.HasField("phase") or rule.phase == state.phase)
        and (not rule.HasField("min_level") or state.level >= rule.min_level)
        and (not rule.HasField("max_level") or state.level <= rule.max_level)
        and stages.issuperset(rule.stage)
        and stages.isdisjoint(rule.not_stage)
    )
