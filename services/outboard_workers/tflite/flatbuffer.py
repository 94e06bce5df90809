"""Reads the structure of a .tflite file that the runtime has accepted."""

import mmap
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ai_edge_litert import schema_py_generated as schema

from outboard.errors import UnsupportedError
from outboard.tflite.v1 import tflite_pb2 as pb
from outboard.v1.tensor_pb2 import TensorSpec
from outboard.wire.tensors import dtype_named
from outboard_workers.tflite import control_edges
from outboard_workers.tflite.partition import Graph, Node


def _names(enumeration: type) -> dict[int, str]:
    return {number: name for name, number in vars(enumeration).items() if name.isupper()}


_OP_NAMES = _names(schema.BuiltinOperator)
_TYPE_NAMES = _names(schema.TensorType)
_OPS_WITH_SIDE_EFFECTS = ("IF", "WHILE", "CALL_ONCE")


class Flatbuffer:
    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            self.content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._root = root = schema.Model.GetRootAs(self.content)
        self._op_names = [_op_name(code) for code in _vector(root, "OperatorCodes")]
        self._subgraphs = _vector(root, "Subgraphs")

    def subgraphs(self) -> list[pb.Subgraph]:
        return [
            pb.Subgraph(
                name=_text(subgraph.Name()),
                ops=[self._op_names[op.OpcodeIndex()] for op in _vector(subgraph, "Operators")],
                inputs=_tensor_specs(subgraph, "Inputs"),
                outputs=_tensor_specs(subgraph, "Outputs"),
            )
            for subgraph in self._subgraphs
        ]

    def signatures(self) -> list[pb.Signature]:
        signatures = []
        for definition in _vector(self._root, "SignatureDefs"):
            subgraph = self._subgraphs[definition.SubgraphIndex()]
            signatures.append(
                pb.Signature(
                    name=_text(definition.SignatureKey()),
                    subgraph=definition.SubgraphIndex(),
                    inputs=_signature_specs(definition, subgraph, "Inputs"),
                    outputs=_signature_specs(definition, subgraph, "Outputs"),
                )
            )
        return signatures

    def input_aliases(self) -> dict[str, int]:
        """The position among the main subgraph's inputs of each name that a signature has."""
        inputs = _integers(self._subgraphs[0], "Inputs")
        return {
            _text(entry.Name()): inputs.index(entry.TensorIndex())
            for definition in _vector(self._root, "SignatureDefs")
            if definition.SubgraphIndex() == 0
            for entry in _vector(definition, "Inputs")
            if entry.TensorIndex() in inputs
        }

    def graph(self, index: int) -> Graph:
        subgraph = self._subgraphs[index]
        resources = {
            number
            for number, tensor in enumerate(_vector(subgraph, "Tensors"))
            if tensor.Type() == schema.TensorType.RESOURCE
        }
        nodes = []
        for op in _vector(subgraph, "Operators"):
            inputs, outputs = _integers(op, "Inputs"), _integers(op, "Outputs")
            by_kind = self._op_names[op.OpcodeIndex()] in _OPS_WITH_SIDE_EFFECTS
            nodes.append(
                Node(inputs, outputs, by_kind or not resources.isdisjoint(inputs + outputs))
            )
        edges = control_edges.parse(
            self._metadata(control_edges.METADATA_NAME), len(self._subgraphs)
        )
        return Graph(nodes, _integers(subgraph, "Outputs"), edges[index] if edges else None)

    def _metadata(self, name: str) -> bytes:
        for entry in _vector(self._root, "Metadata"):
            if _text(entry.Name()) == name:
                buffer = self._root.Buffers(entry.Buffer())
                if buffer.DataLength():
                    return bytes(buffer.DataAsNumpy())
                # In a model past 2 GiB, buffers follow the flatbuffer.
                return self.content[buffer.Offset() : buffer.Offset() + buffer.Size()]
        return b""


def _vector(table: Any, field: str) -> list[Any]:
    return [getattr(table, field)(i) for i in range(getattr(table, f"{field}Length")())]


def _integers(table: Any, field: str) -> list[int]:
    array = getattr(table, f"{field}AsNumpy")()
    return [] if isinstance(array, int) else list(array.tolist())  # An absent vector reads as 0.


def _text(value: bytes | None) -> str:
    return (value or b"").decode(errors="replace")


def _op_name(code: Any) -> str:
    number = max(code.BuiltinCode(), code.DeprecatedBuiltinCode())
    if number == schema.BuiltinOperator.CUSTOM:
        return f"CUSTOM:{_text(code.CustomCode())}"
    return _OP_NAMES.get(number, f"BUILTIN:{number}")


def _spec(name: str, tensor: Any) -> TensorSpec:
    shape = _integers(tensor, "ShapeSignature") or _integers(tensor, "Shape")
    spec = TensorSpec(name=name, shape=shape, unknown_rank=not shape and not tensor.HasRank())
    with suppress(UnsupportedError):  # A resource or a variant.
        spec.dtype = dtype_named(_TYPE_NAMES.get(tensor.Type(), "").lower())
    return spec


def _tensor_specs(subgraph: Any, side: str) -> list[TensorSpec]:
    tensors = [subgraph.Tensors(number) for number in _integers(subgraph, side)]
    names = _distinct(_text(tensor.Name()) or side[:-1].lower() for tensor in tensors)
    return [_spec(name, tensor) for name, tensor in zip(names, tensors, strict=True)]


def _signature_specs(definition: Any, subgraph: Any, side: str) -> list[TensorSpec]:
    order = {number: position for position, number in enumerate(_integers(subgraph, side))}
    entries = sorted(
        _vector(definition, side), key=lambda e: order.get(e.TensorIndex(), len(order))
    )
    return [_spec(_text(entry.Name()), subgraph.Tensors(entry.TensorIndex())) for entry in entries]


def _distinct(names: Iterable[str]) -> list[str]:
    """Tensors may share a name, and results by name may not."""
    distinct: dict[str, None] = {}
    for position, name in enumerate(names):
        while name in distinct:
            name = f"{name}_{position}"
        distinct[name] = None
    return list(distinct)
