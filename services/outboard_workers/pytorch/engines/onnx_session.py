"""A published model that onnxruntime runs."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from outboard.errors import InvalidArgumentError, UnsupportedError
from outboard.v1.tensor_pb2 import TensorSpec
from outboard.wire.structures import flatten
from outboard.wire.tensors import Array
from outboard_workers.core.common.inputs import listing
from outboard_workers.core.runtime.servable import State
from outboard_workers.interchange.session import open_session, ops_on_cpu, recoded
from outboard_workers.pytorch.base.arrays import to_torch
from outboard_workers.pytorch.base.devices import memory_limit
from outboard_workers.pytorch.engines import ONNXRUNTIME, onnx_file
from outboard_workers.pytorch.engines.choice import Choice
from outboard_workers.pytorch.engines.eager import Eager

#: Those that onnxruntime's Python API takes and gives as arrays.
_ELEMENTS = (
    *("bool", "string", "float16", "float", "double"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
)
_FORMS = ("tensor({})", "seq(tensor({}))", "optional(tensor({}))", "optional(seq(tensor({})))")
_TYPES = {form.format(element) for form in _FORMS for element in _ELEMENTS}


class OnnxSession:
    """The specs stand for the file's inputs and outputs by position, so their names may differ."""

    stateful = False

    def __init__(
        self,
        path: Path,
        inputs: Sequence[TensorSpec],
        outputs: Sequence[TensorSpec],
        device: torch.device,
        threads: int,
    ) -> None:
        self._session = open_on(device, path, threads)
        takes, gives = self._session.get_inputs(), self._session.get_outputs()
        for value in (*takes, *gives):
            if value.type not in _TYPES:
                raise UnsupportedError(
                    f"{value.name!r} is {value.type}, which cannot be served through onnxruntime"
                )
        self.inputs, self.outputs = inputs, outputs
        self.properties = {"engine": ONNXRUNTIME}
        if device.type == "cuda" and (ops := ops_on_cpu(self._session)):
            self.properties["ops_on_cpu"] = listing(ops)
        self._feeds = [value.name for value in takes]
        self._fetches = [value.name for value in gives]
        self._declared = {spec.name: spec for spec in outputs}
        self._plain = all(
            value.type.startswith("tensor") and "string" not in value.type
            for value in (*takes, *gives)
        )

    def infer(self, inputs: Sequence[Array], state: State | None = None) -> Sequence[Array]:
        if not self._plain:
            inputs = list(map(_decoded, self.inputs, inputs))
        feeds = dict(zip(self._feeds, inputs, strict=True))
        results: list[Any] = self._session.run(self._fetches, feeds)
        if self._plain:
            return results
        # Each tensor of a sequence is an output, and an optional that is empty is none.
        named = flatten(dict(zip(self._declared, results, strict=True)))
        if list(named) != [spec.name for spec in self.outputs]:
            self.outputs = [
                self._declared.get(name) or TensorSpec(name=name, unknown_rank=True)
                for name in named
            ]
        return [recoded(each, str.encode) for each in named.values()]


class Export(OnnxSession):
    """A PyTorch model's export. It keeps the model's names and checks, and not its weights."""

    def __init__(
        self, path: Path, model: Eager, choice: Choice, device: torch.device, threads: int
    ) -> None:
        learnt = [TensorSpec(name=name, unknown_rank=True) for name in choice.outputs]
        super().__init__(path, model.inputs, model.outputs or learnt, device, threads)
        self.properties["engine_reason"] = choice.reason
        self._guard = model.graph.guard()

    def infer(self, inputs: Sequence[Array], state: State | None = None) -> Sequence[Array]:
        # The file would run on shapes for which the program's branches were never traced.
        self._guard({spec.name: to_torch(x) for spec, x in zip(self.inputs, inputs, strict=True)})
        return super().infer(inputs)


def open_on(device: torch.device, path: Path, threads: int) -> Any:
    if device.type != "cuda":
        return open_session(path, threads=threads)
    return open_session(path, threads=threads, gpu=device.index, gpu_bytes=memory_limit(device))


def open_file(path: Path, device: torch.device, threads: int) -> OnnxSession:
    with onnx_file.prepared(path) as file:
        model = OnnxSession(file.path, file.inputs, file.outputs, device, threads)
    model.properties |= {"engine_reason": "the model is an ONNX file", **_listed(file.classes)}
    return model


def _listed(classes: Mapping[str, Sequence[object]]) -> dict[str, str]:
    return {f"classes.{name}": json.dumps(labels) for name, labels in classes.items()}


def _decoded(spec: TensorSpec, array: Array) -> Any:
    try:
        return recoded(array, bytes.decode)
    except UnicodeDecodeError as error:
        raise InvalidArgumentError(f"input {spec.name!r} must be UTF-8 text: {error}") from None
