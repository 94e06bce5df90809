"""Runs a graph with onnxruntime, which its translations are checked against."""

from collections.abc import Iterator, Mapping
from functools import cached_property

import onnxruntime

from outboard.errors import ExecutionError
from outboard.wire.tensors import Array
from outboard_workers.core.runtime.operations import failing_as
from outboard_workers.interchange.graph import Graph, Node
from outboard_workers.interchange.session import open_session, recoded


class Reference:
    """Runs each node as it is written. It copies no weights, and does nothing until it runs."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        session, weights = self._session
        with failing_as(ExecutionError, "the ONNX model failed"):
            feeds = {v.name: recoded(inputs[v.name], bytes.decode) for v in self._graph.inputs}
            results = [recoded(each, str.encode) for each in session.run(None, weights | feeds)]
        return {value.name: each for value, each in zip(self._graph.outputs, results, strict=True)}

    def trace(self, inputs: Mapping[str, Array]) -> Iterator[tuple[Node, Array]]:
        """Each node in order, with its first output."""
        nodes = [node for node in self._graph.nodes if node.outputs and node.outputs[0]]
        values = Reference(self._graph.cut([node.outputs[0] for node in nodes])).run(inputs)
        return ((node, values[node.outputs[0]]) for node in nodes)

    @cached_property
    def _session(self) -> tuple[onnxruntime.InferenceSession, dict[str, Array]]:
        skeleton, weights = self._graph.skeleton()
        return open_session(skeleton.SerializeToString(), optimize=False), weights
