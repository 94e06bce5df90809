"""A .tflite file with the interpreter that runs it."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from outboard.errors import ExecutionError, InvalidArgumentError, InvalidModelError
from outboard.tflite.v1.tflite_pb2 import Signature
from outboard.wire.tensors import Array
from outboard_workers.core.runtime.handles import Held
from outboard_workers.core.runtime.operations import failing_as
from outboard_workers.tflite.flatbuffer import Flatbuffer
from outboard_workers.tflite.partition import Graph

_IDENTIFIER = b"TFL3"


class Model(Held):
    noun = "a model"

    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            if file.read(8)[4:] != _IDENTIFIER:
                raise InvalidModelError("this is not a TFLite model: it lacks the TFL3 identifier")
        with failing_as(InvalidModelError, "the TFLite runtime refuses this model"):
            # Both map the file, so it may be deleted afterwards.
            self._interpreter = Interpreter(model_path=str(path))
            self._file = Flatbuffer(path)
            self.subgraphs = self._file.subgraphs()
            self.signatures = {each.name: each for each in self._file.signatures()}
            self.input_aliases = self._file.input_aliases()
        self._graphs: dict[int, Graph] = {}
        #: The input shapes that the main subgraph is allocated for.
        self._allocated_for: list[tuple[int, ...]] | None = None
        self._inputs = [each["index"] for each in self._interpreter.get_input_details()]
        self._outputs = [each["index"] for each in self._interpreter.get_output_details()]

    def nbytes(self) -> int:
        return len(self._file.content)

    def graph(self, subgraph: int) -> Graph:
        if not 0 <= subgraph < len(self.subgraphs):
            raise InvalidArgumentError(
                f"there is no subgraph {subgraph} in a model of {len(self.subgraphs)}"
            )
        if subgraph not in self._graphs:
            self._graphs[subgraph] = self._file.graph(subgraph)
        return self._graphs[subgraph]

    def run(self, inputs: Sequence[Array]) -> list[tuple[str, Array]]:
        interpreter, shapes = self._interpreter, [array.shape for array in inputs]
        with failing_as(ExecutionError, "the model failed"):
            if shapes != self._allocated_for:
                self._allocated_for = None
                for index, shape in zip(self._inputs, shapes, strict=True):
                    interpreter.resize_tensor_input(index, shape)
                interpreter.allocate_tensors()
                self._allocated_for = shapes
            for index, array in zip(self._inputs, inputs, strict=True):
                interpreter.set_tensor(index, array)
            interpreter.invoke()
            return [
                (spec.name, _as_array(interpreter.get_tensor(index)))
                for spec, index in zip(self.subgraphs[0].outputs, self._outputs, strict=True)
            ]

    def run_signature(
        self, signature: Signature, inputs: Sequence[Array]
    ) -> list[tuple[str, Array]]:
        self._allocated_for = None
        arguments = {spec.name: array for spec, array in zip(signature.inputs, inputs, strict=True)}
        # The interpreter refuses to run its main subgraph while a runner exists, so none is kept.
        runner = self._interpreter.get_signature_runner(signature.name)
        try:
            results = runner(**arguments)
        except (RuntimeError, ValueError) as error:
            failure = str(error)
        else:
            return [(spec.name, _as_array(results[spec.name])) for spec in signature.outputs]
        del runner
        raise ExecutionError(f"the model failed: {failure}")


def _as_array(result: Array | bytes) -> Array:
    is_text = isinstance(result, bytes) or result.dtype.kind == "S"
    return np.asarray(result, object if is_text else None)
