"""The client of the TFLite worker."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from outboard._client.arrays import Spec, specs
from outboard._client.file_names import check_name
from outboard._client.files import FilePath, FileSource, read_bytes
from outboard._client.operands import Operands, fetch
from outboard._client.operation import Driver, M, Steps, operation
from outboard._client.quantization import Conversion, Mode, QuantizedLayer, conversion
from outboard._client.tensor import as_names, checked_arguments, shape_specs
from outboard._client.transport import transfer
from outboard._client.verification import verify_options
from outboard._client.worker import Worker
from outboard.errors import InvalidArgumentError
from outboard.tflite._optimization import Figures, Optimization, optimization
from outboard.tflite._plan import Interpreted, NodeSubset, Pieces, Plan, SubsetType
from outboard.tflite.v1 import optimize_pb2, partition_pb2, quantize_pb2
from outboard.tflite.v1 import tflite_pb2 as pb
from outboard.tflite.v1.partition_pb2 import Rule, Rules
from outboard.tflite.v1.tflite_pb2 import Node
from outboard.v1.transfer_pb2 import File
from outboard.wire.tensors import Array

__all__ = [
    "MODES",
    "QUANTIZE_MODES",
    "Conversion",
    "Figures",
    "Model",
    "Node",
    "NodeSubset",
    "Optimization",
    "Pieces",
    "Plan",
    "QuantizedLayer",
    "Rule",
    "Rules",
    "Signature",
    "Subgraph",
    "SubsetType",
    "TfLite",
]

MODES = {
    name.removeprefix("PARTITION_MODE_").lower(): number
    for name, number in partition_pb2.PartitionMode.items()
    if number
}
QUANTIZE_MODES = {
    name.removeprefix("QUANTIZE_MODE_").lower(): number
    for name, number in quantize_pb2.QuantizeMode.items()
    if number
}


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


class Model(Interpreted[M]):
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
    def partition(
        self,
        nodes: Iterable[int] = (),
        *,
        ops: Iterable[str] = (),
        exclude_ops: Iterable[str] = (),
        rules: Rules | FileSource | None = None,
        delegate: str = "",
        subgraph: int = 0,
        mode: str = "greedy",
        max_partitions: int | None = None,
        min_nodes: int = 0,
    ) -> Steps[Plan[M]]:
        """The subsets that the runtime makes for a delegate.

        Say what it supports with ``nodes`` and ``ops``, with ``rules``, or by naming a real
        ``delegate``. ``exclude_ops`` takes ops away from any of those, or alone, from all.
        """
        with checked_arguments():
            support = partition_pb2.Support(
                nodes=nodes,
                ops=as_names(ops),
                exclude_ops=as_names(exclude_ops),
                delegate=delegate,
                **_rules_fields(rules),
            )
        return (
            yield from _ask(
                self._driver,
                self,
                mode,
                model=self._handle,
                subgraph=subgraph,
                support=support,
                max_partitions=max_partitions,
                min_nodes=min_nodes,
            )
        )

    @operation
    def split(
        self, *, at: Iterable[str | int] = (), segments: int | None = None, balance: str = ""
    ) -> Steps[Pieces[M]]:
        """Cut ``at`` tensors, by name or number, or into ``segments``.

        Those have equal "bytes" or, with ``balance="time"``, equal measured times.
        """
        tensors = [str(each) for each in ([at] if isinstance(at, str | int) else at)]
        if tensors and segments is not None:
            raise InvalidArgumentError("cut at tensors or into segments, not both")
        with checked_arguments():
            request = partition_pb2.SplitRequest(model=self._handle, balance=balance)
            if segments is not None:
                request.segments = segments
        if tensors:
            request.cuts.tensors.extend(tensors)
        reply: partition_pb2.SplitResponse = yield request
        return Pieces(self._driver, reply.pieces, reply.manifest)

    @operation
    def quantize(
        self,
        path: FilePath,
        *,
        mode: Mode = "int8",
        samples: Iterable[Any] = (),
        tolerance: float | None = None,
        signature: str = "",
        verify: bool = True,
    ) -> Steps[Conversion]:
        """Write a quantized copy, in which the sensitive layers stay in 16 bits or float.

        Each of the ``samples`` is one call's inputs. "int8" and "integer" need them. With a
        ``tolerance``, as few layers stay wide as will meet it; with none, as will keep the answers.
        """
        check_name(path, "a TFLite model", ".tflite")
        if mode not in QUANTIZE_MODES:
            known = ", ".join(QUANTIZE_MODES)
            raise InvalidArgumentError(f"there is no quantization {mode!r}; use {known}")
        with Operands(self._driver) as operands, checked_arguments():
            reply: quantize_pb2.QuantizeModelResponse = yield quantize_pb2.QuantizeModelRequest(
                model=self._handle,
                mode=QUANTIZE_MODES[mode],
                verify=verify_options(operands, samples, tolerance, verify),
                signature=signature,
            )
        transfer.save_file(self._driver.lease, reply.file, path)
        return conversion(reply.size, reply.verification, reply.report)

    @operation
    def inspect(self, subgraph: int = 0) -> Steps[pb.InspectModelResponse]:
        """A subgraph's ``tensors`` and ``nodes``, with the ``description`` and ``metadata``."""
        with checked_arguments():
            reply: pb.InspectModelResponse = yield pb.InspectModelRequest(
                model=self._handle, subgraph=subgraph
            )
        return reply

    @operation
    def read_tensor(self, number: int) -> Steps[Array]:
        """A constant or a variable, or with ``keep_intermediates``, any tensor of the last run."""
        with checked_arguments():
            reply: pb.ReadModelTensorResponse = yield pb.ReadModelTensorRequest(
                model=self._handle, tensor=number
            )
        return fetch(self._driver.lease, [reply.tensor])[0]


