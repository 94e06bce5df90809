"""PyTorch models, published. See ``core.runtime.servable``."""

from collections.abc import Sequence
from pathlib import Path

import torch
from google.protobuf import json_format

from outboard.errors import InvalidArgumentError, InvalidModelError
from outboard.pytorch.v1.pytorch_pb2 import LoadModelRequest, ModelOptions
from outboard.v1.tensor_pb2 import TensorSpec
from outboard.wire.tensors import Array
from outboard_workers.core.runtime.handles import LeaseObject
from outboard_workers.core.runtime.servable import Servable, only_file
from outboard_workers.pytorch import SPEC, loader
from outboard_workers.pytorch.base import private_api
from outboard_workers.pytorch.base.arrays import to_numpy, to_torch
from outboard_workers.pytorch.base.devices import CPU
from outboard_workers.pytorch.model.model import Model
from outboard_workers.pytorch.model.modules import Graph

#: Beside an ONNX file, VerifyOptions as JSON, such as {"tolerance": 0.01}.
_VERIFY_OPTIONS = "verify.json"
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

    def infer(self, inputs: Sequence[Array]) -> Sequence[Array]:
        tensors = list(map(to_torch, inputs))
        if self._device is not CPU:
            tensors = [tensor.to(self._device) for tensor in tensors]
        results = self._graph.run(tensors, training=False)
        if len(results) != len(self.outputs):  # TorchScript does not declare them.
            self.outputs = [TensorSpec(name=name, unknown_rank=True) for name in results]
        return list(map(to_numpy, results.values()))


def open_model(folder: Path, device: str, threads: int) -> Servable:
    if threads:
        torch.set_num_threads(threads)
    request = LoadModelRequest(options=ModelOptions(device=device))
    if (options := folder / _VERIFY_OPTIONS).exists():
        json_format.Parse(options.read_bytes(), request.verify)
    model, _ = loader.load(only_file(folder, SPEC.model_suffixes), request, None, folder)
    if not model.eval_graph:
        raise InvalidModelError(_TRAIN_ONLY)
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
