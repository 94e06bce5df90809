"""Losses and metrics. Caffe gives a loss with no top an unnamed one."""

import math
from collections.abc import Sequence

from outboard.caffe.v1.schema_pb2 import LayerParameter
from outboard_workers.caffe.layers.registry import (
    Shape,
    Shapes,
    canonical_axis,
    layer_type,
    require,
)


@layer_type(
    "EuclideanLoss",
    "HingeLoss",
    "MultinomialLogisticLoss",
    "SigmoidCrossEntropyLoss",
    bottoms=2,
    tops=range(2),
)
@layer_type("ContrastiveLoss", bottoms=3, tops=range(2))
@layer_type("MultiBoxLoss", bottoms=4, tops=range(2))
def scalar_loss(layer: LayerParameter, bottoms: Sequence[Shape]) -> Shapes:
    return Shapes([()])


@layer_type("SoftmaxWithLoss", bottoms=2, tops=range(3))
@layer_type("InfogainLoss", bottoms=range(2, 4), tops=range(3))
def loss_with_probabilities(layer: LayerParameter, bottoms: Sequence[Shape]) -> Shapes:
    settings = layer.infogain_loss_param if layer.type == "InfogainLoss" else layer.softmax_param
    _classes(settings.axis, bottoms)
    return Shapes([(), bottoms[0]])


@layer_type("Accuracy", bottoms=2, tops=range(1, 3))
def accuracy(layer: LayerParameter, bottoms: Sequence[Shape]) -> Shapes:
    return Shapes([(), (_classes(layer.accuracy_param.axis, bottoms),)])


def _classes(axis: int, bottoms: Sequence[Shape]) -> int:
    scores, labels = bottoms[:2]
    classes = scores[canonical_axis(axis, scores)]
    require(
        math.prod(scores) == classes * math.prod(labels),
        f"scores of shape {list(scores)} do not go with labels of shape {list(labels)}",
    )
    return classes