class TfLite(Worker[M]):
    @operation
    def load(
        self,
        file: FileSource,
        *,
        threads: int = 0,
        builtin_kernels: bool = False,
        keep_intermediates: bool = False,
    ) -> Steps[Model[M]]:
        """``builtin_kernels`` turns XNNPACK off."""
        with Operands(self._driver) as operands, checked_arguments():
            options = pb.InterpreterOptions(
                threads=threads,
                builtin_kernels=builtin_kernels,
                keep_intermediates=keep_intermediates,
            )
            reply: pb.LoadModelResponse = yield pb.LoadModelRequest(
                file=operands.file(file), options=options
            )
        return Model[M](self._driver, reply)._loaded_from(file)

    @operation
    def load_pieces(
        self, folder: FileSource, *, threads: int = 0, builtin_kernels: bool = False
    ) -> Steps[Pieces[M]]:
        """Load what ``Pieces.save`` wrote."""
        with Operands(self._driver) as operands, checked_arguments():
            reply: partition_pb2.ImportPiecesResponse = yield partition_pb2.ImportPiecesRequest(
                archive=operands.file(folder),
                options=pb.InterpreterOptions(threads=threads, builtin_kernels=builtin_kernels),
            )
        return Pieces(self._driver, reply.pieces, reply.manifest)

    @operation
    def optimize(
        self,
        file: FileSource,
        path: FilePath,
        *,
        target: str = "",
        rules: Rules | FileSource | None = None,
        input_shapes: Mapping[str, Sequence[int]] | None = None,
        samples: Iterable[Any] = (),
        tolerance: float | None = None,
        verify: bool = True,
    ) -> Steps[Optimization]:
        """Write a .tflite file in which the nodes that a target refuses are ones that it takes.

        The ``target`` is "xnnpack" by default, or "gpu", "ethos-u", or a library that the worker
        has. ``rules`` describe any other. ``input_shapes`` fixes the dynamic axes of inputs. A
        rewrite that passes the ``tolerance``, or slows the model, is left out.
        """
        check_name(path, "a TFLite model", ".tflite")
        with Operands(self._driver) as operands, checked_arguments():
            reply: optimize_pb2.OptimizeResponse = yield optimize_pb2.OptimizeRequest(
                file=operands.file(file),
                target=target,
                input_shapes=shape_specs(input_shapes),
                verify=verify_options(operands, samples, tolerance, verify),
                **_rules_fields(rules),
            )
        transfer.save_file(self._driver.lease, reply.file, path)
        return optimization(reply.optimization)

    @operation
    def partition_graph(
        self,
        graph: Iterable[Node | tuple[Sequence[int], Sequence[int]]],
        outputs: Iterable[int],
        nodes: Iterable[int],
        *,
        control_edges: Iterable[tuple[int, int]] | None = None,
        mode: str = "greedy",
        max_partitions: int | None = None,
        min_nodes: int = 0,
    ) -> Steps[Plan[M]]:
        """Like ``Model.partition``, for a graph of (inputs, outputs) pairs with no model."""
        with checked_arguments():
            listed = [n if isinstance(n, Node) else Node(inputs=n[0], outputs=n[1]) for n in graph]
            bare = partition_pb2.Graph(nodes=listed, outputs=outputs)
            if control_edges is not None:
                bare.control_edges.SetInParent()
                for before, after in control_edges:
                    bare.control_edges.edges.add(before=before, after=after)
            support = partition_pb2.Support(nodes=nodes)
        return (
            yield from _ask(
                self._driver,
                None,
                mode,
                graph=bare,
                support=support,
                max_partitions=max_partitions,
                min_nodes=min_nodes,
            )
        )


def _rules_fields(rules: Rules | FileSource | None) -> dict[str, Any]:
    if rules is None or isinstance(rules, Rules):
        return {"rules": rules}
    return {"rules_file": File(content=rules if isinstance(rules, bytes) else read_bytes(rules))}


def _ask(driver: Driver, loaded: Model[Any] | None, mode: str, **fields: Any) -> Steps[Plan[Any]]:
    if mode not in MODES:
        raise InvalidArgumentError(f"there is no mode {mode!r}; use {', '.join(MODES)}")
    with checked_arguments():
        question = partition_pb2.Question(mode=MODES[mode], **fields)
    reply: partition_pb2.PartitionResponse = yield partition_pb2.PartitionRequest(question=question)
    return Plan(driver, question, reply.plan, loaded)
