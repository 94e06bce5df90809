"""Joins runs of nodes, which TFLite's converter would do slowly or not at all."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from outboard.wire.tensors import Array
from outboard_workers.interchange.graph import Graph, Node, reads
from outboard_workers.tensorflow.onnx.shuffles import without_channel_shuffles

#: GELU as PyTorch writes it before opset 20: each op, and its other operand. None is the input.
_GELU: Sequence[tuple[str, Sequence[float | None]]] = (
    ("Div", [math.sqrt(2)]),
    ("Erf", []),
    ("Add", [1]),
    ("Mul", [None]),
    ("Mul", [0.5]),
)


def fused(graph: Graph) -> Graph:
    """A joined node has the name of its first part, and that part's proto."""
    runs = _Runs(graph := without_channel_shuffles(graph))
    nodes, gone = [], set()
    for node in graph.nodes:
        if node not in gone:
            joined, parts = runs.convolution(node) or runs.gelu(node) or (node, [])
            nodes.append(joined)
            gone.update(parts)
    return replace(graph, nodes=nodes, arrays=runs.arrays)


class _Runs:
    def __init__(self, graph: Graph) -> None:
        self.arrays = dict(graph.arrays)
        self._uses = Counter(name for node in graph.nodes for name in reads(node.proto))
        self._uses.update(value.name for value in graph.outputs)
        self._readers = {name: node for node in graph.nodes for name in node.inputs}

    def convolution(self, node: Node) -> tuple[Node, list[Node]] | None:
        """With the scales and shifts after it folded into its weights."""
        names = [name for name in node.inputs[1:] if name]
        if node.op != "Conv" or not all(n in self.arrays and self._uses[n] == 1 for n in names):
            return None
        weights, bias_name = self.arrays[names[0]], [*names, f"{names[0]}/bias"][1]
        if weights.ndim < 3 or (bias_name in self._uses and bias_name not in names):
            return None
        gain, parts = np.ones(len(weights)), []
        bias = self.arrays[bias_name] if names[1:] else np.zeros(len(weights))
        if bias.shape != gain.shape:
            return None
        with np.errstate(all="ignore"):
            for source, reader in self._following(node):
                if not (affine := self._affine(reader, source, weights)):
                    break
                gain, bias = gain * affine[0], bias * affine[0] + affine[1]
                parts.append(reader)
            if not parts or not np.isfinite([gain, bias]).all():
                return None
            gain = gain.astype(weights.dtype).reshape(-1, *[1] * (weights.ndim - 1))
            self.arrays |= {names[0]: weights * gain, bias_name: bias.astype(weights.dtype)}
        inputs = (node.inputs[0], names[0], bias_name)
        return replace(node, inputs=inputs, outputs=parts[-1].outputs), parts

    def gelu(self, node: Node) -> tuple[Node, list[Node]] | None:
        if node.op != "Div":
            return None
        x, parts = node.inputs[0], []
        for (op, wanted), (source, part) in zip(
            _GELU, [(x, node), *self._following(node)], strict=False
        ):
            others = [name for name in part.inputs if name != source]
            if part.op != op or len(others) != len(wanted):
                return None
            if wanted and not (self._is(others[0], wanted[0]) if wanted[0] else others == [x]):
                return None
            parts.append(part)
        if len(parts) < len(_GELU):
            return None
        gelu = replace(node, op="Gelu", attributes={"approximate": "none"})
        return replace(gelu, inputs=(x,), outputs=parts[-1].outputs), parts

    def _following(self, node: Node) -> Iterator[tuple[str, Node]]:
        """Each output that is used once, with the node that reads it."""
        while self._uses[name := node.outputs[0]] == 1 and name in self._readers:
            yield name, (node := self._readers[name])

    def _affine(self, node: Node, source: str, weights: Array) -> tuple[Array, Array] | None:
        """What the node multiplies each channel by, and then adds, if that is all that it does."""
        others = [self.arrays.get(name) for name in node.inputs if name != source]
        given = [each.astype(float) for each in others if each is not None]
        if len(given) != len(node.inputs) - 1:
            return None
        if node.op == "BatchNormalization" and node.inputs[0] == source:
            if {each.shape for each in given} != {weights.shape[:1]}:
                return None
            scale, bias, mean, variance = given
            gain = scale / np.sqrt(variance + node.attributes["epsilon"])
            return gain, bias - mean * gain
        if node.op not in ("Mul", "Add") or given[0].ndim > weights.ndim:
            return None
        shape = (1,) * (weights.ndim - given[0].ndim) + given[0].shape
        if given[0].size != shape[1] or shape[1] not in (1, len(weights)):
            return None
        numbers = given[0].ravel()
        return (numbers, np.zeros(1)) if node.op == "Mul" else (np.ones(1), numbers)

    def _is(self, name: str, number: float) -> bool:
        array = self.arrays.get(name)
        return array is not None and not array.ndim and math.isclose(array, number, rel_tol=1e-6)
