"""The structure of a .tflite file. The numbers passed to a Table are fields of TFLite's schema."""

import math
import mmap
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from outboard.errors import InvalidArgumentError, InvalidModelError, UnsupportedError
from outboard.tflite.v1 import tflite_pb2 as pb
from outboard.v1.tensor_pb2 import TensorSpec
from outboard.wire.tensors import MAX_RANK, dtype_named, numpy_dtype
from outboard_workers.litert.formats import control_edges, op_names
from outboard_workers.litert.formats.flatbuffer_reader import Reader, Table, damaged
from outboard_workers.litert.formats.graph import OMITTED, Graph, Node

_OPS_WITH_SIDE_EFFECTS = ("IF", "WHILE", "CALL_ONCE")
_OPS_THAT_UNPACK = ("DEQUANTIZE", "DENSIFY")

T = TypeVar("T")


def require_tflite(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(8)[4:] != b"TFL3":
            raise InvalidModelError("this is not a TFLite model: it lacks the TFL3 identifier")


class Flatbuffer:
    def __init__(self, source: Path | bytes) -> None:
        self.source = source
        self.content = source if isinstance(source, bytes) else _mapped(source)
        self._reader = Reader(self.content)
        root = self._reader.root()
        self.description = root.text(3)
        #: Each op's name and version.
        self.codes = [(_op_name(code), code.scalar(2, "i", 1)) for code in root.tables(1)]
        #: Each buffer's start and length.
        self.buffers = [self._locate(buffer) for buffer in root.tables(4)]
        self._metadata = {entry.text(0): entry.scalar(1, "I") for entry in root.tables(6)}
        self.subgraphs = [Subgraph(self, table, i) for i, table in enumerate(root.tables(2))]
        self.signatures = [Signature(table, self.subgraphs) for table in root.tables(7)]
        if not self.subgraphs:
            raise damaged("it has no graph")

    def subgraph(self, index: int) -> "Subgraph":
        if not 0 <= index < len(self.subgraphs):
            raise InvalidArgumentError(f"there is no subgraph {index} among {len(self.subgraphs)}")
        return self.subgraphs[index]

    def aliases(self, subgraph: int) -> dict[str, int]:
        """The position among a subgraph's inputs of each name that a signature gives them."""
        inputs = self.subgraphs[subgraph].inputs
        return {
            name: inputs.index(number)
            for signature in self.signatures
            if signature.subgraph.index == subgraph
            for name, number in signature.inputs.items()
            if number in inputs
        }

    def buffer(self, index: int) -> bytes:
        start, length = self.buffers[index]
        return self.content[start : start + length]

    @cached_property
    def metadata(self) -> dict[str, bytes]:
        known = {name: n for name, n in self._metadata.items() if n < len(self.buffers)}
        self._reader.spend(sum(self.buffers[index][1] for index in known.values()))
        return {name: self.buffer(index) for name, index in known.items()}

    def verify(self) -> None:
        """Read what is otherwise read only when needed, before code that checks nothing."""
        for subgraph in self.subgraphs:
            subgraph.verify()

    def _locate(self, buffer: Table) -> tuple[int, int]:
        # In a model past 2 GiB, buffers follow the flatbuffer.
        if (offset := buffer.scalar(1, "Q")) > 1:
            self._reader.require(offset, size := buffer.scalar(2, "Q"))
            return offset, size
        return buffer.span(0)


class Subgraph:
    def __init__(self, file: Flatbuffer, table: Table, index: int) -> None:
        self.index = index
        self.name = table.text(4)
        self.inputs: Sequence[int] = table.numbers(1)
        self.outputs: Sequence[int] = table.numbers(2)
        self._file = file
        self._tensors = table.tables(0)
        self._operators = table.tables(3)
        #: Each node's op and version.
        self.codes = [_item(file.codes, each.scalar(0, "I"), "op") for each in self._operators]
        self.ops = [name for name, _ in self.codes]
        self.input_ports = self._ports(self.inputs, "input")
        self.output_ports = self._ports(self.outputs, "output")

    @cached_property
    def types(self) -> list[str]:
        return [_type_name(tensor) for tensor in self._tensors]

    @cached_property
    def tensors(self) -> list[pb.TensorInfo]:
        return [self.tensor(number) for number in range(len(self._tensors))]

    @cached_property
    def graph(self) -> Graph:
        resources = {number for number, kind in enumerate(self.types) if kind == "resource"}
        nodes = []
        for op, operator in zip(self.ops, self._operators, strict=True):
            inputs, outputs = operator.numbers(1), operator.numbers(2)
            self._require_tensors(inputs + outputs)
            touches_state = bool(resources) and not resources.isdisjoint(inputs + outputs)
            nodes.append(Node(inputs, outputs, touches_state or op in _OPS_WITH_SIDE_EFFECTS))
        entry = self._file.metadata.get(control_edges.METADATA_NAME, b"")
        edges = control_edges.parse(entry, len(self._file.subgraphs))
        return Graph(nodes, self.outputs, edges[self.index] if edges else None)

    @cached_property
    def unpackers(self) -> dict[int, int]:
        """For each tensor that is a weight unpacked from a smaller form, the node that does it."""
        found: dict[int, int] = {}
        for index, (op, node) in enumerate(zip(self.ops, self.graph.nodes, strict=True)):
            if op in _OPS_THAT_UNPACK and len(node.inputs) == len(node.outputs) == 1:
                (source,), (result,) = node.inputs, node.outputs
                if source in found or self.tensors[source].constant:
                    found[result] = index
        return found

    def tensor(self, number: int) -> pb.TensorInfo:
        table = _item(self._tensors, number, "tensor")
        shape, buffer = table.numbers(0), table.scalar(2, "I")
        if len(shape) > MAX_RANK:
            raise damaged(f"tensor {number} has more than {MAX_RANK} dimensions")
        spec = TensorSpec(name=table.text(3), shape=table.numbers(7) or shape)
        spec.unknown_rank = not shape and not table.scalar(8, "B")
        info = pb.TensorInfo(spec=spec, variable=bool(table.scalar(5, "B")))
        with suppress(UnsupportedError):  # A resource or a variant.
            info.spec.dtype = dtype_named(_type_name(table))
            info.size = min(abs(math.prod(shape)) * numpy_dtype(info.spec.dtype).itemsize, 1 << 56)
        if stored := buffer and _item(self._file.buffers, buffer, "buffer")[1]:
            info.constant, info.size = not info.variable, stored
        if quantization := table.table(4):
            info.scales.extend(quantization.numbers(2, "f"))
            info.zero_points.extend(quantization.numbers(3, "q"))
            info.quantized_dimension = quantization.scalar(6, "i")
        return info

    def describe(self) -> pb.Subgraph:
        return pb.Subgraph(
            name=self.name,
            ops=self.ops,
            inputs=specs_of(self.input_ports),
            outputs=specs_of(self.output_ports),
        )

    def verify(self) -> None:
        _ = self.tensors, self.graph
        for operator in self._operators:
            operator.table(4)  # Its options.
            operator.span(5)  # A custom op's.

    def _ports(self, numbers: Sequence[int], side: str) -> list[pb.TensorInfo]:
        """These tensors under distinct names, which results by name need and files may lack."""
        infos, taken = [self.tensor(number) for number in numbers], set()
        for position, info in enumerate(infos):
            info.spec.name = info.spec.name or side
            while info.spec.name in taken:
                info.spec.name += f"_{position}"
            taken.add(info.spec.name)
        return infos

    def _require_tensors(self, numbers: Sequence[int]) -> None:
        if numbers and not OMITTED <= min(numbers) <= max(numbers) < len(self._tensors):
            raise damaged("a node names a tensor that does not exist")


class Signature:
    def __init__(self, table: Table, subgraphs: Sequence[Subgraph]) -> None:
        self.name = table.text(2)
        self.subgraph = subgraph = _item(subgraphs, table.scalar(4, "I"), "subgraph")
        #: Each tensor's number by its name here, in the subgraph's order.
        self.inputs = _by_name(table.tables(0), subgraph.inputs)
        self.outputs = _by_name(table.tables(1), subgraph.outputs)

    def ports(self, numbers: dict[str, int]) -> list[pb.TensorInfo]:
        infos = [self.subgraph.tensor(number) for number in numbers.values()]
        for info, name in zip(infos, numbers, strict=True):
            info.spec.name = name
        return infos

    def describe(self) -> pb.Signature:
        return pb.Signature(
            name=self.name,
            subgraph=self.subgraph.index,
            inputs=specs_of(self.ports(self.inputs)),
            outputs=specs_of(self.ports(self.outputs)),
        )


def specs_of(infos: Iterable[pb.TensorInfo]) -> list[TensorSpec]:
    return [info.spec for info in infos]


def _mapped(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _item(items: Sequence[T], index: int, noun: str) -> T:
    if not 0 <= index < len(items):
        raise damaged(f"it names {noun} {index}, and has {len(items)}")
    return items[index]


def _by_name(entries: list[Table], order: Sequence[int]) -> dict[str, int]:
    places = {number: place for place, number in enumerate(order)}
    pairs = [(entry.text(0), entry.scalar(1, "I")) for entry in entries]
    return dict(sorted(pairs, key=lambda pair: places.get(pair[1], len(places))))


def _type_name(tensor: Table) -> str:
    return op_names.TYPES.get(tensor.scalar(1, "b"), "unknown")


def _op_name(code: Table) -> str:
    number = max(code.scalar(0, "b"), code.scalar(3, "i"))  # The first is too narrow for new ops.
    name = op_names.OPS.get(number, f"BUILTIN:{number}")
    return f"CUSTOM:{code.text(1)}" if name == "CUSTOM" else name
