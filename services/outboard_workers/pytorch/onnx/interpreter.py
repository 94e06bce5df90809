"""Runs an ONNX graph with PyTorch's operators, one node after another."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import onnx
import torch

from outboard.errors import ExecutionError, OutboardError
from outboard_workers.interchange.graph import Graph, Node, captured, reads
from outboard_workers.interchange.reading import subgraph
from outboard_workers.pytorch.base import private_api
from outboard_workers.pytorch.base.arrays import to_torch
from outboard_workers.pytorch.dispatch.location import LOCATION
from outboard_workers.pytorch.onnx.ops import OPS

Values = dict[str, torch.Tensor]


def _bodies(node: Node) -> dict[str, onnx.GraphProto]:
    return {name: g for name, g in node.attributes.items() if isinstance(g, onnx.GraphProto)}


class Program:
    """The arrays that are named in ``weights`` are given to each run. The others are constants."""

    def __init__(self, graph: Graph, device: torch.device, weights: Sequence[str] = ()) -> None:
        self._inputs = [value.name for value in graph.inputs]
        self._outputs = [value.name for value in graph.outputs]
        self._constants = {
            name: to_torch(graph.arrays[name]).to(device) for name in graph.arrays.keys() - weights
        }
        self._steps = [_Step(node, graph.opset, device, self._constants) for node in graph.nodes]
        known = set(self._constants)
        for step in self._steps:
            if step.node.op in ("Shape", "Size") or known.issuperset(step.reads):
                step.is_static = True
                known.update(step.node.outputs)
        needed = set(self._outputs)
        for step in reversed(self._steps):
            step.last_uses = tuple({*step.reads, *step.node.outputs} - needed)
            needed.update(step.reads)

    def run(
        self,
        inputs: Sequence[torch.Tensor],
        weights: Mapping[str, torch.Tensor],
        training: bool,
        located: bool = False,
        watch: Callable[[Values], None] | None = None,
    ) -> list[torch.Tensor]:
        """``watch`` is shown the results of each node."""
        values = {**self._constants, **weights, **dict(zip(self._inputs, inputs, strict=True))}
        for step in self._steps:
            if located:
                LOCATION.module = step.node.name
                # A dry run has no numbers, and needs those of shapes.
                with private_api.without_modes() if step.is_static else nullcontext():
                    results = step(values, training)
                LOCATION.label_history(results)
            else:
                results = step(values, training)
            values.update(results)
            if watch:
                watch(results)
            for name in step.last_uses:
                values.pop(name, None)
        return [values[name] for name in self._outputs]


class _Step:
    def __init__(self, node: Node, opset: int, device: torch.device, constants: Values) -> None:
        self.node, self.reads = node, reads(node.proto)
        #: It depends on nothing but constants and shapes.
        self.is_static = False
        #: The values that no later step needs.
        self.last_uses: tuple[str, ...] = ()
        op = OPS[node.op]
        self._function = partial(op.function, **op.arguments(node, device=device))
        self._has_modes = "training" in op.keywords
        self._bodies = {
            name: (Program(subgraph(body, opset), device), captured(body))
            for name, body in _bodies(node).items()
        }
        #: For each input: its name and what reads it, or no name and what to pass.
        self._inputs: list[tuple[str, Any]] = []
        for position, name in enumerate(node.inputs):
            reader = op.settings.get(position) if name else None
            if reader and name in constants:
                self._inputs.append(("", reader(constants[name])))
            else:
                self._inputs.append((name, reader))

    def __call__(self, values: Values, training: bool) -> Values:
        keywords: dict[str, Any] = {"training": training} if self._has_modes else {}
        for name, (body, outer) in self._bodies.items():
            keywords[name] = partial(_run_body, body, [values[each] for each in outer], training)
        try:
            arguments = [
                (other(values[name]) if other else values[name]) if name else other
                for name, other in self._inputs
            ]
            results = self._function(*arguments, **keywords)
        except (OutboardError, MemoryError):
            raise
        except Exception as error:
            raise ExecutionError(
                f"the model failed in its {self.node.op} node {self.node.name!r}: {error}"
            ) from error
        if isinstance(results, torch.Tensor):
            return {self.node.outputs[0]: results}
        return dict(zip(self.node.outputs, results, strict=False))


def _run_body(
    body: Program, outer: Sequence[torch.Tensor], training: bool, inputs: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    return body.run([*inputs, *outer], {}, training)
