"""An ONNX graph as a model with train and eval modes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from outboard.errors import InvalidArgumentError, InvalidModelError
from outboard.pytorch.v1.pytorch_pb2 import OnnxOptions
from outboard.v1.verification_pb2 import Verification
from outboard.wire.tensors import Array
from outboard_workers.core.runtime.agreement import Values
from outboard_workers.core.runtime.operations import failing_as
from outboard_workers.core.runtime.verification import Verifier
from outboard_workers.interchange import reading
from outboard_workers.interchange.graph import Graph as OnnxGraph
from outboard_workers.interchange.reference import Reference
from outboard_workers.pytorch.base.arrays import to_numpy, to_torch
from outboard_workers.pytorch.model.modules import Graph
from outboard_workers.pytorch.onnx import classifier_head, parameters, rewrites
from outboard_workers.pytorch.onnx.interpreter import Program
from outboard_workers.pytorch.onnx.ops import OPS
from outboard_workers.pytorch.onnx.origin import Origin


def load(
    path: Path,
    options: OnnxOptions,
    device: torch.device,
    make_room: Callable[[int], None],
    folder: Path | None,
) -> tuple["Imported", list[str], Origin]:
    """A file's graph as the caller asked, the arrays of its new last layer, and what it was."""
    if options.HasField("classes") and not options.classes:
        raise InvalidArgumentError("a last layer needs at least one class")
    given = reading.read(path, options.outputs, folder=folder, upgrade=False)
    upgraded, new = reading.upgraded(given), list[str]()
    with failing_as(InvalidModelError, "this ONNX model is not valid"):
        graph = OPS.lowered(upgraded := rewrites.in_eval_form(upgraded))
        graph = rewrites.with_stored_shapes(rewrites.untied(graph))
        make_room(sum(array.nbytes for array in graph.arrays.values()))
        with_old_head = graph if options.logits or options.classes else None
        if options.logits:
            graph = classifier_head.with_logits(graph)
        if options.classes:
            graph, new = classifier_head.with_classes(graph, options.classes, make_room)
        graph = rewrites.with_dynamic_batch(graph)
    return Imported(graph, device), new, Origin(given, upgraded, with_old_head)


class Imported(Graph):
    format = "onnx"

    def __init__(self, graph: OnnxGraph, device: torch.device) -> None:
        with failing_as(InvalidModelError, "PyTorch cannot take this ONNX model"):
            trainable, self._statistics = parameters.classify(graph)
            own = {name: graph.arrays[name].copy() for name in (*trainable, *self._statistics)}
            tensors = {name: to_torch(array).to(device) for name, array in own.items()}
            self.module = self._weights = _Weights(tensors, self._statistics)
            for name, parameter in self._weights.named_parameters():
                parameter.requires_grad_(trainable[name])
            self._program = Program(graph, device, list(own))
        # On the CPU, these arrays are the tensors' memory, so that the weights are held once.
        self._graph = replace(graph, arrays={**graph.arrays, **own})
        self.inputs, self.outputs = graph.input_specs, graph.output_specs
        self.probabilities = classifier_head.made_by(graph, "Softmax")
        self._device = device

    def run(
        self, inputs: Mapping[str, Any], training: bool, located: bool = False
    ) -> dict[str, Any]:
        ordered = [inputs[spec.name] for spec in self.inputs]
        results = self._program.run(ordered, self._weights.tensors(), training, located)
        return {spec.name: value for spec, value in zip(self.outputs, results, strict=True)}

    def statistics(self) -> list[str]:
        return self._statistics

    def serialize(self) -> bytes:
        return self.as_onnx().model().SerializeToString()

    def as_onnx(self) -> OnnxGraph:
        """With its present weights."""
        weights = {name: to_numpy(value) for name, value in self.module.state_dict().items()}
        trainable = dict.fromkeys(self._graph.arrays, False)
        trainable.update((name, t.requires_grad) for name, t in self.module.named_parameters())
        return replace(self._graph, arrays={**self._graph.arrays, **weights}, trainable=trainable)

    def verify(self, verifier: Verifier, origin: Origin) -> Verification:
        ours = partial(self.infer, device=self._device)
        return origin.check(verifier, self.as_onnx(), ours, self.layers)

    def layers(
        self, sample: Values, source: OnnxGraph | None = None
    ) -> Iterator[tuple[str, Array, Array]]:
        """Each node's name, its value in onnxruntime, and its value here."""
        inputs = [to_torch(sample[spec.name]).to(self._device) for spec in self.inputs]
        ours: dict[str, torch.Tensor] = {}
        with torch.no_grad():
            self._program.run(inputs, self._weights.tensors(), False, watch=ours.update)
        for node, theirs in Reference(source or self.as_onnx()).trace(sample):
            if node.outputs[0] in ours:
                yield node.name, theirs, to_numpy(ours[node.outputs[0]])


class _Weights(torch.nn.Module):
    """Reports its tensors under any names. A module's own cannot hold a dot, or be "training"."""

    def __init__(self, tensors: Mapping[str, torch.Tensor], buffers: Sequence[str]) -> None:
        super().__init__()
        self._names = {str(slot): name for slot, name in enumerate(tensors)}
        untrained = set(buffers)
        for slot, name in self._names.items():
            if name in untrained:
                self.register_buffer(slot, tensors[name])
            else:
                self.register_parameter(slot, torch.nn.Parameter(tensors[name]))

    def tensors(self) -> dict[str, torch.Tensor]:
        return {name: getattr(self, slot) for slot, name in self._names.items()}

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, Any]]:
        return ((self._names[slot], t) for slot, t in super().named_parameters(*args, **kwargs))

    def named_buffers(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, torch.Tensor]]:
        return ((self._names[slot], t) for slot, t in super().named_buffers(*args, **kwargs))

    def state_dict(self, *_: Any, keep_vars: bool = False, **__: Any) -> Any:
        return {name: t if keep_vars else t.detach() for name, t in self.tensors().items()}
