"""The client of the TFLite worker."""

import enum
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from outboard._client.arrays import Spec, specs
from outboard._client.files import FileSource
from outboard._client.operands import Operands
from outboard._client.operation import Driver, M, Steps, operation
from outboard._client.tensor import Tensor, checked_arguments
from outboard._client.worker import Runnable, Worker
from outboard.errors import InvalidArgumentError
from outboard.tflite.v1 import tflite_pb2 as pb
from outboard.wire.tensors import Array

__all__ = ["MODES", "Model", "NodeSubset", "Plan", "Signature", "Subgraph", "SubsetType", "TfLite"]

MODES = {
    name.removeprefix("PARTITION_MODE_").lower(): number
    for name, number in pb.PartitionMode.items()
    if number
}


class SubsetType(enum.IntEnum):
    """The values of ``tflite::NodeSubset::Type``."""

    UNEXPLORED = 0
    PARTITION = 1
    NON_PARTITION = 2


@dataclass(frozen=True)
class NodeSubset:
    """Nodes that run together: on the delegate (``PARTITION``) or on the CPU."""

    type: SubsetType
    nodes: list[int]
    input_tensors: list[int]
    output_tensors: list[int]


@dataclass(frozen=True)
class Plan:
    #: In the order that they run.
    subsets: list[NodeSubset]


@dataclass(frozen=True)
class Subgraph:
    name: str
    #: The op of each node.
    ops: tuple[str, ...]
    inputs: tuple[Spec, ...]
    outputs: tuple[Spec, ...]


@dataclass(frozen=True)
class Signature:
    subgraph: int
    inputs: tuple[Spec, ...]
    outputs: tuple[Spec, ...]


class Model(Runnable[M]):
    def __init__(self, driver: Driver, loaded: pb.LoadModelResponse) -> None:
        super().__init__(driver, loaded.model)
        self.subgraphs = [
            Subgraph(each.name, tuple(each.ops), specs(each.inputs), specs(each.outputs))
            for each in loaded.subgraphs
        ]
        self.signatures = {
            each.name: Signature(each.subgraph, specs(each.inputs), specs(each.outputs))
            for each in loaded.signatures
        }
        self.inputs = self.subgraphs[0].inputs
        self.outputs = self.subgraphs[0].outputs

    @operation
    def run(self, inputs: Any, *, signature: str = "") -> Steps[dict[str, Array]]:
        """Run on an array, or a dict of arrays by input name. Returns the outputs by name.

        With no signature it runs the main subgraph, and the names are its tensors'.
        """
        return self._run(pb.RunModelRequest, inputs, signature=signature)

    @operation
    def run_resident(self, inputs: Any, *, signature: str = "") -> Steps[dict[str, Tensor[M]]]:
        """Like ``run``, but the outputs stay in the worker."""
        return self._run_resident(pb.RunModelRequest, inputs, signature=signature)

    @operation
    def partition(
        self, nodes: Iterable[int], *, subgraph: int = 0, mode: str = "greedy"
    ) -> Steps[Plan]:
        """The subsets that the runtime makes for a delegate that supports ``nodes``."""
        if mode not in MODES:
            raise InvalidArgumentError(f"there is no mode {mode!r}; use {', '.join(MODES)}")
        with checked_arguments():
            reply: pb.PartitionResponse = yield pb.PartitionRequest(
                model=self._handle, subgraph=subgraph, nodes=nodes, mode=MODES[mode]
            )
        return Plan([_subset(each) for each in reply.subsets])


def _subset(message: pb.NodeSubset) -> NodeSubset:
    return NodeSubset(
        SubsetType(message.type),
        list(message.nodes),
        list(message.input_tensors),
        list(message.output_tensors),
    )


class TfLite(Worker[M]):
    @operation
    def load(self, file: FileSource) -> Steps[Model[M]]:
        with Operands(self._driver) as operands:
            reply: pb.LoadModelResponse = yield pb.LoadModelRequest(file=operands.file(file))
        return Model(self._driver, reply)
