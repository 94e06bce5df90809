"""Times parts of a main subgraph by themselves, on the values that they get in a real run."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache

from outboard.errors import ExecutionError, OutboardError
from outboard_workers.core.runtime.sample_inputs import candidate_inputs
from outboard_workers.litert.formats import packing
from outboard_workers.litert.formats.editable import Node, Tensor
from outboard_workers.litert.formats.model_file import specs_of
from outboard_workers.litert.runner import Runner, latencies

#: For each node. A slower one still gets five runs.
_NODE_SECONDS = 0.001


class Profiler:
    """On one thread, with XNNPACK where it applies."""

    def __init__(self, content: bytes, between: Callable[[], None]) -> None:
        """Raises an OutboardError if the model cannot run on random inputs."""
        self._between = between
        self._whole = _after_a_run(content)
        self._model = packing.unpack(self._whole.file)
        self._graph = self._model.subgraphs[0]
        self._numbers = {tensor: number for number, tensor in enumerate(self._graph.numbered)}
        self._unpacked = self._whole.file.subgraphs[0].unpackers

    def nodes(self, indices: Iterable[int]) -> dict[int, float]:
        """One that cannot run alone is left out, and so is one that only unpacks weights."""
        seconds, unpackers = {}, set(self._unpacked.values())
        for index in (each for each in indices if each not in unpackers):
            self._between()
            if self._whole.file.subgraphs[0].graph.nodes[index].might_have_side_effect:
                continue
            with suppress(OutboardError, TypeError, ValueError):  # An input has no value to copy.
                (seconds[index],) = latencies(
                    [self._alone(self._graph.nodes[index])], _NODE_SECONDS
                )
        return seconds

    def in_turn(self, pieces: Iterable[tuple[bytes, Sequence[int]]]) -> list[float]:
        """For files that are parts of the model, each with the numbers of the tensors it reads."""
        return latencies([self._ready(*each) for each in pieces], between=self._between)

    def _alone(self, node: Node) -> Runner:
        fed: dict[Tensor, int] = {}

        @cache
        def as_it_was(tensor: Tensor) -> Tensor:
            if tensor.is_constant or tensor.variable:
                return tensor
            value = self._whole.tensor(number := self._numbers[tensor])
            if number in self._unpacked:
                return Tensor.constant(tensor.name, value)
            fed[sized := tensor.like(tensor.name, shape=value.shape)] = number
            return sized

        alone = replace(node, inputs=[each and as_it_was(each) for each in node.inputs])
        content = packing.pack(self._model.extract([alone], list(fed)))
        return self._ready(content, list(fed.values()))

    def _ready(self, content: bytes, inputs: Sequence[int]) -> Runner:
        runner = Runner(content)
        names = (info.spec.name for info in runner.inputs)
        runner.run(dict(zip(names, map(self._whole.tensor, inputs), strict=True)))
        return runner


def _after_a_run(content: bytes) -> Runner:
    failure: OutboardError = ExecutionError("its inputs are too large")
    for inputs in candidate_inputs(specs_of(Runner(content).inputs), batch=1):
        try:
            (runner := Runner(content, keep=True)).run(inputs)
        except ExecutionError as error:
            failure = error
        else:
            return runner
    raise failure
