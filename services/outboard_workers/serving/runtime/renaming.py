"""A model under the names that Triton's config gives its inputs and outputs."""

from collections.abc import Mapping, Sequence
from copy import copy

from outboard.v1.tensor_pb2 import TensorSpec
from outboard.wire.tensors import Array
from outboard_workers.core.runtime.servable import Servable, State


class Renamed:
    def __init__(
        self, model: Servable, inputs: Mapping[str, int], outputs: Mapping[str, int]
    ) -> None:
        self._model = model
        self._positions = dict(outputs)
        self._outputs = model.outputs, renamed(model.outputs, outputs)
        self.inputs = renamed(model.inputs, inputs)
        self.stateful = model.stateful
        self._own_names = {a.name: b.name for a, b in zip(self.inputs, model.inputs, strict=True)}

    @property
    def outputs(self) -> Sequence[TensorSpec]:
        """Some models learn theirs only by running."""
        if (own := self._model.outputs) is not self._outputs[0]:
            self._outputs = own, renamed(own, self._positions)
        return self._outputs[1]

    def infer(
        self, inputs: Sequence[Array], state: State | None = None, *names: Sequence[str]
    ) -> Sequence[Array]:
        own = ([self._own_names.get(name, name) for name in each] for each in names)
        return self._model.infer(inputs, state, *own)


def renamed(specs: Sequence[TensorSpec], positions: Mapping[str, int]) -> list[TensorSpec]:
    result = list(map(copy, specs))
    # A config that uses any of the model's own names means them, whatever their order.
    if not positions.keys() & {spec.name for spec in specs}:
        for name, at in positions.items():
            if at < len(specs):
                result[at].name = name
    return result
