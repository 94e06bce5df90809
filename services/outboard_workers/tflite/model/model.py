"""A .tflite file with the interpreter that runs it."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from outboard.errors import ExecutionError, InvalidArgumentError, InvalidModelError
from outboard.tflite.v1.tflite_pb2 import InterpreterOptions, TensorInfo
from outboard.wire.tensors import Array
from outboard_workers.core.common.inputs import choose
from outboard_workers.core.common.scratch import Backup
from outboard_workers.core.runtime.handles import LeaseObject
from outboard_workers.core.runtime.objects import StoredFile
from outboard_workers.core.runtime.operations import failing_as
from outboard_workers.interchange.tflite import for_interpreter, from_interpreter
from outboard_workers.litert.base import interpreter
from outboard_workers.litert.formats.model_file import Flatbuffer, Signature, require_tflite

#: What the interpreter says of an output with no elements, if it had some in an earlier run.
_EMPTIED = "Invalid tensor size"


@dataclass(frozen=True)
class Interface:
    inputs: Sequence[TensorInfo]
    outputs: Sequence[TensorInfo]
    #: More names for the positions of inputs.
    aliases: Mapping[str, int] = field(default_factory=dict)


class Runnable(LeaseObject, ABC):
    noun = "a model"

    @abstractmethod
    def interface(self, signature: str) -> Interface: ...

    @abstractmethod
    def run(self, inputs: Sequence[Array], signature: str = "") -> list[Array]: ...

    @abstractmethod
    def reset(self) -> None: ...


class Model(Runnable):
    def __init__(self, path: Path, options: InterpreterOptions) -> None:
        require_tflite(path)
        # A name of its own for the file, which outlasts the upload.
        self._stored = StoredFile()
        self._stored.path.unlink()
        os.link(path, self._stored.path)
        self._backup = Backup(self._stored.path)
        self.options = InterpreterOptions.FromString(options.SerializeToString())
        self.file = Flatbuffer(self.path)
        if interpreter.IS_LEGACY:
            self.file.verify()
            interpreter.rehearse_loading(self.path)
        self._interfaces = self._find_interfaces()
        self.reset()
        #: What each real delegate said about each subgraph.
        self.verdicts: dict[tuple[str, int], object] = {}

    @property
    def path(self) -> Path:
        self._backup.restore()
        return self._stored.path

    def nbytes(self) -> int:
        return len(self.file.content)

    def close(self) -> None:
        self._backup.close()
        self._stored.close()

    def reset(self) -> None:
        """A new interpreter, because the runtime's own reset leaves resources as they are."""
        with failing_as(InvalidModelError, "the TFLite runtime refuses this model"):
            self._interpreter = interpreter.make_interpreter(self.path, self.options)
        #: The input shapes that the main subgraph is allocated for.
        self._allocated_for: list[tuple[int, ...]] | None = None
        self._has_run = False

    def interface(self, signature: str) -> Interface:
        return choose(self._interfaces, signature, "signature") if signature else self._main

    def run(self, inputs: Sequence[Array], signature: str = "") -> list[Array]:
        inputs = list(map(for_interpreter, inputs))
        if signature:
            return self._run_signature(inputs, signature)
        main = self.file.subgraphs[0]
        with failing_as(ExecutionError, "the model failed"):
            self._allocate([array.shape for array in inputs])
            for number, array in zip(main.inputs, inputs, strict=True):
                self._interpreter.set_tensor(number, array)
            self._interpreter.invoke()
            self._has_run = True
            try:
                return [from_interpreter(self._interpreter.get_tensor(n)) for n in main.outputs]
            except ValueError:  # See _EMPTIED. Any other cause comes again.
                return [self._output(each, 0) for each in self._interpreter.get_output_details()]

    def read_tensor(self, number: int) -> Array:
        tensors = self.file.subgraphs[0].tensors
        if not 0 <= number < len(tensors):
            raise InvalidArgumentError(f"there is no tensor {number} among {len(tensors)}")
        info = tensors[number]
        if not info.constant and not self._has_run:
            raise InvalidArgumentError(
                f"tensor {number} is in the main subgraph, and has no value until that has run"
            )
        if not (info.constant or info.variable or self.options.keep_intermediates):
            raise InvalidArgumentError(f"tensor {number} is not kept; load with keep_intermediates")
        with failing_as(ExecutionError, f"cannot read tensor {number}"):
            return from_interpreter(self._interpreter.get_tensor(number))

    def _find_interfaces(self) -> dict[str, Interface]:
        main = self.file.subgraphs[0]
        self._main = Interface(main.input_ports, main.output_ports, self.file.aliases(0))
        return {
            each.name: Interface(each.ports(each.inputs), each.ports(each.outputs))
            for each in self.file.signatures
        }

    def _allocate(self, shapes: list[tuple[int, ...]]) -> None:
        if shapes != self._allocated_for:
            self._allocated_for, self._has_run = None, False
            for number, shape in zip(self.file.subgraphs[0].inputs, shapes, strict=True):
                self._interpreter.resize_tensor_input(number, shape)
            self._interpreter.allocate_tensors()
            self._allocated_for = shapes

    def _run_signature(self, inputs: Sequence[Array], name: str) -> list[Array]:
        self._allocated_for = None
        signature = next(each for each in self.file.signatures if each.name == name)
        # The interpreter refuses to run its main subgraph while a runner exists, so none may be
        # kept, even by a traceback.
        try:
            outputs = self._call(signature, inputs)
        except (RuntimeError, ValueError) as error:
            failure = str(error)
        else:
            self._has_run |= not signature.subgraph.index
            return outputs
        raise ExecutionError(f"the model failed: {failure}")

    def _call(self, signature: Signature, inputs: Sequence[Array]) -> list[Array]:
        runner = self._interpreter.get_signature_runner(signature.name)
        try:
            results = runner(**dict(zip(signature.inputs, inputs, strict=True)))
        except ValueError as error:
            if _EMPTIED not in str(error):
                raise
            details = runner.get_output_details()
            return [self._output(details[n], signature.subgraph.index) for n in signature.outputs]
        return [from_interpreter(results[name]) for name in signature.outputs]

    def _output(self, details: Mapping[str, Any], subgraph: int) -> Array:
        if 0 in details["shape"]:
            return from_interpreter(np.empty(details["shape"], details["dtype"]))
        return from_interpreter(self._interpreter.get_tensor(details["index"], subgraph))
