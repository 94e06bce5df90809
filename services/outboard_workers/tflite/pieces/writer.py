"""Writes part of a model as a .tflite file of its own."""

from outboard.errors import InvalidModelError, UnsupportedError
from outboard_workers.core.runtime.operations import failing_as
from outboard_workers.litert.formats import packing
from outboard_workers.litert.formats.editable import Node, Subgraph
from outboard_workers.litert.formats.model_file import Flatbuffer
from outboard_workers.tflite.pieces.cuts import Cut

# The other entries describe the whole model's inputs, nodes or memory plan.
_KEPT_METADATA = ("min_runtime_version",)


class Writer:
    def __init__(self, file: Flatbuffer) -> None:
        self._whole = packing.unpack(file)

    @failing_as(InvalidModelError, packing.CANNOT_COPY)
    def calls_with_state(self, subgraph: int) -> list[int]:
        """The nodes that run, at any depth, a subgraph with resources or variables."""

        def has_state(node: Node) -> bool:
            return any(
                tensor.variable or tensor.dtype == "resource"
                for index in self._whole.reached([node])
                for tensor in self._whole.subgraphs[index].numbered
            )

        return [
            n for n, node in enumerate(self._whole.subgraphs[subgraph].nodes) if has_state(node)
        ]

    @failing_as(InvalidModelError, packing.CANNOT_COPY)
    def write(self, subgraph: int, cut: Cut) -> bytes:
        whole, source = self._whole, self._whole.subgraphs[subgraph]
        piece = whole.extract(
            [source.nodes[index] for index in cut.nodes],
            [source.numbered[number] for number in cut.inputs],
            [source.numbered[number] for number in cut.outputs],
        )
        piece.subgraphs[0].name = source.name
        piece.metadata = {k: v for k, v in whole.metadata.items() if k in _KEPT_METADATA}
        _require_scales(piece.subgraphs[0], source)
        return packing.pack(piece)


def _require_scales(part: Subgraph, source: Subgraph) -> None:
    at_hand = {*part.inputs, *part.producers()}
    for tensor in part.tensors():
        for other in tensor.blocks.values():
            if not (other.is_constant or other.table.externalBuffer or other in at_hand):
                raise UnsupportedError(
                    f"this cut parts tensor {source.numbered.index(tensor)} from tensor "
                    f"{source.numbered.index(other)}, in which the model computes its quantization"
                )
