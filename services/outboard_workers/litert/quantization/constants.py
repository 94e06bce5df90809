"""Stores a float model's weights in narrower types."""

import copy
import math

import numpy as np

from outboard.wire.tensors import Array
from outboard_workers.litert.formats.editable import Node, Quantization, Tensor, options
from outboard_workers.litert.quantization import rounding
from outboard_workers.litert.quantization.calibration import Calibration
from outboard_workers.litert.quantization.kernels import DYNAMIC, WEIGHTED
from outboard_workers.litert.quantization.layers import (
    Precision,
    channel_axis,
    operand,
    weights_of,
)

#: Half of int32, which leaves room for the sum that the bias is added to. An int64 bias gains
#: nothing, since kernels take a multiplier under 2^-31 for zero.
_LARGEST_BIAS = 1 << 30
_DEQUANTIZE_INT8, _DEQUANTIZE_FLOAT16, _DEQUANTIZE_CHANNELS = 2, 3, 5


class Constants:
    """Keeps what it has rounded, since a search builds the model many times."""

    def __init__(self, calibration: Calibration) -> None:
        self._moments = calibration.moments
        self._scales: dict[tuple[Tensor, int], Array] = {}
        self._int8: dict[tuple[Node, Tensor], tuple[Array, rounding.Weights]] = {}
        self._float16: dict[Tensor, Tensor] = {}

    def for_integers(self, node: Node, input_scale: float, dtype: str) -> tuple[Tensor, Tensor]:
        """The weights and the bias of one of WEIGHTED, whose input has this scale and type."""
        (weights,), (_, axis, position) = weights_of(node), WEIGHTED[node.op]
        bias = operand(node, position)
        real = bias.array.astype(np.float64) if bias else np.zeros(weights.shape[axis])
        # A channel with tiny weights needs a coarser scale for its bias to fit.
        rounded = self._rounded(node, weights, axis, np.abs(real) / input_scale / _LARGEST_BIAS)
        assert rounded.tensor.quantization
        scales = Quantization.of(np.array(rounded.tensor.quantization.scales) * input_scale)
        stored = np.rint((real - rounded.drift) / scales.scales)
        stored = stored.astype(np.int64 if dtype == "int16" else np.int32)
        name = bias.name if bias else f"{weights.name}_bias"
        return rounded.tensor, Tensor.constant(name, stored, scales)

    def for_floats(self, source: Node, node: Node, precision: Precision) -> list[Node]:
        """``node``, a float copy of ``source``, with the nodes that widen its weights."""
        steps = []
        for weights in weights_of(source) if precision > Precision.FLOAT32 else ():
            if precision == Precision.FLOAT16_WEIGHTS:
                stored, version = self._halved(weights), _DEQUANTIZE_FLOAT16
            else:
                rounded = self._rounded(source, weights, channel_axis(source, weights))
                stored, version = rounded.tensor, _DEQUANTIZE_CHANNELS
                _correct_bias(node, rounded.drift)
                if precision == Precision.DYNAMIC:
                    return _dynamic(node, stored)
                if node.op == "GATHER" and not (node.options and any(vars(node.options).values())):
                    return _gather_rows(node, stored)
            wide = weights.like(f"{weights.name}_float")
            node.inputs = [wide if tensor is weights else tensor for tensor in node.inputs]
            steps.append(Node("DEQUANTIZE", [stored], [wide], version=version))
        return [*steps, node]

    def _rounded(
        self, node: Node, weights: Tensor, axis: int, finest: Array | float = 0
    ) -> rounding.Weights:
        if (weights, axis) not in self._scales:
            self._scales[weights, axis] = rounding.channel_scales(weights.array, axis)
        scales = np.maximum(self._scales[weights, axis], finest).astype(np.float32)
        kept = self._int8.get((node, weights))
        if not (kept and np.array_equal(kept[0], scales)):
            kept = scales, rounding.int8_weights(weights, axis, scales, self._moments.get(node))
            self._int8[node, weights] = kept
        return kept[1]

    def _halved(self, weights: Tensor) -> Tensor:
        if weights not in self._float16:
            self._float16[weights] = Tensor.constant(weights.name, weights.array.astype(np.float16))
        return self._float16[weights]


def _dynamic(node: Node, weights: Tensor) -> list[Node]:
    node.inputs[1], node.version = weights, max(node.version, DYNAMIC[node.op])
    if node.op == "FULLY_CONNECTED":
        node.options = copy.copy(node.options) or options("FullyConnected")
        node.options.asymmetricQuantizeInputs = True
        if len(node.operands[0].shape) > 2 and not node.options.keepNumDims:
            return [_flatten_input(node, weights.shape[1]), node]
    return [node]


def _flatten_input(node: Node, width: int) -> Node:
    """The GPU accelerator fails to compile a dynamic layer that flattens its own input."""
    x = node.operands[0]
    rows = x.like(f"{node.outputs[0].name}_rows", shape=(math.prod(x.shape) // width, width))
    rows.signature = (-1, width) if x.is_dynamic else None
    node.inputs[0] = rows
    shape = Tensor.constant(f"{rows.name}_shape", np.array([-1, width], np.int32))
    return Node("RESHAPE", [x, shape], [rows])


def _correct_bias(node: Node, drift: Array | float) -> None:
    if np.any(drift) and (bias := operand(node, position := WEIGHTED[node.op][2])):
        node.inputs[position] = Tensor.constant(bias.name, np.float32(bias.array - drift))


def _gather_rows(node: Node, table: Tensor) -> list[Node]:
    """Widens only the rows that are looked up. GATHER has one scale, so theirs are gathered too."""
    assert table.quantization
    (_, ids), (result,) = node.operands, node.outputs
    unit, ones = Quantization.of(1), (1,) * (len(table.shape) - 1)
    column = np.array(table.quantization.scales, np.float32).reshape(-1, *ones)
    rows = result.like(f"{result.name}_int8", dtype="int8", quantization=unit)
    wide = result.like(f"{result.name}_unscaled")
    scales = result.like(f"{result.name}_scales", shape=(*ids.shape, *ones))
    scales.signature = ids.signature and (*ids.signature, *ones)
    stored = Tensor(table.name, table.dtype, table.shape, unit, table.data)
    return [
        Node("GATHER", [stored, ids], [rows], node.options, max(node.version, 2)),
        Node("DEQUANTIZE", [rows], [wide], version=_DEQUANTIZE_INT8),
        Node(
            "GATHER",
            [Tensor.constant(f"{table.name}_scales", column), ids],
            [scales],
            node.options,
            node.version,
        ),
        Node("MUL", [wide, scales], [result], options("Mul")),
    ]
