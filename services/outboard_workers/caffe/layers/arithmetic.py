"""Layers that combine blobs, element by element."""

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from outboard.caffe.v1.schema_pb2 import FillerParameter
from outboard.wire.tensors import Array
from outboard_workers.caffe.layers.base import (
    Affine,
    Bottoms,
    LayerError,
    LayerType,
    Shape,
    Shapes,
    Site,
    Tops,
    aligned,
    at_least,
    canonical_axis,
    filler_or,
    require,
)
from outboard_workers.caffe.layers.onnx_builder import Value


class Eltwise(LayerType):
    settings_field = "eltwise_param"
    bottoms = at_least(2)

    def shapes(self, bottoms: Bottoms) -> Shapes:
        coefficients, settings = len(self.settings.coeff), self.settings
        require(coefficients in (0, len(bottoms)), "it needs one coeff for each bottom, or none")
        require(not coefficients or settings.operation != settings.PROD, "PROD takes no coeff")
        if len(set(bottoms)) > 1:
            raise LayerError(
                f"its bottoms are {[list(b) for b in bottoms]}, and Caffe does not broadcast"
            )
        return Shapes([bottoms[0]])

    def emit(self, site: Site) -> Tops:
        settings, operands = self.settings, site.bottoms
        if settings.coeff and settings.operation == settings.SUM:
            operands = [x * coeff for x, coeff in zip(operands, settings.coeff, strict=True)]
        op_type = {settings.SUM: "Add", settings.PROD: "Mul", settings.MAX: "Max"}
        return reduce(lambda a, b: a.op(op_type[settings.operation], b), operands)

    def flops(self, bottoms: Bottoms, shapes: Shapes) -> int:
        return math.prod(bottoms[0]) * (len(bottoms) - 1 + len(self.settings.coeff))


class Broadcasting(LayerType, names=()):
    """Applies a second bottom, or else a learned blob, that spans some of the first's axes."""

    bottoms = range(1, 3)
    in_place = "safe"

    def operand_shape(self, bottoms: Bottoms) -> Shape:
        bottom, num_axes = bottoms[0], self.settings.num_axes
        if len(bottoms) == 2 and not bottoms[1]:
            return ()
        start = canonical_axis(self.settings.axis, bottom)
        if len(bottoms) == 2:
            require(
                bottom[start : start + len(bottoms[1])] == bottoms[1],
                f"its bottom {list(bottoms[1])} does not match {list(bottom)} from axis {start}",
            )
            return bottoms[1]
        require(-1 <= num_axes <= len(bottom) - start, f"num_axes {num_axes} is out of range")
        return bottom[start:] if num_axes == -1 else bottom[start : start + num_axes]

    def operands(self, site: Site) -> list[Value]:
        """The second bottom, if there is one, and then the learned blobs."""
        rank = len(site.bottoms[0].shape)
        axis = self.settings.axis % max(rank, 1)
        given = [
            x.unsqueeze(*range(len(x.shape), rank - axis)) if x.shape else x
            for x in site.bottoms[1:]
        ]
        return given + [site.param(i, aligned(a, axis, rank)) for i, a in enumerate(site.arrays)]

    def along_one_axis(self, scale: Array, shift: Array, bottom: Shape) -> Affine | str:
        if scale.ndim > 1:
            return "its blobs span more than one axis"
        axis = self.settings.axis % len(bottom)
        scale, shift = (np.broadcast_to(a, bottom[axis]).astype(float) for a in (scale, shift))
        return Affine(axis, scale, shift)


class Scale(Broadcasting):
    settings_field = "scale_param"

    def shapes(self, bottoms: Bottoms) -> Shapes:
        count = (len(bottoms) == 1) + self.settings.bias_term
        return Shapes([bottoms[0]], [self.operand_shape(bottoms)] * count)

    def fillers(self) -> list[FillerParameter]:
        both = [filler_or(self.settings, "filler", 1), self.settings.bias_filler]
        return both[len(self.layer.bottom) - 1 :]

    def emit(self, site: Site) -> Tops:
        scale, *bias = self.operands(site)
        return sum(bias, site.bottoms[0] * scale)

    def flops(self, bottoms: Bottoms, shapes: Shapes) -> int:
        return math.prod(bottoms[0]) * (2 if self.settings.bias_term else 1)

    def as_affine(self, arrays: Sequence[Array], bottom: Shape) -> Affine | str:
        if len(self.layer.bottom) == 2:
            return "its scale is a second bottom"
        return self.along_one_axis(arrays[0], arrays[1] if arrays[1:] else np.zeros(()), bottom)


class Bias(Broadcasting):
    settings_field = "bias_param"

    def shapes(self, bottoms: Bottoms) -> Shapes:
        return Shapes([bottoms[0]], [self.operand_shape(bottoms)] * (len(bottoms) == 1))

    def fillers(self) -> list[FillerParameter]:
        return [self.settings.filler]

    def emit(self, site: Site) -> Tops:
        return site.bottoms[0] + self.operands(site)[0]

    def as_affine(self, arrays: Sequence[Array], bottom: Shape) -> Affine | str:
        if len(self.layer.bottom) == 2:
            return "its bias is a second bottom"
        return self.along_one_axis(np.ones_like(arrays[0]), arrays[0], bottom)


class Axpy(LayerType):
    """SENet's ``a * x + y``, with one ``a`` for each item and channel."""

    bottoms = 3

    def shapes(self, bottoms: Bottoms) -> Shapes:
        a, x, y = bottoms
        require(
            len(x) >= 2 and a[:2] == x[:2] and math.prod(a[2:]) == 1,
            f"its first bottom {list(a)} needs one number for each item and channel of {list(x)}",
        )
        require(x == y, f"its last two bottoms have shapes {list(x)} and {list(y)}")
        return Shapes([x])

    def emit(self, site: Site) -> Tops:
        a, x, y = site.bottoms
        if len(a.shape) != len(x.shape):
            a = a.reshape(0, 0, *[1] * (len(x.shape) - 2))
        return a * x + y

    def flops(self, bottoms: Bottoms, shapes: Shapes) -> int:
        return 2 * math.prod(bottoms[1])


class Reduction(LayerType):
    settings_field = "reduction_param"

    def shapes(self, bottoms: Bottoms) -> Shapes:
        return Shapes([bottoms[0][: canonical_axis(self.settings.axis, bottoms[0])]])

    def emit(self, site: Site) -> Tops:
        (x,), settings = site.bottoms, self.settings
        axes = range(canonical_axis(settings.axis, x.shape), len(x.shape))
        if settings.operation == settings.ASUM:
            x = x.op("Abs")
        elif settings.operation == settings.SUMSQ:
            x = x * x
        reducer = x.mean if settings.operation == settings.MEAN else x.sum
        return reducer(axes, keepdims=False) * float(settings.coeff)

    def flops(self, bottoms: Bottoms, shapes: Shapes) -> int:
        return math.prod(bottoms[0])
