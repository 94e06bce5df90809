"""PyTorch models, published. See ``core.runtime.servable``."""

from collections.abc import Sequence
from pathlib import Path

import torch
from google.protobuf import json_format

from outboard.errors import InvalidArgumentError, InvalidCheckpointError, InvalidModelError
from outboard.pytorch.v1.pytorch_pb2 import LoadModelRequest, ModelOptions
from outboard.v1.publish_pb2 import ModelSettings
from outboard.v1.tensor_pb2 import TensorSpec
from outboard.wire.tensors import Array
from outboard_workers.core.common.optional_inputs import expected_inputs
from outboard_workers.core.runtime.handles import LeaseObject
from outboard_workers.core.runtime.servable import Servable, State, only_file, refuse_signature
from outboard_workers.pytorch import SPEC, loader
from outboard_workers.pytorch.base import private_api
from outboard_workers.pytorch.base.arrays import to_numpy, to_value
from outboard_workers.pytorch.model import weights
from outboard_workers.pytorch.model.model import Model
from outboard_workers.pytorch.model.modules import Graph
from outboard_workers.pytorch.model.state import ModuleState
from outboard_workers.pytorch.training import checkpoint

#: Beside an ONNX file, VerifyOptions as JSON, such as {"tolerance": 0.01}.
_VERIFY_OPTIONS = "verify.json"
#: Only safetensors can be read. The others are here to be refused, and not passed over.
_WEIGHTS = (".safetensors", ".ckpt", "pytorch_model.bin")
_TRAIN_ONLY = (
    "the model has train mode built in, so its answers would be random or depend on other "
    "requests; export it in eval mode, or write both modes with 'outboard export'"
)


class Published:
    def __init__(self, graph: Graph, device: torch.device) -> None:
        self._graph = graph
        self._device = device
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
        values = {key: to_value(x, self._device) for key, x in zip(keys, inputs, strict=True)}
        if self.stateful:
            self._state.restore(state)
        results = self._graph.run(values, training=False)
        if self.stateful and state is not None:
            state.update(self._state.read())
        if list(results) != self._output_names:  # TorchScript does not declare them.
            self._output_names = list(results)
            self.outputs = [TensorSpec(name=name, unknown_rank=True) for name in results]
        return list(map(to_numpy, results.values()))


def open_model(folder: Path, settings: ModelSettings) -> Servable:
    refuse_signature(settings, "a PyTorch model")
    if settings.threads:
        torch.set_num_threads(settings.threads)
    request = LoadModelRequest(options=ModelOptions(device=settings.device))
    if (options := folder / _VERIFY_OPTIONS).exists():
        json_format.Parse(options.read_bytes(), request.verify)
    model, _ = loader.load(only_file(folder, SPEC.model_suffixes), request, None, folder)
    if not model.eval_graph:
        raise InvalidModelError(_TRAIN_ONLY)
    _load_weights(model, folder)
    private_api.remember_guards(model.eval_graph.module)
    torch.set_grad_enabled(False)  # The process does nothing else.
    return Published(model.eval_graph, model.device)


def save_model(held: LeaseObject, folder: Path) -> None:
    if not isinstance(held, Model):
        raise InvalidArgumentError(f"only a model can be published, and this is {held.noun}")
    if not held.eval_graph:
        raise InvalidModelError(_TRAIN_ONLY)
    held.save(folder / f"model.{held.eval_graph.format}")
    if held.eval_graph.format == "onnx":  # The lease verified it, as its caller asked.
        (folder / _VERIFY_OPTIONS).write_text('{"skip": true}')


def _load_weights(model: Model, folder: Path) -> None:
    """Weights that lie beside a model are meant to replace its own."""
    if any(path.name.lower().endswith(_WEIGHTS) for path in folder.iterdir()):
        file = only_file(folder, _WEIGHTS)
        targets = model.module.state_dict(keep_vars=True)
        try:
            weights.compare(targets, given := checkpoint.weights_in(*weights.read(file)))
        except InvalidCheckpointError as error:
            raise InvalidModelError(f"{file.name} cannot be used: {error.message}") from None
        weights.overwrite(targets, given)
