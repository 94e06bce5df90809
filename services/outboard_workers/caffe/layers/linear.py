"""Layers that are a table of learned numbers."""

import math
from collections.abc import Sequence

import numpy as np

from outboard.caffe.v1.schema_pb2 import FillerParameter
from outboard.wire.tensors import Array
from outboard_workers.caffe.layers.base import (
    Affine,
    Bottoms,
    LayerType,
    Rearranging,
    Shape,
    Shapes,
    Site,
    Tops,
    absorbed,
    canonical_axis,
    require,
)


class InnerProduct(LayerType):
    settings_field = "inner_product_param"

    def shapes(self, bottoms: Bottoms) -> Shapes:
        settings, (bottom,) = self.settings, bottoms
        axis = canonical_axis(settings.axis, bottom)
        outputs, inputs = settings.num_output, math.prod(bottom[axis:])
        require(outputs, "num_output must be positive")
        weights = (inputs, outputs) if settings.transpose else (outputs, inputs)
        return Shapes([(*bottom[:axis], outputs)], [weights, *[(outputs,)] * settings.bias_term])

    def fillers(self) -> list[FillerParameter]:
        return [self.settings.weight_filler, self.settings.bias_filler]

    def emit(self, site: Site) -> Tops:
        (x,), settings = site.bottoms, self.settings
        axis = canonical_axis(settings.axis, x.shape)
        rows = x if (axis, len(x.shape)) == (1, 2) else x.op("Flatten", axis=axis)
        operands = map(site.param, range(len(site.arrays)))
        y = rows.op("Gemm", *operands, transB=int(not settings.transpose))
        return y if axis == 1 else y.reshape(*x.sizes(0, axis), settings.num_output)

    def flops(self, bottoms: Bottoms, shapes: Shapes) -> int:
        return 2 * math.prod(bottoms[0]) * int(self.settings.num_output)

    def absorb(self, arrays: Sequence[Array], affine: Affine, top: Shape) -> list[Array] | str:
        if affine.axis != len(top) - 1:
            return "has its outputs on another axis"
        scale = affine.scale if self.settings.transpose else affine.scale[:, None]
        return absorbed(arrays[0], scale, arrays, affine)


class Embed(LayerType):
    settings_field = "embed_param"

    def shapes(self, bottoms: Bottoms) -> Shapes:
        settings, outputs = self.settings, self.settings.num_output
        require(outputs and settings.input_dim, "num_output and input_dim must be positive")
        params: list[Shape] = [(settings.input_dim, outputs), *[(outputs,)] * settings.bias_term]
        return Shapes([(*bottoms[0], outputs)], params)

    def fillers(self) -> list[FillerParameter]:
        return [self.settings.weight_filler, self.settings.bias_filler]

    def emit(self, site: Site) -> Tops:
        rows = site.param(0).op("Gather", site.bottoms[0].cast(np.int64))
        return rows + site.param(1) if self.settings.bias_term else rows


class Parameter(Rearranging):
    settings_field = "parameter_param"
    bottoms = 0

    def shapes(self, bottoms: Bottoms) -> Shapes:
        shape = tuple(self.settings.shape.dim)
        return Shapes([shape], [shape])

    def fillers(self) -> list[FillerParameter]:
        return [FillerParameter()]

    def emit(self, site: Site) -> Tops:
        return site.param(0)
