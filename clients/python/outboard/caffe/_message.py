"""Any Caffe message, read and edited by the worker."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, Self, TypeAlias

from google.protobuf.field_mask_pb2 import FieldMask
from google.protobuf.message import Message as Protobuf

from outboard._client.file_names import check_name
from outboard._client.files import FilePath
from outboard._client.operands import Operands, fetch
from outboard._client.operation import Driver, M, Remote, Steps, operation
from outboard._client.outputs import replacing
from outboard._client.tensor import as_names, checked_arguments
from outboard._client.transport import transfer
from outboard.caffe.v1 import messages_pb2 as pb
from outboard.errors import InvalidArgumentError
from outboard.wire.tensors import Array

FORMATS = {"text": pb.FORMAT_TEXT, "binary": pb.FORMAT_BINARY, "json": pb.FORMAT_JSON}
FORMAT_OF_SUFFIX = {
    **dict.fromkeys((".prototxt", ".pbtxt", ".txt"), "text"),
    ".json": "json",
    **dict.fromkeys((".binaryproto", ".pb", ".caffemodel", ".solverstate"), "binary"),
}
#: Names that promise one type of message, too.
_TYPE_OF_SUFFIX = {".caffemodel": "NetParameter", ".solverstate": "SolverState"}
Names: TypeAlias = str | Iterable[str]
#: One of ours, one of ``outboard.caffe.schema`` or of Caffe's own classes, or the text form.
MessageLike: TypeAlias = "Message[Any] | Protobuf | str"


class Message(Remote[M]):
    """It holds its own bytes and no handle. Each operation is one call, and edits it in place.

    Fields are named by paths, such as ``"batch_norm_param.eps"`` or ``"param.0.lr_mult"``. Edits of
    a net take ``layers`` and ``layer_types``, and then their paths start at each such layer.
    """

    def __init__(self, driver: Driver, type: str, content: bytes) -> None:
        super().__init__(driver)
        self.type = type
        #: As a file would hold it, in the format that it came in.
        self.content = content

    def __repr__(self) -> str:
        return f"<Message {self.type}, {len(self.content)} bytes>"

    def copy(self) -> Self:
        return type(self)(self._driver, self.type, self.content)

    @operation
    def read(self, path: str = "") -> Steps[pb.ReadMessageResponse]:
        """Its ``fields``, ``unknown_fields``, ``byte_size``, ``missing_required`` and ``text``."""
        with Operands(self._driver) as operands, checked_arguments():
            reply: pb.ReadMessageResponse = yield pb.ReadMessageRequest(
                message=document(self, operands), path=path
            )
        return reply

    @operation
    def set(
        self, values: Mapping[str, Any], *, layers: Names = (), layer_types: Names = ()
    ) -> Steps[bool]:
        """Set fields by path. Like every edit, it returns whether anything changed."""
        return self._edit(*assignments(values, layers, layer_types))

    @operation
    def set_from(self, source: MessageLike, mask: Names) -> Steps[bool]:
        """Give the masked fields their values in ``source``, and clear those that it lacks."""
        with Operands(self._driver) as operands, checked_arguments():
            values = pb.MaskedValues(mask=field_mask(mask), values=document(source, operands))
            return (yield from self._edit(pb.Edit(set=values)))

    @operation
    def clear(
        self, mask: Names = (), *, layers: Names = (), layer_types: Names = ()
    ) -> Steps[bool]:
        """Make fields absent, or with no mask, all of them."""
        return self._edit(edit(layers, layer_types, clear=field_mask(mask)))

    @operation
    def merge_from(self, source: MessageLike) -> Steps[bool]:
        with Operands(self._driver) as operands, checked_arguments():
            return (yield from self._edit(pb.Edit(merge_from=document(source, operands))))

    @operation
    def copy_from(self, source: MessageLike) -> Steps[bool]:
        with Operands(self._driver) as operands, checked_arguments():
            return (yield from self._edit(pb.Edit(copy_from=document(source, operands))))

    @operation
    def discard_unknown_fields(self) -> Steps[bool]:
        return self._edit(pb.Edit(discard_unknown=True))

    @operation
    def upgrade(self) -> Steps[bool]:
        """Bring a net or a solver to the current format, as Caffe's tools do."""
        return self._edit(pb.Edit(upgrade=True))

    @operation
    def swap(self, other: "Message[Any]", mask: Names = ()) -> Steps[None]:
        """Exchange the masked fields with another message, or with no mask, everything."""
        if not isinstance(other, Message):
            raise InvalidArgumentError(f"cannot swap with a {type(other).__name__}")
        with Operands(self._driver) as operands, checked_arguments():
            reply: pb.SwapMessagesResponse = yield pb.SwapMessagesRequest(
                first=document(self, operands),
                second=document(other, operands),
                mask=field_mask(mask),
            )
        self.content, other.content = (
            content_of(self._driver, each) for each in (reply.first, reply.second)
        )

    @operation
    def serialize(self, format: str = "binary") -> Steps[bytes]:
        """As ``"binary"``, ``"text"`` or ``"json"``."""
        return self._serialize(format)

    @operation
    def save(self, path: FilePath, format: str | None = None) -> Steps[None]:
        """In the format that the name says, or else ``format``, or else the one that it came in."""
        format = format_for(path, format, self.type)
        content = self.content if format is None else (yield from self._serialize(format))
        with replacing(path) as file:
            file.write(content)

    @operation
    def arrays(self) -> Steps[list[Array]]:
        """The blobs of a mean file or a solver state."""
        with Operands(self._driver) as operands:
            reply: pb.DecodeBlobsResponse = yield pb.DecodeBlobsRequest(
                message=document(self, operands)
            )
        return fetch(self._driver.lease, reply.blobs)

    def _serialize(self, format: str) -> Steps[bytes]:
        with Operands(self._driver) as operands:
            reply: pb.EditMessageResponse = yield pb.EditMessageRequest(
                message=document(self, operands), format=format_named(format)
            )
        return content_of(self._driver, reply.message)

    def _edit(self, *edits: pb.Edit) -> Steps[bool]:
        with Operands(self._driver) as operands:
            reply: pb.EditMessageResponse = yield pb.EditMessageRequest(
                message=document(self, operands), edits=edits
            )
        self.content = content_of(self._driver, reply.message)
        return reply.changed


