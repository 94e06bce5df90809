"""Turns a .tflite file into an EditableModel, and back."""

import copy
import io
import zipfile
from collections.abc import Hashable, Iterable
from typing import Any, TypeVar

import flatbuffers
from ai_edge_litert import schema_py_generated as schema

from outboard.errors import InvalidModelError, LimitExceededError
from outboard_workers.core.runtime.operations import failing_as
from outboard_workers.litert.formats import control_edges, op_names
from outboard_workers.litert.formats.editable import (
    EditableModel,
    Node,
    Quantization,
    Signature,
    Subgraph,
    Tensor,
)
from outboard_workers.litert.formats.flatbuffer_reader import Reader
from outboard_workers.litert.formats.graph import OMITTED
from outboard_workers.litert.formats.model_file import Flatbuffer

MAX_WEIGHT_BYTES = (1 << 31) - (16 << 20)  # Limit: Weights in a new file (LIMIT_EXCEEDED)
#: TFLite Micro's memory plan, which holds an offset for each tensor of the graph that was read.
MEMORY_PLAN = "OfflineMemoryAllocation"

_SCHEMA_VERSION = 3
_BUFFER_ALIGNMENT = 16
#: Fields of a quantization's details that hold the number of a tensor.
_NAMES_A_TENSOR = ("scales", "zeroPoints")
_OP_NUMBERS = {name: number for number, name in op_names.OPS.items()}
_TYPE_NUMBERS = {name: number for number, name in op_names.TYPES.items()}
# The schema's classes check nothing, and the runtime's loader leaves some numbers unchecked too.
CANNOT_COPY = "this TFLite model is damaged, so its parts cannot be copied"

K = TypeVar("K", bound=Hashable)


@failing_as(InvalidModelError, CANNOT_COPY)
def unpack(file: Flatbuffer) -> EditableModel:
    file.verify()
    table = schema.ModelT.InitFromPackedBuf(file.content, 0)
    buffers = _buffers(file)
    subgraphs = [_subgraph(each, file, n, buffers) for n, each in enumerate(table.subgraphs)]
    signatures = []
    for each in table.signatureDefs or ():
        tensors = subgraphs[each.subgraphIndex].numbered
        inputs, outputs = (
            {_text(port.name): tensors[port.tensorIndex] for port in side or ()}
            for side in (each.inputs, each.outputs)
        )
        signatures.append(Signature(_text(each.signatureKey), each.subgraphIndex, inputs, outputs))
    metadata = {name: entry for name, entry in file.metadata.items() if name != MEMORY_PLAN}
    return EditableModel(subgraphs, signatures, metadata, _attached(file), table)


