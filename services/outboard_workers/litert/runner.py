"""Runs and times a file that is held in memory, for the tools that write one."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from outboard.errors import ExecutionError, InvalidModelError
from outboard.tflite.v1.tflite_pb2 import InterpreterOptions, TensorInfo
from outboard.wire.tensors import Array
from outboard_workers.core.common.inputs import choose
from outboard_workers.core.runtime.operations import failing_as
from outboard_workers.interchange.tflite import for_interpreter, from_interpreter
from outboard_workers.litert.base import interpreter, quantization
from outboard_workers.litert.formats.model_file import Flatbuffer

_MIN_ROUNDS, _MAX_ROUNDS = 5, 200


class Runner:
    """One signature of a file, or its main subgraph, on one thread. State lasts between runs."""

    def __init__(
        self,
        content: bytes,
        signature: str = "",
        *,
        xnnpack: bool = True,
        keep: bool = False,
        delegate: Any = None,
    ) -> None:
        """``keep`` keeps each tensor's value for ``tensor``, and turns XNNPACK off."""
        self.file = Flatbuffer(content)
        options = InterpreterOptions(
            threads=1, builtin_kernels=not xnnpack, keep_intermediates=keep
        )
        with failing_as(InvalidModelError, "the TFLite runtime refuses this model"):
            self.interpreter = interpreter.make_interpreter(content, options, delegate)
        # Load on the machine adds little to a thread's CPU time, but an accelerator's is not in it.
        self._clock = time.perf_counter if delegate else time.thread_time
        self._shapes: list[tuple[int, ...]] | None = None
        graph = self.file.subgraphs[0]
        self.inputs: Sequence[TensorInfo] = graph.input_ports
        self.outputs: Sequence[TensorInfo] = graph.output_ports
        self._fed, self._fetched = graph.inputs, graph.outputs
        if signature:
            chosen = choose({s.name: s for s in self.file.signatures}, signature, "signature")
            self.inputs, self.outputs = chosen.ports(chosen.inputs), chosen.ports(chosen.outputs)
            self._fed, self._fetched = list(chosen.inputs.values()), list(chosen.outputs.values())
            graph = chosen.subgraph
        self._subgraph = graph.index
        # Only a signature's runner reaches another subgraph.
        self._call = self.interpreter.get_signature_runner(signature) if graph.index else None
        self._feeds: dict[str, Array] = {}

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """Stored values in and out, by name. Inputs are resized to what is given."""
        self._feeds = {i.spec.name: for_interpreter(inputs[i.spec.name]) for i in self.inputs}
        with failing_as(ExecutionError, "the model failed"):
            self._invoke()
            names = (info.spec.name for info in self.outputs)
            return dict(zip(names, map(self.tensor, self._fetched), strict=True))

    def run_real(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """As ``run``, but floats are quantized for a quantized input, and outputs dequantized."""
        stored = dict(inputs)
        for info in filter(quantization.is_quantized, self.inputs):
            if stored[name := info.spec.name].dtype.kind == "f":
                stored[name] = quantization.quantize(stored[name], info)
        results = self.run(stored)
        for info in filter(quantization.is_quantized, self.outputs):
            results[info.spec.name] = quantization.dequantize(results[info.spec.name], info)
        return results

    @property
    def last_inputs(self) -> list[Array]:
        """The stored values of the last run, in the order of ``inputs``."""
        return list(self._feeds.values())

    def tensor(self, number: int) -> Array:
        """A copy of an output of the last run or, with ``keep``, of any tensor of its subgraph."""
        try:
            return from_interpreter(self.interpreter.get_tensor(number, self._subgraph))
        except ValueError:  # It cannot copy a tensor that has no elements.
            details = self.interpreter.get_tensor_details(self._subgraph)
            empty = next((d for d in details if d["index"] == number and 0 in d["shape"]), None)
            if not empty:
                raise
            return from_interpreter(np.empty(empty["shape"], empty["dtype"]))

    def time_again(self) -> float:
        """The seconds that the last run takes when it is repeated."""
        with failing_as(ExecutionError, "the model failed"):
            return self._invoke()

    def _invoke(self) -> float:
        if not self._call:
            self._feed()
        start = self._clock()
        self._call(**self._feeds) if self._call else self.interpreter.invoke()
        return self._clock() - start

    def _feed(self) -> None:
        if (shapes := [array.shape for array in self._feeds.values()]) != self._shapes:
            self._shapes = None
            for number, shape in zip(self._fed, shapes, strict=True):
                self.interpreter.resize_tensor_input(number, shape)
            self.interpreter.allocate_tensors()
            self._shapes = shapes
        for number, array in zip(self._fed, self._feeds.values(), strict=True):
            self.interpreter.set_tensor(number, array)


def latencies(
    runners: Sequence[Runner], seconds: float = 0.3, between: Callable[[], None] = lambda: None
) -> list[float]:
    """The best time of each one's last run, repeated for about ``seconds`` in all.

    They take turns, so that a change in the machine's load falls on all alike, and the best time
    is the one that load disturbed least.
    """
    rounds: list[list[float]] = []
    spent = 0.0
    while len(rounds) < _MIN_ROUNDS or (spent < seconds and len(rounds) < _MAX_ROUNDS):
        between()
        rounds.append([runner.time_again() for runner in runners])
        spent += sum(rounds[-1])
    return [min(times) for times in zip(*rounds, strict=True)]
