"""Recurrent layers, as a Scan: ONNX's own cannot restart a stream in the middle."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from outboard.caffe.v1.schema_pb2 import FillerParameter
from outboard_workers.caffe.layers.base import (
    Bottoms,
    LayerType,
    Shape,
    Shapes,
    Site,
    Tops,
    require,
)
from outboard_workers.caffe.layers.onnx_builder import Value


class Recurrent(LayerType, names=()):
    """The bottoms are the input, the continuation flags, a static input, and the first states."""

    settings_field = "recurrent_param"
    bottoms = range(2, 6)
    tops = range(1, 4)
    is_sequential = True
    gates: ClassVar[int]
    states: ClassVar[Sequence[str]]

    @property
    def exposed(self) -> int:
        return len(self.states) if self.settings.expose_hidden else 0

    @property
    def kept_states(self) -> Sequence[str]:
        return () if self.exposed else self.states

    @property
    def has_static_input(self) -> bool:
        return len(self.layer.bottom) - self.exposed == 3

    def step(self, gates: Value, flags: Value, *memory: Value) -> list[Value]:
        """The next states, of which the first is the hidden one."""
        raise NotImplementedError

    def shapes(self, bottoms: Bottoms) -> Shapes:
        hidden, exposed = self.settings.num_output, self.exposed
        require(hidden, "num_output must be positive")
        require(
            len(bottoms) - exposed in (2, 3), f"it takes {2 + exposed} or {3 + exposed} bottoms"
        )
        require(len(self.layer.top) == 1 + exposed, f"it takes {1 + exposed} tops")
        require(
            len(bottoms[1]) == 2 and bottoms[0][:2] == bottoms[1],
            "its first two bottoms must start with the same steps and streams",
        )
        steps, streams = bottoms[1]
        state, width = (1, streams, hidden), self.gates * hidden
        require(
            all(given == state for given in bottoms[len(bottoms) - exposed :]),
            f"each first state must have shape {list(state)}",
        )
        params: list[Shape] = [(width, math.prod(bottoms[0][2:])), (width,)]
        if self.has_static_input:
            require(bottoms[2][:1] == (streams,), "its static input needs an item for each stream")
            params.append((width, math.prod(bottoms[2][1:])))
        tops: list[Shape] = [(steps, streams, hidden), *[state] * exposed]
        return Shapes(tops, [*params, (width, hidden)], mixes_items=True)

    def fillers(self) -> list[FillerParameter]:
        weights, bias = self.settings.weight_filler, self.settings.bias_filler
        return [weights, bias, *[weights] * (2 + self.has_static_input), bias]

    def emit(self, site: Site) -> Tops:
        x, flags, *rest = site.bottoms
        driven = _times(x.reshape(0, 0, -1), site.param(0)) + site.param(1)
        if self.has_static_input:
            driven = driven + _times(rest.pop(0).op("Flatten"), site.param(2))
        recurrent_weights = site.param(2 + self.has_static_input)
        first = [state.squeeze(0) for state in rest] or site.states
        if not first:
            first = [site.graph.full([x.size(1), self.settings.num_output], 0)] * len(self.states)

        def advance(hidden: Value, *others: Value) -> tuple[list[Value], Value]:
            *memory, drive, flag = others
            gates = (hidden * flag).op("Gemm", recurrent_weights, drive, transB=1)
            states = self.step(gates, flag, *memory)
            return states, states[0]

        last, hidden = site.graph.scan(advance, first, [driven, flags.unsqueeze(2)])
        site.states[:] = last[: len(site.states)]
        return [hidden, *(state.unsqueeze(0) for state in last[: self.exposed])]

    def flops(self, bottoms: Bottoms, shapes: Shapes) -> int:
        steps, streams = bottoms[1]
        weights = [math.prod(shape) for shape in shapes.params if len(shape) == 2]
        static = weights.pop(1) if self.has_static_input else 0
        return 2 * streams * (steps * sum(weights) + static)


class LSTM(Recurrent):
    gates, states = 4, ("h", "c")

    def step(self, gates: Value, flags: Value, *memory: Value) -> list[Value]:
        admit, keep, show, candidate = gates.ops("Split", [np.float32] * 4, axis=1)
        cell = flags * keep.op("Sigmoid") * memory[0] + admit.op("Sigmoid") * candidate.op("Tanh")
        return [show.op("Sigmoid") * cell.op("Tanh"), cell]


class RNN(Recurrent):
    """Its top is not its hidden state, but one more layer on that."""

    gates, states = 1, ("h",)

    def step(self, gates: Value, flags: Value, *memory: Value) -> list[Value]:
        return [gates.op("Tanh")]

    def shapes(self, bottoms: Bottoms) -> Shapes:
        shapes, hidden = super().shapes(bottoms), self.settings.num_output
        shapes.params += [(hidden, hidden), (hidden,)]
        return shapes

    def emit(self, site: Site) -> Tops:
        tops: Any = super().emit(site)
        weights, bias = (site.param(index + self.has_static_input) for index in (3, 4))
        return [(_times(tops[0], weights) + bias).op("Tanh"), *tops[1:]]


def _times(x: Value, weights: Value) -> Value:
    return x.op("MatMul", weights.op("Transpose", perm=[1, 0]))
