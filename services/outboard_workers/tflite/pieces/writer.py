"""Writes part of a model as a .tflite file of its own, with ai-edge-litert's schema."""

import copy
import re
from collections.abc import Iterable, Iterator
from typing import Any

import flatbuffers
from ai_edge_litert import schema_py_generated as schema

from outboard.errors import InvalidModelError, LimitExceededError, UnsupportedError
from outboard_workers.core.runtime.operations import failing_as
from outboard_workers.tflite.formats.graph import OMITTED
from outboard_workers.tflite.formats.model_file import Flatbuffer
from outboard_workers.tflite.pieces.cuts import Cut

_NAMES_A_SUBGRAPH = re.compile(r"[sS]ubgraph(Index|Indices)?$|^calledComputations$")
#: Fields of a quantization's details that hold the number of a tensor.
_NAMES_A_TENSOR = ("scales", "zeroPoints")
_BUFFER_ALIGNMENT = 16
MAX_PIECE_BYTES = (1 << 31) - (16 << 20)  # Limit: Weights in one piece (LIMIT_EXCEEDED)
# The other entries describe the whole model's inputs, nodes or memory plan.
_KEPT_METADATA = ("min_runtime_version",)
# The schema's classes check nothing, and the runtime's loader leaves some numbers unchecked too.
_CANNOT_COPY = "this TFLite model is damaged, so its parts cannot be copied"


class _Numbering(dict[int, int]):
    """Gives old numbers new ones, in the order that they are first asked for."""

    def __missing__(self, old: int) -> int:
        self[old] = len(self)
        return self[old]

    def all(self, numbers: Iterable[int] | None) -> list[int] | None:
        return (
            None if numbers is None else [n if n == OMITTED else self[n] for n in map(int, numbers)]
        )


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


class Writer:
    @failing_as(InvalidModelError, _CANNOT_COPY)
    def __init__(self, file: Flatbuffer) -> None:
        file.verify()
        self._file = file
        self._whole = schema.ModelT.InitFromPackedBuf(file.content, 0)

    @failing_as(InvalidModelError, _CANNOT_COPY)
    def calls_with_state(self, subgraph: int) -> list[int]:
        """The nodes that run, at any depth, a subgraph with resources or variables."""

        def has_state(operator: Any) -> bool:
            reached = list(_called(operator))
            for index in reached:  # The list grows as it is walked.
                for inner in self._whole.subgraphs[index].operators or ():
                    reached += (each for each in _called(inner) if each not in reached)
            return any(
                "resource" in each.types or any(info.variable for info in each.tensors)
                for each in map(self._file.subgraphs.__getitem__, reached)
            )

        operators = self._whole.subgraphs[subgraph].operators or ()
        return [index for index, operator in enumerate(operators) if has_state(operator)]

    @failing_as(InvalidModelError, _CANNOT_COPY)
    def write(self, subgraph: int, cut: Cut) -> bytes:
        subgraphs, buffers, codes = _Numbering({subgraph: 0}), _Numbering({0: 0}), _Numbering()
        piece = schema.ModelT()
        piece.version, piece.description, piece.subgraphs = (
            self._whole.version,
            self._whole.description,
            [],
        )
        while len(piece.subgraphs) < len(subgraphs):  # Copying one can find more that it calls.
            source = self._whole.subgraphs[list(subgraphs)[len(piece.subgraphs)]]
            part, tensors = copy.copy(source), _Numbering()
            operators = source.operators or []
            if not piece.subgraphs:
                part.inputs, part.outputs = cut.inputs, cut.outputs
                operators = [operators[index] for index in cut.nodes]
            part.inputs, part.outputs = tensors.all(part.inputs), tensors.all(part.outputs)
            part.operators = [self._operator(each, tensors, codes, subgraphs) for each in operators]
            part.tensors = list(self._tensors(source, tensors))
            for tensor in part.tensors:
                tensor.buffer = (
                    buffers[tensor.buffer] if self._file.buffers[tensor.buffer][1] else 0
                )
            part.debugMetadataIndex = -1
            piece.subgraphs.append(part)
        # Tensors name these by id, which does not change.
        piece.externalBuffers = self._whole.externalBuffers
        piece.externalBufferGroups = self._whole.externalBufferGroups
        piece.operatorCodes = [self._whole.operatorCodes[number] for number in codes]
        piece.metadata = [
            copy.copy(e)
            for e in self._whole.metadata or ()
            if (e.name or b"").decode(errors="replace") in _KEPT_METADATA
        ]
        for entry in piece.metadata:
            entry.buffer = buffers[entry.buffer]
        if sum(self._file.buffers[number][1] for number in buffers) > MAX_PIECE_BYTES:
            raise LimitExceededError("a piece holds at most 2 GiB of weights; cut into more")
        piece.buffers = [_AlignedBuffer(self._file.buffer(number)) for number in buffers]
        builder = flatbuffers.Builder()
        builder.Finish(piece.Pack(builder), file_identifier=b"TFL3")
        return bytes(builder.Output())

    def _tensors(self, source: Any, tensors: _Numbering) -> Iterator[Any]:
        """Copies of the numbered tensors, and then of those that hold their blocks' scales."""
        used, numbers = len(tensors), list(tensors)
        for number in numbers:  # The list grows as it is walked.
            tensor = copy.copy(source.tensors[number])
            details = tensor.quantization and tensor.quantization.details
            fields = [name for name in _NAMES_A_TENSOR if getattr(details, name, OMITTED) >= 0]
            if fields:
                tensor.quantization = copy.copy(tensor.quantization)
                details = tensor.quantization.details = copy.copy(details)
            for name in fields:
                if (other := getattr(details, name)) not in tensors:
                    numbers.append(other)
                setattr(details, name, tensors[other])
                if tensors[other] >= used and not self._is_stored(source.tensors[other]):
                    raise UnsupportedError(
                        f"this cut parts tensor {number} from tensor {other}, in which the model "
                        "computes its quantization"
                    )
            yield tensor

    def _is_stored(self, tensor: Any) -> bool:
        return bool(self._file.buffers[tensor.buffer][1] or tensor.externalBuffer)

    def _operator(
        self, source: Any, tensors: _Numbering, codes: _Numbering, subgraphs: _Numbering
    ) -> Any:
        operator = copy.deepcopy(source)
        operator.opcodeIndex, operator.debugMetadataIndex = codes[source.opcodeIndex], -1
        for side in ("inputs", "outputs", "intermediates"):
            setattr(operator, side, tensors.all(getattr(source, side)))
        for options, name, value in _subgraph_fields(operator):
            setattr(
                options, name, subgraphs[value] if isinstance(value, int) else subgraphs.all(value)
            )
        # Large options follow the whole model's flatbuffer.
        if (start := source.largeCustomOptionsOffset) > 1:
            operator.customOptions = list(
                self._file.content[start : start + source.largeCustomOptionsSize]
            )
            operator.largeCustomOptionsOffset = operator.largeCustomOptionsSize = 0
        return operator


def _subgraph_fields(operator: Any) -> Iterator[tuple[Any, str, Any]]:
    for options in filter(None, (operator.builtinOptions, operator.builtinOptions2)):
        for name, value in list(vars(options).items()):
            if value is not None and _NAMES_A_SUBGRAPH.search(name):
                yield options, name, value


def _called(operator: Any) -> Iterator[int]:
    for _, _, value in _subgraph_fields(operator):
        yield from [value] if isinstance(value, int) else map(int, value)
