"""Layers whose top has the shape of their bottom, and that learn nothing."""

from collections.abc import Sequence

from outboard.caffe.v1.schema_pb2 import LayerParameter
from outboard_workers.caffe.layers.registry import (
    Shape,
    Shapes,
    as_image,
    at_least,
    canonical_axis,
    layer_type,
    require,
)


@layer_type(
    "AbsVal",
    "BNLL",
    "Clip",
    "Dropout",
    "ELU",
    "Exp",
    "Log",
    "Power",
    "ReLU",
    "Sigmoid",
    "Swish",
    "TanH",
    "Threshold",
)
def activation(layer: LayerParameter, bottoms: Sequence[Shape]) -> Shapes:
    return Shapes([bottoms[0]])


@layer_type("Softmax")
def softmax(layer: LayerParameter, bottoms: Sequence[Shape]) -> Shapes:
    canonical_axis(layer.softmax_param.axis, bottoms[0])
    return Shapes([bottoms[0]])


@layer_type("LRN")
def local_response_norm(layer: LayerParameter, bottoms: Sequence[Shape]) -> Shapes:
    require(layer.lrn_param.local_size % 2, "local_size must be odd")
    require(len(bottoms[0]) == 4, f"its bottom has shape {list(bottoms[0])}, and needs 4 axes")
    return Shapes([bottoms[0]])


@layer_type("MVN")
def mean_variance_norm(layer: LayerParameter, bottoms: Sequence[Shape]) -> Shapes:
    return Shapes([as_image(bottoms[0])])


@layer_type("Eltwise", bottoms=at_least(2))
def eltwise(layer: LayerParameter, bottoms: Sequence[Shape]) -> Shapes:
    coefficients = len(layer.eltwise_param.coeff)
    require(coefficients in (0, len(bottoms)), "it needs one coeff for each bottom, or none")
    require(
        len(set(bottoms)) == 1,
        f"its bottoms have shapes {[list(b) for b in bottoms]}, and Caffe does not broadcast",
    )
    return Shapes([bottoms[0]])
