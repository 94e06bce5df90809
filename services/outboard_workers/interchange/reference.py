"""Runs a graph with onnxruntime, which its translations are checked against."""

from collections.abc import Iterator, Mapping
from functools import cached_property

import ml_dtypes
import onnxruntime

from outboard.errors import ExecutionError, UnsupportedError
from outboard.wire.tensors import Array
from outboard_workers.core.runtime.operations import failing_as
from outboard_workers.interchange.graph import Graph, Node
from outboard_workers.interchange.session import open_session, recoded

#: The only such type that onnxruntime gives to Python.
_FLOAT8 = "tensor(float8e4m3fn)"


class Reference:
    """Runs each node as it is written. It copies no weights, and does nothing until it runs."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        session, weights = self._session
        with failing_as(ExecutionError, "the ONNX model failed"):
            feeds = {v.name: recoded(inputs[v.name], bytes.decode) for v in self.graph.inputs}
            results = [recoded(each, str.encode) for each in session.run(None, weights | feeds)]
        return {  # It hands float8 back as its bits.
            port.name: each.view(ml_dtypes.float8_e4m3fn) if port.type == _FLOAT8 else each
            for port, each in zip(session.get_outputs(), results, strict=True)
        }

    def trace(self, inputs: Mapping[str, Array]) -> Iterator[tuple[Node, Array]]:
        """Each node in order, with its first output."""
        nodes = [node for node in self.graph.nodes if node.outputs and node.outputs[0]]
        values = Reference(self.graph.cut([node.outputs[0] for node in nodes])).run(inputs)
        return ((node, values[node.outputs[0]]) for node in nodes)

    def can_run(self) -> bool:
        """onnxruntime lacks many ops of opsets before 7, and some types of others."""
        try:
            return bool(self._session)
        except UnsupportedError:
            return False

    @cached_property
    def _session(self) -> tuple[onnxruntime.InferenceSession, dict[str, Array]]:
        skeleton, weights = self.graph.skeleton()
        return open_session(skeleton.SerializeToString(), optimize=False), weights


def as_given(given: Graph, upgraded: Graph) -> tuple[Reference, list[str]]:
    """The file as its owner has it, since an upgrade of its opset can be wrong too.

    Where onnxruntime cannot run that, it is the upgraded graph, with a warning.
    """
    if (reference := Reference(given)).can_run() or given.opset == upgraded.opset:
        return reference, []
    warning = (
        f"onnxruntime cannot run this file in its own opset, {given.opset}, so the upgrade to "
        f"opset {upgraded.opset} is not verified"
    )
    reference = Reference(upgraded)
    return reference, [warning] * reference.can_run()
