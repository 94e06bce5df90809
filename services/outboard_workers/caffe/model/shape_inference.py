"""Gives a connected layer the shapes of its tops, and its learned blobs."""

import math
from collections.abc import Mapping

from outboard_workers.caffe.layers import fillers
from outboard_workers.caffe.layers.base import (
    LayerError,
    LayerType,
    NotInferableError,
    Shape,
    UnknownType,
)
from outboard_workers.caffe.messages.problems import Severity
from outboard_workers.caffe.messages.reflection import Suggest
from outboard_workers.caffe.model.nodes import Layer, Param
from outboard_workers.core.common.inputs import listing

MAX_ELEMENTS = 2**31 - 1  # Limit: Elements of a blob (INVALID_MODEL)


class Shaper:
    def __init__(self, input_shapes: Mapping[str, Shape], suggest: Suggest) -> None:
        self._input_shapes, self._suggest = input_shapes, suggest
        self._shared: dict[str, Param] = {}

    def infer(self, layer: Layer) -> None:
        behaviour, definition = layer.behaviour, layer.definition
        try:
            behaviour.check_counts()
            lacks_shapes = len(layer.bottom_shapes) < len(layer.reads)
            if lacks_shapes and not isinstance(behaviour, UnknownType):
                return None
            shapes = behaviour.infer(layer.bottom_shapes)
            for shape in (*shapes.tops, *shapes.params):
                if math.prod(size or 1 for size in shape) > MAX_ELEMENTS:
                    raise LayerError(f"a blob of shape {list(shape)} passes Caffe's limit of 2^31")
        except LayerError as error:
            return layer.refuse(str(error))
        except NotInferableError as cause:
            missing = [name for name in definition.top if name not in self._input_shapes]
            if not behaviour.is_input:
                others = LayerType.registry.keys() - {definition.type}
                layer.report(Severity.BLOCKER, f"{cause}{self._suggest(definition.type, others)}")
            elif missing:
                layer.report(Severity.WARNING, f"{cause}; give input shapes for {listing(missing)}")
            return None
        layer.shapes = shapes
        if behaviour.in_place == "unsafe" and set(definition.top) & set(definition.bottom):
            note = "Caffe may overwrite its bottom while reading it; here it gets a top of its own"
            layer.report(Severity.WARNING, note)
        return self._make_params(layer, shapes.params)

    def _make_params(self, layer: Layer, shapes: list[Shape]) -> None:
        specs = layer.definition.param
        if len(specs) > len(shapes):
            layer.refuse(f"it has {len(specs)} of param for {len(shapes)} learned blobs")
        for filler in layer.behaviour.fillers()[: len(shapes)]:
            if filler.type not in fillers.KNOWN:
                layer.report(Severity.WARNING, f"unknown filler type {filler.type!r}")
        for index, shape in enumerate(shapes):
            param = Param(f"{layer.name}.{index}", shape)
            if index < len(specs) and (spec := specs[index]).name:
                owner = self._shared.setdefault(spec.name, param)
                loosely = spec.share_mode == spec.PERMISSIVE
                if owner.shape == shape or (loosely and math.prod(owner.shape) == math.prod(shape)):
                    owner.is_shared |= owner is not param
                    param = owner
                else:
                    layer.refuse(
                        f"it shares {spec.name!r}, of shape {list(owner.shape)}, and needs "
                        f"{list(shape)}"
                    )
            layer.params.append(param)
