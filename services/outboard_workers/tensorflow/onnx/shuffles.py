"""Moves a reordering of channels into the weights of the convolution beside it."""

from collections import Counter
from copy import copy
from dataclasses import replace

import numpy as np
from onnx import helper

from outboard.wire.tensors import Array
from outboard_workers.interchange.graph import Graph, Node, reads
from outboard_workers.interchange.subgraphs import Names

#: For each block of a SpaceToDepth by 2, its first row and column.
_CORNERS = [(0, 0), (0, 1), (1, 0), (1, 1)]


def without_channel_shuffles(graph: Graph) -> Graph:
    """Each pixel shuffle or unshuffle beside a convolution is left in TFLite's own order."""
    shuffles = _Shuffles(graph)
    for node in graph.nodes:
        if node.op == "DepthToSpace":
            shuffles.shuffle(node)
        elif node.op == "Conv":
            shuffles.unshuffle(node)
    if not shuffles.replaced:
        return graph
    nodes = [shuffles.replaced.get(node, node) for node in graph.nodes]
    return replace(graph, nodes=nodes, arrays=shuffles.arrays).cut()


class _Shuffles:
    def __init__(self, graph: Graph) -> None:
        self._graph, self.arrays = graph, dict(graph.arrays)
        self._names = Names.of(graph)
        self.replaced: dict[Node, Node] = {}
        self._uses = Counter(name for node in graph.nodes for name in reads(node.proto))
        self._uses.update(value.name for value in graph.outputs)
        self._makers = {name: node for node in graph.nodes for name in node.outputs}

    def shuffle(self, node: Node) -> None:
        """PyTorch's PixelShuffle, after a convolution."""
        convolution, area = self._only_maker(node.inputs[0]), node.attributes["blocksize"] ** 2
        if node.attributes["mode"] != "CRD" or not convolution:
            return
        if not (names := self._weights(convolution)):
            return
        if area and not (channels := len(self.arrays[names[0]])) % area:
            order = np.arange(channels).reshape(-1, area).T.ravel()
            self.arrays |= {name: self.arrays[name][order] for name in names}
            moved = self._rename(convolution, node.inputs[0])
            self._replace(
                node, "DepthToSpace", moved, node.outputs[0], node.attributes["blocksize"]
            )

    def unshuffle(self, convolution: Node) -> None:
        """PyTorch's PixelUnshuffle, or YOLO's Focus, before a convolution."""
        node, names = self._only_maker(convolution.inputs[0]), self._weights(convolution)
        if not (node and names):
            return
        channels = np.arange((weights := self.arrays[names[0]]).shape[1])
        if node.op == "SpaceToDepth" and node.attributes.get("mode") == "CRD":
            source, block = node.inputs[0], node.attributes["blocksize"]
            if not block or len(channels) % block**2:
                return
            order = channels.reshape(-1, block**2).T
        elif not len(channels) % 4 and (focus := self._focus(node)):
            source, block, order = focus[0], 2, channels.reshape(4, -1)[focus[1]]
        else:
            return
        self.arrays[names[0]] = weights[:, order.ravel()]
        self._replace(
            node, "SpaceToDepth", source, self._rename(convolution, node.outputs[0]), block
        )

    def _focus(self, node: Node) -> tuple[str, list[int]] | None:
        """For a Concat of every other pixel, from each corner: the image, and their places."""
        if node.op != "Concat" or node.attributes["axis"] != 1 or len(node.inputs) != 4:
            return None
        sources, corners = zip(*map(self._every_other_pixel, node.inputs), strict=True)
        if len(set(sources)) > 1 or set(corners) != set(_CORNERS):
            return None
        return sources[0], [corners.index(corner) for corner in _CORNERS]

    def _every_other_pixel(self, name: str) -> tuple[str, tuple[int | None, int | None]]:
        """The image that slices with a step of 2 were taken from, and where they start."""
        starts: dict[int, int] = {}
        while len(starts) < 2 and (node := self._makers.get(name)) and node.op == "Slice":
            spec = self._graph.specs[node.inputs[0]]
            settings: list[Array] = [self.arrays[n] for n in node.inputs[1:] if n in self.arrays]
            if len(settings) != 4 or len(spec.shape) != 4:
                break
            for start, end, axis, step in zip(*(each.tolist() for each in settings), strict=True):
                size = spec.shape[axis] if spec.shape[axis] >= 0 else np.iinfo(np.int32).max
                if step != 2 or end < size or axis % 4 in (0, 1, *starts):
                    return name, (None, None)
                starts[axis % 4] = start
            name = node.inputs[0]
        return name, (starts.get(2), starts.get(3))

    def _only_maker(self, name: str) -> Node | None:
        return self._makers.get(name) if self._uses[name] == 1 else None

    def _weights(self, node: Node) -> list[str]:
        """Of a plain convolution that shares them with no other node."""
        if node.op != "Conv" or node.attributes["group"] != 1:
            return []
        names = [name for name in node.inputs[1:] if name]
        is_own = all(name in self.arrays and self._uses[name] == 1 for name in names)
        return names if is_own and self.arrays[names[0]].ndim == 4 else []

    def _rename(self, convolution: Node, name: str) -> str:
        """A value in a new order needs a new name, or it would be compared with the file's."""
        proto, new = copy(self.replaced.get(convolution, convolution).proto), self._names.new(name)
        for values in (proto.input, proto.output):
            values[:] = [new if each == name else each for each in values]
        self.replaced[convolution] = Node.of(proto, self._graph.opset)
        return new

    def _replace(self, node: Node, op: str, source: str, result: str, block: int) -> None:
        proto = helper.make_node(op, [source], [result], node.name, blocksize=block)
        self.replaced[node] = Node.of(proto, self._graph.opset)
