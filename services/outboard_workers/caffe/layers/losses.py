"""Losses and metrics, which a deploy net does without."""

import math
from typing import ClassVar

from outboard_workers.caffe.layers.base import (
    Bottoms,
    LayerType,
    NotConvertibleError,
    Shapes,
    Site,
    Tops,
    as_image,
    canonical_axis,
    require,
)


class Loss(LayerType, names=("EuclideanLoss",)):
    bottoms: ClassVar[int | range] = 2
    tops = range(2)
    #: How many of its first bottoms are the net's predictions.
    predictions: ClassVar[int] = 1
    #: The layer type that it applies to them, which takes its place in a deploy net.
    activation: ClassVar[str] = ""

    def shapes(self, bottoms: Bottoms) -> Shapes:
        first, second = bottoms[:2]
        require(
            first[:1] == second[:1] and self.numbers_match(math.prod(first), math.prod(second)),
            f"its bottoms {list(first)} and {list(second)} do not go together",
        )
        return Shapes([()])

    def numbers_match(self, predictions: int, targets: int) -> bool:
        return predictions == targets

    def emit(self, site: Site) -> Tops:
        raise NotConvertibleError(
            "it measures training; derive a deploy net, or ask for other outputs"
        )

    def flops(self, bottoms: Bottoms, shapes: Shapes) -> int:
        return math.prod(bottoms[0])


class SmoothL1Loss(Loss):
    """Fast R-CNN's, which may take weights as well."""

    bottoms = range(2, 5)


class SigmoidCrossEntropyLoss(Loss):
    activation = "Sigmoid"


class ContrastiveLoss(Loss):
    bottoms, predictions = 3, 2


class HingeLoss(Loss, names=("HingeLoss", "MultinomialLogisticLoss")):
    def numbers_match(self, predictions: int, targets: int) -> bool:
        return predictions >= targets


class MultiBoxLoss(Loss):
    bottoms, predictions = 4, 3

    def shapes(self, bottoms: Bottoms) -> Shapes:
        return Shapes([()])


class DetectionEvaluate(Loss):
    def shapes(self, bottoms: Bottoms) -> Shapes:
        """A row for each class but the background, and one for each detection."""
        settings = self.layer.detection_evaluate_param
        classes = settings.num_classes - (settings.background_label_id != 2**32 - 1)
        return Shapes([(1, 1, classes + as_image(bottoms[0])[2], 5)], counted_axis=2)


class SoftmaxWithLoss(Loss):
    settings_field = "softmax_param"
    tops = range(3)
    activation = "Softmax"

    def classes(self, bottoms: Bottoms) -> int:
        scores, labels = bottoms[:2]
        classes = scores[canonical_axis(self.settings.axis, scores)]
        require(
            math.prod(scores) == classes * math.prod(labels),
            f"scores of shape {list(scores)} do not go with labels of shape {list(labels)}",
        )
        return classes

    def shapes(self, bottoms: Bottoms) -> Shapes:
        self.classes(bottoms)
        return Shapes([(), bottoms[0]])


class InfogainLoss(SoftmaxWithLoss):
    settings_field = "infogain_loss_param"
    bottoms = range(2, 4)


class Accuracy(SoftmaxWithLoss):
    settings_field = "accuracy_param"
    tops = range(1, 3)
    activation = ""

    def shapes(self, bottoms: Bottoms) -> Shapes:
        classes = self.classes(bottoms)
        require(self.settings.top_k <= classes, f"top_k is above its {classes} classes")
        return Shapes([(), (classes,)])
