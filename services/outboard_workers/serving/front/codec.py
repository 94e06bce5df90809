"""Reads ModelInferRequest and writes ModelInferResponse, without protobuf's copies of the elements.

What is left of a request once its id and raw elements are cut out is the same from call to call,
so it is parsed and checked once, and after that only compared.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from typing import NamedTuple, TypeVar

import numpy as np
from google.protobuf.message import DecodeError

from outboard.errors import InvalidArgumentError
from outboard.inference.v1 import inference_pb2 as pb
from outboard.wire import tensors
from outboard.wire.datatypes import datatype_name
from outboard.wire.tensors import Bytes
from outboard.wire.wire_format import DELIMITED, field_prefix, spans
from outboard_workers.core.common import copying
from outboard_workers.core.common.casting import convert
from outboard_workers.serving.front.messages import Header, Input, Output, Request, Response
from outboard_workers.serving.front.parameters import Parameters, read_header, read_input, read_step

T = TypeVar("T")

_ID = pb.ModelInferRequest.ID_FIELD_NUMBER
_RAW_INPUT = pb.ModelInferRequest.RAW_INPUT_CONTENTS_FIELD_NUMBER
_RAW_OUTPUT = pb.ModelInferResponse.RAW_OUTPUT_CONTENTS_FIELD_NUMBER
_REMEMBERED_HEADER_BYTES = 2048
_REMEMBERED_LENGTHS = 256
_MAX_FIELDS = 4096
_FINAL = pb.ModelInferResponse(
    parameters={"triton_final_response": pb.InferParameter(bool_param=True)}
).SerializeToString()
#: The field of InferTensorContents for each datatype that has one, and the type of that field.
_TYPED = {
    "BOOL": ("bool_contents", "bool"),
    **dict.fromkeys(("INT8", "INT16", "INT32"), ("int_contents", "int32")),
    "INT64": ("int64_contents", "int64"),
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), ("uint_contents", "uint32")),
    "UINT64": ("uint64_contents", "uint64"),
    "FP32": ("fp32_contents", "float32"),
    "FP64": ("fp64_contents", "float64"),
    "BYTES": ("bytes_contents", "object"),
}


class _Outline(NamedTuple):
    """Where the parts of a request lie."""

    #: Its whole field.
    id: slice
    raw: list[slice]
    #: The other fields, joined.
    rest: bytes


class _Template:
    """Reads the requests that differ from one only in the bytes of their ids and raw elements."""

    __slots__ = ("_fixed", "_header", "_id", "_raw", "_step")

    def __init__(self, message: bytes, outline: _Outline, request: Request) -> None:
        self._header, self._step, self._id = request.header, request.step, outline.id
        self._raw = _by_input(request.header, outline.raw)
        free = [(each.start, each.stop) for each in outline.raw]
        if self._id.stop:  # Its key and its length take a byte each, or it would not be ASCII.
            free.append((self._id.start + 2, self._id.stop))
        self._fixed, at = [], 0
        for start, end in sorted(free):
            self._fixed.append((at, message[at:start]))
            at = end
        if at < len(message):
            self._fixed.append((at, message[at:]))

    def read(self, message: bytes) -> tuple[Request, bytes] | None:
        for at, expected in self._fixed:
            if not message.startswith(expected, at):
                return None
        if not (id_field := message[self._id]).isascii():
            return None
        view = memoryview(message)
        elements = [each and view[each] for each in self._raw]
        return Request(self._header, elements, self._step), id_field


#: From the last request of each length.
_templates: dict[int, _Template] = {}


def read_request(message: bytes) -> tuple[Request, bytes]:
    """And the whole field of its id, which a response repeats as it is."""
    if (template := _templates.get(len(message))) and (found := template.read(message)):
        return found
    outline = _outline(message)
    rest, id_field, raw = _cut(message, outline)
    small = len(rest) <= _REMEMBERED_HEADER_BYTES
    request = (_parse_remembering if small else _parse)(rest, bool(raw))
    if not raw:
        return request, id_field
    request = Request(request.header, _by_input(request.header, raw), request.step)
    if outline and len(message) - sum(map(len, raw)) <= _REMEMBERED_HEADER_BYTES:
        if len(_templates) >= _REMEMBERED_LENGTHS:
            _templates.clear()
        if id_field.isascii():
            _templates[len(message)] = _Template(message, outline, request)
    return request, id_field


def write_response(id_field: bytes, response: Response) -> bytes:
    model, version, outputs, memory = response
    pieces: list[Bytes] = [id_field]
    size = 0
    for prefix, start, end in _response_layout(model, version, outputs):
        pieces += (prefix, memory[start:end])
        size += end - start
    return b"".join(pieces) if size < copying.LARGE_BYTES else copying.join(pieces)


def stream_response(response: bytes) -> bytes:
    number = pb.ModelStreamInferResponse.INFER_RESPONSE_FIELD_NUMBER
    return b"".join((field_prefix(number, len(_FINAL) + len(response)), _FINAL, response))


def stream_failure(request: bytes, problem: str) -> bytes:
    failure = pb.ModelStreamInferResponse(error_message=problem)
    failure.infer_response.MergeFromString(_FINAL)
    with suppress(DecodeError):
        failure.infer_response.MergeFromString(_cut(request, _outline(request))[1])
    return failure.SerializeToString()


def _outline(message: bytes) -> _Outline | None:
    """None if it has a great many fields, or is damaged: protobuf will know."""
    id_field, raw, rest, view, end = slice(0, 0), [], [], memoryview(message), 0
    try:
        for number, wire_type, start, payload, end in islice(spans(message), _MAX_FIELDS):
            if number == _RAW_INPUT and wire_type == DELIMITED:
                raw.append(slice(payload, end))
            elif number == _ID and wire_type == DELIMITED:
                message[payload:end].decode()  # Or the response would not parse.
                id_field = slice(start, end)
            else:
                rest.append(view[start:end])
    except (DecodeError, UnicodeDecodeError):
        return None
    return _Outline(id_field, raw, b"".join(rest)) if end == len(message) else None


def _cut(message: bytes, outline: _Outline | None) -> tuple[bytes, bytes, Sequence[Bytes]]:
    """The message without its id and raw elements; the id's field; and those elements."""
    if outline:
        view = memoryview(message)
        return outline.rest, message[outline.id], [view[each] for each in outline.raw]
    parsed = pb.ModelInferRequest.FromString(message)
    copies = list(parsed.raw_input_contents)
    parsed.ClearField("raw_input_contents")
    return (
        parsed.SerializeToString(),
        pb.ModelInferResponse(id=parsed.id).SerializeToString(),
        copies,
    )


