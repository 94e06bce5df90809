"""Layers that apply one function to each element."""

import math
from typing import ClassVar

from outboard.caffe.v1.schema_pb2 import FillerParameter
from outboard_workers.caffe.layers.base import (
    Bottoms,
    InPlace,
    LayerType,
    Shapes,
    Site,
    Tops,
    aligned,
    canonical_axis,
    filler_or,
    require,
)
from outboard_workers.caffe.layers.onnx_builder import Value


class Activation(LayerType, names=()):
    in_place: ClassVar[InPlace] = "safe"

    def emit(self, site: Site) -> Tops:
        return self.apply(site.bottoms[0])

    def apply(self, x: Value) -> Value:
        raise NotImplementedError


class AbsVal(Activation):
    in_place = "refused"

    def apply(self, x: Value) -> Value:
        return x.op("Abs")


class BNLL(Activation):
    def apply(self, x: Value) -> Value:
        return x.op("Softplus")


class Clip(Activation):
    settings_field = "clip_param"

    def shapes(self, bottoms: Bottoms) -> Shapes:
        require(self.settings.IsInitialized(), "its clip_param needs both min and max")
        return super().shapes(bottoms)

    def apply(self, x: Value) -> Value:
        low, high = self.settings.min, self.settings.max
        return x.op("Clip", low, max(low, high))  # Where they cross, Caffe's min wins.


class Dropout(Activation):
    settings_field = "dropout_param"

    def apply(self, x: Value) -> Value:
        self.require_testing()
        ratio = float(self.settings.dropout_ratio)
        # The node does nothing in inference. It is there for whoever trains the file.
        y = x.op("Dropout", ratio) if 0 < ratio < 1 else x
        return y if self.settings.scale_train else y * (1 - ratio)

    def flops(self, bottoms: Bottoms, shapes: Shapes) -> int:
        return 0 if self.testing and self.settings.scale_train else super().flops(bottoms, shapes)


class ELU(Activation):
    settings_field = "elu_param"

    def apply(self, x: Value) -> Value:
        return x.op("Elu", alpha=self.settings.alpha)


class WithBase(Activation, names=()):
    def shapes(self, bottoms: Bottoms) -> Shapes:
        base = self.settings.base
        require(base == -1 or 0 < base < math.inf, "base must be positive, or -1 for e")
        return super().shapes(bottoms)

    @property
    def log_base(self) -> float:
        return 1 if self.settings.base == -1 else math.log(self.settings.base)


class Exp(WithBase):
    settings_field = "exp_param"

    def apply(self, x: Value) -> Value:
        scale, shift = self.settings.scale * self.log_base, self.settings.shift * self.log_base
        return _stretched(x, scale, shift).op("Exp")


class Log(WithBase):
    settings_field = "log_param"

    def shapes(self, bottoms: Bottoms) -> Shapes:
        require(self.settings.base != 1, "base must not be 1")
        return super().shapes(bottoms)

    def apply(self, x: Value) -> Value:
        return _stretched(x, self.settings.scale, self.settings.shift).op("Log") / self.log_base


class Power(Activation):
    settings_field = "power_param"

    def apply(self, x: Value) -> Value:
        return _stretched(x, self.settings.scale, self.settings.shift) ** float(self.settings.power)


class ReLU(Activation):
    settings_field = "relu_param"

    def apply(self, x: Value) -> Value:
        slope = self.settings.negative_slope
        return x.op("LeakyRelu", alpha=slope) if slope else x.op("Relu")


class ReLU6(ReLU):
    settings_field = "relu6_param"

    def apply(self, x: Value) -> Value:
        if self.settings.negative_slope:
            return super().apply(x).op("Clip", None, 6)
        return x.op("Clip", 0, 6)


class Sigmoid(Activation):
    settings_field = "sigmoid_param"

    def apply(self, x: Value) -> Value:
        return x.op("Sigmoid")


class Swish(Activation):
    settings_field = "swish_param"

    def apply(self, x: Value) -> Value:
        return x * (x * float(self.settings.beta)).op("Sigmoid")


class TanH(Activation):
    settings_field = "tanh_param"

    def apply(self, x: Value) -> Value:
        return x.op("Tanh")


class Threshold(Activation):
    settings_field = "threshold_param"

    def apply(self, x: Value) -> Value:
        return x.above(self.settings.threshold)


class PReLU(LayerType):
    settings_field = "prelu_param"
    in_place = "safe"

    def shapes(self, bottoms: Bottoms) -> Shapes:
        channels = bottoms[0][canonical_axis(1, bottoms[0])]
        return Shapes([bottoms[0]], [() if self.settings.channel_shared else (channels,)])

    def fillers(self) -> list[FillerParameter]:
        return [filler_or(self.settings, "filler", 0.25)]

    def emit(self, site: Site) -> Tops:
        (x,) = site.bottoms
        return x.op("PRelu", site.param(0, aligned(site.arrays[0], 1, len(x.shape))))


def _stretched(x: Value, scale: float, shift: float) -> Value:
    return x * scale + shift
