"""A net as Caffe builds it: the layers of one state, their blobs' shapes, and their weights.

A mistake in a net does not raise. Each problem is recorded, and the rest is still built.
"""

from collections.abc import Iterable, Mapping

from outboard.caffe.v1.schema_pb2 import TEST, NetState
from outboard.errors import InvalidArgumentError
from outboard.wire.tensors import element_count
from outboard_workers.caffe.layers.base import Shape
from outboard_workers.caffe.layers.losses import Loss
from outboard_workers.caffe.messages.problems import Problem, Severity
from outboard_workers.caffe.messages.reflection import suggestion
from outboard_workers.caffe.model import forks
from outboard_workers.caffe.model.connect import Wiring
from outboard_workers.caffe.model.loader import Source
from outboard_workers.caffe.model.nodes import Layer, Param, Version
from outboard_workers.caffe.model.weights import load_weights
from outboard_workers.core.common.inputs import listing


class Net:
    """It never changes. Other weights or input shapes make another, which shares the arrays."""

    def __init__(self, source: Source, state: NetState, input_shapes: Mapping[str, Shape]) -> None:
        self.source, self.state, self.input_shapes = source, state, input_shapes
        for shape in input_shapes.values():
            element_count(shape)
        wiring = Wiring(source, state, input_shapes)
        self.layers = wiring.layers
        #: The layers, and the writes that reach other blobs through shared memory.
        self.steps = wiring.steps
        #: Each blob as it is after a whole pass.
        self.blobs = wiring.blobs
        self.inputs = wiring.inputs
        self.outputs = sorted(self.blobs.keys() - wiring.readers.keys())
        findings = forks.net_findings(source.definition, wiring.suggest)
        self.own_problems = [Problem(*each) for each in findings]
        self._named = {layer.name: layer for layer in reversed(self.layers)}
        self._named |= {layer.name: layer for layer in reversed(self.layers) if layer.params}
        load_weights(self.layers, self._named, source.weights)
        if pinned := [e.name for e in self.layers if e.behaviour.testing != (state.phase == TEST)]:
            note = f"{len(pinned)} layers, from {pinned[0]!r} on, set their own phase, and keep it"
            self.own_problems.append(Problem(Severity.WARNING, note))
        for name in input_shapes.keys() - self.inputs.keys():
            raise InvalidArgumentError(
                f"the net has no input {name!r}; its inputs are {listing(self.inputs)}"
            )

    @property
    def blob_shapes(self) -> dict[str, Shape | None]:
        """With the top that Caffe gives a loss that has none, under the name that Caffe shows."""
        shapes = {name: version.shape for name, version in self.blobs.items()}
        if any(isinstance(e.behaviour, Loss) and not e.writes for e in self.layers):
            shapes["(automatic)"] = ()
        return shapes

    @property
    def problems(self) -> list[Problem]:
        of_layers = (problem for layer in self.layers for problem in layer.problems)
        return sorted([*self.source.problems, *self.own_problems, *of_layers], key=lambda p: p.line)

    @property
    def params(self) -> list[Param]:
        return list(dict.fromkeys(param for layer in self.layers for param in layer.params))

    def layer(self, name: str) -> Layer:
        """Of several with one name, the first that learns anything, which gets the weights."""
        if name not in self._named:
            hint = suggestion(name, self._named)
            raise InvalidArgumentError(f"the net has no layer {name!r}{hint}")
        return self._named[name]

    def resized(self, shapes: Mapping[str, Shape]) -> "Net":
        if all(name in self.inputs and self.inputs[name].shape == shapes[name] for name in shapes):
            return self
        return Net(self.source, self.state, {**self.input_shapes, **shapes})

    def upstream(self, wanted: Iterable[Version]) -> tuple[list[Layer], list[Version]]:
        """The steps and the inputs that some blobs depend on."""
        needed, steps = set(wanted), []
        for step in reversed(self.steps):
            if any(version in needed and not version.is_input for version in step.writes):
                needed.update(step.reads)
                steps.append(step)
        return steps[::-1], [version for version in self.inputs.values() if version in needed]

    def layers_among(self, steps: Iterable[Layer]) -> list[Layer]:
        wanted = set(steps)
        return [layer for layer in self.layers if layer in wanted]


def build(source: Source, asked: NetState, input_shapes: Mapping[str, Shape]) -> Net:
    """As in Caffe, the caller's phase and level win over the file's, and stages add up."""
    state = NetState()
    state.MergeFrom(source.definition.state)
    state.phase = asked.phase
    state.MergeFrom(asked)
    return Net(source, state, input_shapes)
