"""A model under the names that Triton's config gives its inputs and outputs."""

from collections.abc import Mapping, Sequence
from copy import copy

from outboard.v1.tensor_pb2 import TensorSpec
from outboard_workers.core.runtime.servable import Servable


class Renamed:
    def __init__(
        self, model: Servable, inputs: Mapping[str, int], outputs: Mapping[str, int]
    ) -> None:
        self._model = model
        self._outputs = dict(outputs)
        self.inputs = _renamed(model.inputs, inputs)
        self.stateful = model.stateful
        self.infer = model.infer

    @property
    def outputs(self) -> Sequence[TensorSpec]:
        """Some models learn theirs only by running."""
        return _renamed(self._model.outputs, self._outputs)


def _renamed(specs: Sequence[TensorSpec], positions: Mapping[str, int]) -> list[TensorSpec]:
    renamed = list(map(copy, specs))
    # A config that uses any of the model's own names means them, whatever their order.
    if not positions.keys() & {spec.name for spec in specs}:
        for name, at in positions.items():
            if at < len(specs):
                renamed[at].name = name
    return renamed