def document(source: MessageLike, operands: Operands) -> pb.Document:
    if isinstance(source, Message):
        file = operands.file(source.content) if source.content else None
        return pb.Document(type=source.type, file=file)
    if isinstance(source, Protobuf):
        return pb.Document(type=source.DESCRIPTOR.name, binary=source.SerializePartialToString())
    return pb.Document(text=source)


def content_of(driver: Driver, result: pb.Document) -> bytes:
    if not result.file.HasField("handle"):
        return result.file.content or result.binary or (result.text or result.json).encode()
    return transfer.download_file(driver.lease, result.file)


def format_for(path: FilePath, asked: str | None, type: str = "") -> str | None:
    """The format in which to write a message, or with no type, a net's definition."""
    fitting = [each for each in FORMAT_OF_SUFFIX if _TYPE_OF_SUFFIX.get(each, type) == type]
    named = FORMAT_OF_SUFFIX.get(check_name(path, f"a {type or 'definition'}", *fitting))
    if asked and named and asked != named:
        raise InvalidArgumentError(f"cannot write {asked} to {path}, whose name says {named}")
    return asked or named


def format_named(name: str) -> pb.Format.ValueType:
    if name not in FORMATS:
        raise InvalidArgumentError(f"there is no format {name!r}; use {', '.join(FORMATS)}")
    return FORMATS[name]


def field_mask(paths: Names) -> FieldMask:
    with checked_arguments():
        return FieldMask(paths=as_names(paths))


def edit(layers: Names, layer_types: Names, **change: Any) -> pb.Edit:
    with checked_arguments():
        return pb.Edit(layers=as_names(layers), layer_types=as_names(layer_types), **change)


def assignments(values: Mapping[str, Any], layers: Names, layer_types: Names) -> list[pb.Edit]:
    """A string is taken as the text form of its value, and None clears."""
    with checked_arguments():
        layers, layer_types = as_names(layers), as_names(layer_types)
        return [
            edit(layers, layer_types, clear=field_mask(path))
            if value is None
            else edit(layers, layer_types, assign=pb.Assignment(path=path, value=_text(value)))
            for path, value in dict(values).items()
        ]


def _text(value: Any) -> str:
    if isinstance(value, list | tuple):
        return json.dumps(value, ensure_ascii=False)
    return str(value)