@failing_as(InvalidModelError, CANNOT_COPY)
def pack(model: EditableModel) -> bytes:
    table = copy.copy(model.table) or schema.ModelT(version=_SCHEMA_VERSION)
    buffers, codes = _Numbering({b"": 0}), _Numbering[tuple[str, int]]()
    numbers = [{tensor: n for n, tensor in enumerate(g.tensors())} for g in model.subgraphs]
    table.subgraphs = [
        _subgraph_table(graph, tensors, buffers, codes)
        for graph, tensors in zip(model.subgraphs, numbers, strict=True)
    ]
    table.operatorCodes = [_code_table(*code) for code in codes]
    table.signatureDefs = [_signature_table(s, numbers[s.subgraph]) for s in model.signatures]
    table.metadataBuffer = None  # Deprecated, and its numbers no longer hold.
    table.metadata = [
        schema.MetadataT(name=_bytes(name), buffer=buffers[entry])
        for name, entry in _metadata(model).items()
    ]
    if (size := sum(map(len, buffers))) > MAX_WEIGHT_BYTES:
        raise LimitExceededError("a file that the worker writes holds at most 2 GiB of weights")
    table.buffers = [_AlignedBuffer(data) for data in buffers]
    builder = flatbuffers.Builder(min(size + (1 << 16) + size // 16, MAX_WEIGHT_BYTES))
    builder.Finish(table.Pack(builder), file_identifier=b"TFL3")
    content = bytes(memoryview(builder.Bytes)[builder.Head() :])
    return _with_files(content, model.attached) if model.attached else content


def _buffers(file: Flatbuffer) -> list[bytes]:
    """Each is copied once, however many tensors share it."""
    spans = set(file.buffers)
    Reader(file.content).spend(sum(length for _, length in spans))
    copies = {(start, length): file.content[start : start + length] for start, length in spans}
    return [b"", *(copies[span] for span in file.buffers[1:])]


def _subgraph(table: Any, file: Flatbuffer, index: int, buffers: list[bytes]) -> Subgraph:
    tensors = [_tensor(each, buffers[each.buffer]) for each in table.tensors or ()]
    for tensor in tensors:
        details = tensor.table.quantization and tensor.table.quantization.details
        numbers = {name: getattr(details, name, OMITTED) for name in _NAMES_A_TENSOR}
        tensor.blocks = {name: tensors[n] for name, n in numbers.items() if n != OMITTED}

    def at(numbers: Any) -> list[Any]:
        return [None if number == OMITTED else tensors[number] for number in _list(numbers)]

    nodes, read = [], file.subgraphs[index]
    for (op, version), each in zip(read.codes, table.operators or (), strict=True):
        if (start := each.largeCustomOptionsOffset) > 1:  # They follow the flatbuffer.
            each.customOptions = list(file.content[start : start + each.largeCustomOptionsSize])
            each.largeCustomOptionsOffset = each.largeCustomOptionsSize = 0
        options = each.builtinOptions or each.builtinOptions2
        inputs, outputs = at(each.inputs), at(each.outputs)
        nodes.append(Node(op, inputs, outputs, options, version, at(each.intermediates), each))
    graph = Subgraph(at(table.inputs), at(table.outputs), nodes, _text(table.name))
    if (edges := read.graph.control_edges) is not None:
        graph.control_edges = [(nodes[before], nodes[after]) for before, after in edges]
    graph.numbered, graph.table = tensors, table
    return graph


def _tensor(table: Any, data: bytes) -> Tensor:
    tensor = Tensor(_text(table.name), op_names.TYPES[table.type], tuple(_list(table.shape)))
    tensor.data, tensor.variable, tensor.table = data, bool(table.isVariable), table
    tensor.signature = tuple(_list(table.shapeSignature)) or None
    if (stored := table.quantization) and (scales := _list(stored.scale)):
        zero_points = tuple(_list(stored.zeroPoint))
        tensor.quantization = Quantization(tuple(scales), zero_points, stored.quantizedDimension)
    return tensor


def _attached(file: Flatbuffer) -> bytes:
    """From the archive's first entry on. Its offsets may count from there, or from the file's."""
    content = io.BytesIO(file.content)
    try:
        with zipfile.ZipFile(content) as archive:
            first = min((entry.header_offset for entry in archive.infolist()), default=None)
    except zipfile.BadZipFile:
        return b""
    return b"" if first is None else file.content[first:]


def _with_files(content: bytes, attached: bytes) -> bytes:
    """Appended as the metadata tools do, with offsets that count from the start of the file."""
    whole = io.BytesIO(content + attached)
    with zipfile.ZipFile(whole, "a") as archive:
        archive.comment = archive.comment  # Any change makes it write its directory again.
    return whole.getvalue()


class _Numbering(dict[K, int]):
    """Numbers things in the order that they are first asked for."""

    def __missing__(self, key: K) -> int:
        self[key] = len(self)
        return self[key]


class _AlignedBuffer:
    """The schema's own class aligns to one byte, and kernels want more."""

    def __init__(self, data: bytes) -> None:
        self._data = data

    def Pack(self, builder: Any) -> Any:  # noqa: N802 - the schema's name for it
        builder.Prep(_BUFFER_ALIGNMENT, len(self._data))
        vector = builder.CreateByteVector(self._data) if self._data else None
        schema.BufferStart(builder)
        if vector:
            schema.BufferAddData(builder, vector)
        return schema.BufferEnd(builder)


def _subgraph_table(
    graph: Subgraph,
    tensors: dict[Tensor, int],
    buffers: _Numbering[bytes],
    codes: _Numbering[tuple[str, int]],
) -> Any:
    def numbers(listed: Iterable[Tensor | None]) -> list[int]:
        return [tensors[tensor] if tensor else OMITTED for tensor in listed]

    table = copy.copy(graph.table) or schema.SubGraphT()
    table.name = _bytes(graph.name) or None
    table.tensors = [_tensor_table(tensor, tensors, buffers) for tensor in tensors]
    table.inputs, table.outputs, table.operators = numbers(graph.inputs), numbers(graph.outputs), []
    for node in graph.nodes:
        operator = copy.copy(node.table) or schema.OperatorT()
        operator.opcodeIndex = codes[node.op, node.version]
        operator.inputs, operator.outputs = numbers(node.inputs), numbers(node.outputs)
        operator.intermediates = numbers(node.intermediates) or None
        kind = type(node.options).__name__.removesuffix("T")
        operator.builtinOptionsType = getattr(schema.BuiltinOptions, kind, 0)
        operator.builtinOptions = node.options if operator.builtinOptionsType else None
        operator.builtinOptions2Type = getattr(schema.BuiltinOptions2, kind, 0)
        operator.builtinOptions2 = node.options if operator.builtinOptions2Type else None
        table.operators.append(operator)
    return table


def _tensor_table(tensor: Tensor, tensors: dict[Tensor, int], buffers: _Numbering[bytes]) -> Any:
    table = copy.copy(tensor.table) or schema.TensorT(hasRank=True)
    table.name, table.type = _bytes(tensor.name), _TYPE_NUMBERS[tensor.dtype]
    table.shape, table.shapeSignature = list(tensor.shape), tensor.signature
    table.buffer, table.isVariable = buffers[tensor.data], tensor.variable
    if tensor.quantization or table.quantization:
        stored = table.quantization = copy.copy(
            table.quantization or schema.QuantizationParametersT()
        )
        given = tensor.quantization or Quantization((), ())
        stored.scale, stored.zeroPoint = given.scales or None, given.zero_points or None
        stored.quantizedDimension, stored.details = given.axis, copy.copy(stored.details)
        for name, other in tensor.blocks.items():
            setattr(stored.details, name, tensors[other])
    return table


def _code_table(op: str, version: int) -> Any:
    kind, _, rest = op.partition(":")
    number = int(rest) if kind == "BUILTIN" else _OP_NUMBERS[kind]
    return schema.OperatorCodeT(
        deprecatedBuiltinCode=min(number, _OP_NUMBERS["PLACEHOLDER_FOR_GREATER_OP_CODES"]),
        builtinCode=number,
        customCode=rest if kind == "CUSTOM" else None,
        version=version,
    )


def _signature_table(signature: Signature, tensors: dict[Tensor, int]) -> Any:
    inputs, outputs = (
        [schema.TensorMapT(name=_bytes(name), tensorIndex=tensors[t]) for name, t in side.items()]
        for side in (signature.inputs, signature.outputs)
    )
    return schema.SignatureDefT(inputs, outputs, _bytes(signature.name), signature.subgraph)


def _metadata(model: EditableModel) -> dict[str, bytes]:
    """With the control edges at the nodes' present positions."""
    if control_edges.METADATA_NAME not in model.metadata:
        return model.metadata
    edges = []
    for graph in model.subgraphs:
        if graph.control_edges is None:  # The runtime ignores this entry, so it stays as it is.
            return model.metadata
        place = {node: index for index, node in enumerate(graph.nodes)}
        edges.append([(place[before], place[after]) for before, after in graph.control_edges])
    return {**model.metadata, control_edges.METADATA_NAME: control_edges.encode(edges)}


def _list(vector: Any) -> list[Any]:
    return [] if vector is None else list(vector.tolist())


def _text(raw: bytes | None) -> str:
    return (raw or b"").decode(errors="surrogateescape")


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
