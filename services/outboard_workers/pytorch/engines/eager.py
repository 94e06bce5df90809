"""A published model that PyTorch runs, op by op."""

from collections.abc import Sequence

import torch

from outboard.v1.tensor_pb2 import TensorSpec
from outboard.wire.tensors import Array
from outboard_workers.core.common.optional_inputs import expected_inputs
from outboard_workers.core.runtime.servable import State
from outboard_workers.pytorch.base.arrays import code_of, to_numpy, to_value
from outboard_workers.pytorch.engines import EAGER
from outboard_workers.pytorch.model.modules import Graph
from outboard_workers.pytorch.model.state import ModuleState


class Eager:
    def __init__(self, graph: Graph, device: torch.device, float_type: torch.dtype) -> None:
        self.graph = graph
        self.device = device
        self.float_type = code_of(float_type)
        self.properties = {"engine": EAGER}
        self.inputs = graph.inputs
        self.outputs = graph.outputs
        self._required = [spec.name for spec in graph.inputs if not spec.optional]
        self._output_names = [spec.name for spec in graph.outputs]
        self._state = ModuleState(graph.module, graph.method)
        self.stateful = bool(self._state)

    def infer(
        self, inputs: Sequence[Array], state: State | None = None, names: Sequence[str] = ()
    ) -> Sequence[Array]:
        keys = [s.name for s in expected_inputs(self.inputs, names)] if names else self._required
        values = {key: to_value(x, self.device) for key, x in zip(keys, inputs, strict=True)}
        if self.stateful:
            self._state.restore(state)
        results = self.graph.run(values, training=False)
        if self.stateful and state is not None:
            state.update(self._state.read())
        if list(results) != self._output_names:  # TorchScript does not declare them.
            self._output_names = list(results)
            self.outputs = [TensorSpec(name=name, unknown_rank=True) for name in results]
        return list(map(to_numpy, results.values()))
