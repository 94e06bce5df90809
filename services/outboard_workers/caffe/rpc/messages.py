"""MessageService."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from typing import Any

from google.protobuf.message import Message

from outboard import wire
from outboard.caffe.v1 import messages_pb2 as pb
from outboard.caffe.v1 import schema_pb2 as schema
from outboard.errors import InvalidArgumentError, InvalidModelError
from outboard.v1.tensor_pb2 import DATA_TYPE_FLOAT32
from outboard_workers.caffe.messages import blobs, comments, formats, prototxt
from outboard_workers.caffe.messages.formats import Format
from outboard_workers.caffe.messages.problems import refuse_errors
from outboard_workers.caffe.messages.reflection import (
    byte_size,
    is_present,
    is_repeated,
    message_class,
    walk,
)
from outboard_workers.caffe.messages.unknown import unknown_fields
from outboard_workers.caffe.messages.upgrade import upgrade_net, upgrade_solver
from outboard_workers.caffe.tools import editing
from outboard_workers.core.common.casting import convert
from outboard_workers.core.runtime.context import Context
from outboard_workers.core.runtime.objects import StoredFile
from outboard_workers.core.runtime.operations import operation

_FORMATS: dict[int, Format] = {
    pb.FORMAT_TEXT: "text",
    pb.FORMAT_BINARY: "binary",
    pb.FORMAT_JSON: "json",
}
_MAX_VALUE_BYTES = 64 << 10  # Limit: A field whose value `ReadMessage` returns
_MAX_TEXT_BYTES = 256 << 10  # Limit: A message whose text `ReadMessage` returns
_MAX_UNKNOWN_FIELDS = 1000  # Limit: Unknown fields that `ReadMessage` lists


@dataclass
class _Opened:
    parsed: formats.Parsed
    content: bytes
    is_file: bool

    def __post_init__(self) -> None:
        self.message = self.parsed.message
        self._before = self.message.SerializePartialToString()

    @property
    def changed(self) -> bool:
        return bool(self.message.SerializePartialToString() != self._before)

    def result(self, context: Context, form: Format | None = None) -> pb.Document:
        form = form or self.parsed.format
        same = form == self.parsed.format and not self.changed
        content = self.content if same else formats.write(self.message, form)
        if not same and form == self.parsed.format == "text":
            content = comments.carried_over(self.content, content)
        document = pb.Document(type=self.message.DESCRIPTOR.name)
        if self.is_file or len(content) > wire.INLINE_BYTES // 2:
            document.file.CopyFrom(context.file_result(StoredFile([content])))
        else:
            setattr(document, form, content if form == "binary" else content.decode())
        return document


@operation
def read_message(request: pb.ReadMessageRequest, context: Context) -> pb.ReadMessageResponse:
    parsed = _open(request.message, context).parsed
    message = editing.descend(parsed.message, request.path)
    size = byte_size(message)
    unknown = (
        pb.UnknownField(path=".".join((*path, each.name)), text=each.text[:200])
        for path, part in walk(message)
        for each in unknown_fields(part)
    )
    return pb.ReadMessageResponse(
        type=message.DESCRIPTOR.name,
        format=pb.Format.Value(f"FORMAT_{parsed.format.upper()}"),
        fields=[_state(message, field) for field in message.DESCRIPTOR.fields],
        unknown_fields=islice(unknown, _MAX_UNKNOWN_FIELDS),
        byte_size=size,
        missing_required=message.FindInitializationErrors(),
        text=prototxt.write(message) if size <= _MAX_TEXT_BYTES else None,
        warnings=map(str, parsed.problems),
    )


@operation
def edit_message(request: pb.EditMessageRequest, context: Context) -> pb.EditMessageResponse:
    opened = _open(request.message, context)
    apply_edits(request.edits, opened.message, context)
    result = opened.result(context, format_of(request.format))
    return pb.EditMessageResponse(message=result, changed=opened.changed)


@operation
def swap_messages(request: pb.SwapMessagesRequest, context: Context) -> pb.SwapMessagesResponse:
    first = _open(request.first, context, what="the first message")
    second = _open(request.second, context, type(first.message), "the second message")
    editing.swap(first.message, second.message, request.mask.paths)
    return pb.SwapMessagesResponse(first=first.result(context), second=second.result(context))


@operation
def describe_message(
    request: pb.DescribeMessageRequest, context: Context
) -> pb.DescribeMessageResponse:
    response = pb.DescribeMessageResponse()
    message_class(request.type).DESCRIPTOR.CopyToProto(response.message_type)
    return response


@operation
def decode_blobs(request: pb.DecodeBlobsRequest, context: Context) -> pb.DecodeBlobsResponse:
    message = _open(request.message, context).message
    if not isinstance(message, schema.BlobProto | schema.BlobProtoVector | schema.SolverState):
        raise InvalidArgumentError(
            f"this is a {message.DESCRIPTOR.name}, and not a mean file or a solver state"
        )
    response = pb.DecodeBlobsResponse()
    for index, part in enumerate(p for _, p in walk(message) if isinstance(p, schema.BlobProto)):
        blob = blobs.decode(memoryview(part.SerializeToString()))
        if blob.flaw:
            raise InvalidModelError(f"blob {index} {blob.flaw}")
        response.blobs.append(context.result(blob.values.reshape(blob.shape)))
    return response


@operation
def encode_blob(request: pb.EncodeBlobRequest, context: Context) -> pb.EncodeBlobResponse:
    array = convert(context.array(request.blob, what="the blob"), DATA_TYPE_FLOAT32, "the blob")
    blob = blobs.Blob(array.shape, array.ravel(), legacy=array.ndim == 4)
    file = context.file_result(StoredFile(blobs.encode(blob)))
    return pb.EncodeBlobResponse(message=pb.Document(type="BlobProto", file=file))


def format_of(number: int) -> Format | None:
    if number and number not in _FORMATS:
        raise InvalidArgumentError(f"there is no format {number}")
    return _FORMATS.get(number)


def apply_edits(edits: Iterable[pb.Edit], message: Message, context: Context) -> None:
    for edit in edits:
        if edit.layers or edit.layer_types:
            for layer in editing.select_layers(message, edit.layers, edit.layer_types):
                _apply(edit, layer, context)
        else:
            _apply(edit, message, context)


def _apply(edit: pb.Edit, message: Message, context: Context) -> None:
    def other(document: pb.Document) -> Any:
        return _open(document, context, type(message), "an edit's message").message

    match edit.WhichOneof("change"):
        case "assign":
            editing.assign(message, edit.assign.path, edit.assign.value)
        case "set" if not edit.set.mask.paths:
            raise InvalidArgumentError("an edit sets no fields; give it a mask, or use copy_from")
        case "set":
            editing.copy_fields(other(edit.set.values), message, edit.set.mask.paths)
        case "clear":
            editing.clear(message, edit.clear.paths)
        case "merge_from":
            message.MergeFrom(other(edit.merge_from))
        case "copy_from":
            message.CopyFrom(other(edit.copy_from))
        case "discard_unknown" if edit.discard_unknown:
            message.DiscardUnknownFields()
        case "upgrade" if edit.upgrade and isinstance(message, schema.NetParameter):
            upgrade_net(message)
        case "upgrade" if edit.upgrade and isinstance(message, schema.SolverParameter):
            upgrade_solver(message)
        case None:
            raise InvalidArgumentError("an edit names no change")


def _open(
    document: pb.Document,
    context: Context,
    implied: type[Message] | None = None,
    what: str = "the message",
) -> _Opened:
    kind = message_class(document.type) if document.type else implied
    if implied and kind is not implied:
        raise InvalidArgumentError(
            f"{what} must be a {implied.DESCRIPTOR.name}, and is a {document.type}"
        )
    source = document.WhichOneof("content")
    if not (kind or source):
        raise InvalidArgumentError(f"{what} has neither a type nor content")
    form: Format
    if source == "file":
        content = context.file(document.file, what).read_bytes()
        form = formats.detect(content, what, kind)
    elif source == "binary":
        content, form = document.binary, "binary"
    else:
        content = (document.json or document.text).encode()
        form = "json" if source == "json" else "text"
    parsed = formats.read(content, kind, form, what)
    refuse_errors(parsed.problems, f"{what} is not a valid {parsed.message.DESCRIPTOR.name}: ")
    return _Opened(parsed, content, is_file=source == "file")


def _state(message: Message, field: Any) -> pb.FieldState:
    value = getattr(message, field.name)
    elements = value if is_repeated(field) else [value]
    if field.message_type:
        size = sum(map(byte_size, elements))
    else:
        size = len(value) if isinstance(value, str | bytes) else 8 * len(elements)
    return pb.FieldState(
        name=field.name,
        present=is_present(message, field),
        value=prototxt.field_text(field, value) if size <= _MAX_VALUE_BYTES else "...",
        default_value=prototxt.field_text(field, getattr(type(message)(), field.name)),
    )
