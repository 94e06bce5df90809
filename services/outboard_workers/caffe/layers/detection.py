"""The layers that the SSD fork adds."""

from collections.abc import Sequence

from outboard.caffe.v1.schema_pb2 import LayerParameter
from outboard_workers.caffe.layers.registry import (
    NotInferableError,
    Shape,
    Shapes,
    as_image,
    at_least,
    canonical_axis,
    layer_type,
    require,
)

_SAME_RATIO = 1e-6


@layer_type("Permute")
def permute(layer: LayerParameter, bottoms: Sequence[Shape]) -> Shapes:
    (bottom,), order = bottoms, list(layer.permute_param.order)
    order += [axis for axis in range(len(bottom)) if axis not in order]
    require(sorted(order) == list(range(len(bottom))), f"{order} is no order for {list(bottom)}")
    return Shapes([tuple(bottom[axis] for axis in order)])


@layer_type("Normalize")
def normalize(layer: LayerParameter, bottoms: Sequence[Shape]) -> Shapes:
    channels = bottoms[0][canonical_axis(1, bottoms[0])]
    return Shapes([bottoms[0]], [() if layer.norm_param.channel_shared else (channels,)])


@layer_type("PriorBox", bottoms=2)
def prior_box(layer: LayerParameter, bottoms: Sequence[Shape]) -> Shapes:
    """One set of boxes serves the whole batch: their corners, then their variances."""
    settings = layer.prior_box_param
    require(settings.min_size, "it needs a min_size")
    require(len(settings.max_size) in (0, len(settings.min_size)), "each min_size needs a max_size")
    ratios = [1.0]
    for ratio in settings.aspect_ratio:
        require(ratio > 0, "aspect ratios must be positive")
        if all(abs(ratio - seen) >= _SAME_RATIO for seen in ratios):
            ratios += [ratio, 1 / ratio] if settings.flip else [ratio]
    boxes = len(ratios) * len(settings.min_size) + len(settings.max_size)
    _, _, height, width = as_image(bottoms[0])
    return Shapes([(1, 2, height * width * boxes * 4)])


@layer_type("DetectionOutput", bottoms=at_least(3))
def detection_output(layer: LayerParameter, bottoms: Sequence[Shape]) -> Shapes:
    """A row for each detection. Until a forward pass has counted them, there is one."""
    return Shapes([(1, 1, 1, 7)])


@layer_type("DetectionEvaluate", bottoms=2)
def detection_evaluate(layer: LayerParameter, bottoms: Sequence[Shape]) -> Shapes:
    raise NotInferableError("its rows depend on the detections")
