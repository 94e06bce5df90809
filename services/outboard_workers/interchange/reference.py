"""Runs a graph with onnxruntime, which is the truth that its translations are held to."""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import onnxruntime

from outboard.errors import ExecutionError, UnsupportedError
from outboard.wire.tensors import Array
from outboard_workers.core.common.cpus import default_threads
from outboard_workers.core.runtime.operations import failing_as
from outboard_workers.interchange.graph import Graph, Node

_FATAL_ONLY = 4


def open_session(
    model: bytes, *, threads: int = 0, optimize: bool = True
) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or default_threads()
    options.log_severity_level = _FATAL_ONLY  # Its errors go to the caller.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_cpu_mem_arena = False
    with failing_as(UnsupportedError, "onnxruntime cannot run this model"):
        return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


class Reference:
    """Runs each node as it is written. It copies no weights, and does nothing until it runs."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        session, weights = self._session
        with failing_as(ExecutionError, "the ONNX model failed"):
            feeds = {v.name: _recoded(inputs[v.name], bytes.decode) for v in self._graph.inputs}
            results = [_recoded(each, str.encode) for each in session.run(None, weights | feeds)]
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


def _recoded(array: Any, recode: Callable[[Any], Any]) -> Any:
    """Our strings are bytes, and onnxruntime would take the ``repr`` of those for the text."""
    is_text = isinstance(array, np.ndarray) and array.dtype.hasobject
    return np.array([*map(recode, array.flat)], object).reshape(array.shape) if is_text else array