def _by_input(header: Header, raw: Sequence[T]) -> list[T | None]:
    """An input in shared memory has no raw elements."""
    if len(raw) != (inline := sum(not each.shared for each in header.inputs)):
        raise InvalidArgumentError(
            f"the request has {len(raw)} raw_input_contents for {inline} inputs"
        )
    given = iter(raw)
    return [None if each.shared else next(given) for each in header.inputs]


def _parse(message: bytes, has_raw: bool) -> Request:
    request = pb.ModelInferRequest.FromString(message)
    inputs, typed = [], []
    for given in request.inputs:
        each = read_input(given.name, given.datatype, given.shape, _values(given.parameters))
        if given.contents.ListFields() and (has_raw or each.shared):
            raise InvalidArgumentError(
                f"input {each.name!r} has contents, and the request also sends elements raw or "
                "puts that input in shared memory; choose one"
            )
        inputs.append(each)
        typed.append(None if has_raw or each.shared else _encode_typed(given, each))
    outputs = [(each.name, _values(each.parameters)) for each in request.outputs]
    header = read_header(request.model_name, request.model_version, inputs, outputs)
    return Request(header, typed, read_step(_values(request.parameters)))


_parse_remembering = lru_cache(256)(_parse)


def _values(parameters: Mapping[str, pb.InferParameter]) -> Parameters:
    return {name: value for name, each in parameters.items() for _, value in each.ListFields()}


def _encode_typed(given: pb.InferTensor, described: Input) -> Bytes:
    what = f"input {given.name!r}"
    field, stored_as = _TYPED.get(given.datatype, ("raw_input_contents", ""))
    values = getattr(given.contents, field, ())
    if len(values) != (count := tensors.element_count(described.shape)):
        raise InvalidArgumentError(
            f"{what} has shape {list(described.shape)}, which takes {count} elements in {field}, "
            f"not {len(values)}"
        )
    if not count:
        return b""
    array = np.array(list(values) if stored_as == "object" else values, stored_as)
    if tensors.dtype_code(array.dtype) != described.dtype:
        array = convert(array, described.dtype, what)
    return tensors.encode(array)


@lru_cache(256)
def _response_layout(
    model: str, version: int, outputs: tuple[Output, ...]
) -> list[tuple[bytes, int, int]]:
    """Bytes to write, each followed by a range of the workspace."""
    header = pb.ModelInferResponse(model_name=model, model_version=str(version))
    layout = []
    for name, dtype, shape, start, end in outputs:
        header.outputs.add(name=name, datatype=datatype_name(dtype), shape=shape)
        layout.append((field_prefix(_RAW_OUTPUT, end - start), start, end))
    return [(header.SerializeToString(), 0, 0), *layout]
