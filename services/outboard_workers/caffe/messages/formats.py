"""Reads and writes a message as text, binary or JSON, whichever a file holds."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Literal, TypeAlias

from google.protobuf import json_format
from google.protobuf.message import DecodeError, Message

from outboard.caffe.v1.schema_pb2 import BlobProto, NetParameter, SolverParameter, SolverState
from outboard.errors import InvalidModelError
from outboard.wire import wire_format
from outboard.wire.text import TextError, decode_text, peek_text
from outboard_workers.caffe.messages import limits, prototxt, syntax
from outboard_workers.caffe.messages.problems import Problem, Severity
from outboard_workers.caffe.messages.reflection import is_repeated, walk
from outboard_workers.caffe.messages.unknown import unknown_fields
from outboard_workers.core.common.settings_files import JSON_ERRORS

Format: TypeAlias = Literal["text", "binary", "json"]

#: The messages that are whole files, and what people call those.
FILE_TYPES: dict[type[Message], str] = {
    NetParameter: "a net",
    SolverParameter: "a solver",
    SolverState: "a solver state",
    BlobProto: "a mean file",
}
#: Fields whose number means something else in another fork, with the same wire type.
CLASHES = {
    "PoolingParameter": {"round_mode": "ceil_mode or avg_include_pad"},
    "SolverParameter": {
        "layer_wise_reduce": "rampup_interval",
        "weights": "ap_version",
        "plateau_winsize": "show_per_class_result",
        "show_per_class_result": "plateau_winsize or solver_data_type",
    },
}
_OTHER_FILES = {
    b"\x89HDF": "an HDF5 file; have Caffe save it with snapshot_format: BINARYPROTO",
    b"\x1f\x8b": "compressed with gzip; unpack it first",
    b"PK\x03\x04": "a zip archive or a folder; name the file in it",
}
# A binary message has tags and lengths below 0x20 from its first bytes on.
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x19\x1c-\x1f]")
_UNKNOWN_KEY = "@unknown"


@dataclass
class Parsed:
    message: Any
    format: Format
    problems: list[Problem] = field(default_factory=list)
    #: The line on which each of a net's layers starts.
    layer_lines: list[int] = field(default_factory=list)


def detect(content: bytes, what: str, kind: type[Message] | None = None) -> Format:
    for magic, description in _OTHER_FILES.items():
        if content.startswith(magic):
            raise InvalidModelError(f"{what} is {description}")
    if _CONTROL.search(head := peek_text(content[:4096])):
        return "binary"
    if kind and len(content) < 64 and _is_exactly(content, kind):
        return "binary"  # A few fields may have no control byte among them.
    return "json" if head.lstrip().startswith("{") else "text"


def read(content: bytes, kind: type[Message] | None, form: Format, what: str) -> Parsed:
    """With no ``kind``, as whichever kind of file it fits best.

    Content that cannot be read at all is refused. Lesser mistakes are among the problems.
    """
    if form == "binary":
        return _read_binary(content, kind or identify_binary(content), what)
    limits.check_text_size(content, what)
    try:
        if form == "json":
            return _read_json(decode_text(content), kind, what)
        entries = syntax.parse(decode_text(content, comments=True))
    except TextError as error:
        place = {"line": str(error.line)}
        raise InvalidModelError(f"{what} does not parse at {error}", place) from None
    message = (kind or _best_fit([entry.name for entry in entries]))()
    lines = [entry.line for entry in entries if entry.name in ("layer", "layers")]
    limits.check_layers(len(lines))
    return Parsed(message, form, prototxt.merge(entries, message), lines)


def write(message: Message, form: Format) -> bytes:
    if form == "binary":
        return message.SerializePartialToString()
    if form == "text":
        return prototxt.write(message).encode()
    return (json.dumps(_to_json(message), indent=2, ensure_ascii=False) + "\n").encode()


def identify_binary(content: bytes) -> type[Message]:
    """The kind of file whose fields have the numbers and wire types of the first ones here."""
    try:
        seen = {span[:2] for span in islice(wire_format.spans(content), 100)}
    except DecodeError:
        return NetParameter

    def fit(kind: type[Message]) -> int:
        return sum((each.number, _wire_type(each)) in seen for each in kind.DESCRIPTOR.fields)

    return max(FILE_TYPES, key=fit)


def clashes(message: Message) -> Iterator[str]:
    """What cannot be told from the binary form of a message."""
    for path, part in walk(message):
        rivals = CLASHES.get(part.DESCRIPTOR.name, {})
        for each, _ in part.ListFields() if rivals else ():
            if each.name in rivals:
                yield (
                    f"field {each.number} of {'.'.join(path) or part.DESCRIPTOR.name} is "
                    f"{each.name} in one fork and {rivals[each.name]} in another, and a binary "
                    "file does not say which; use the prototxt"
                )


def damaged(what: str, kind: type[Message]) -> InvalidModelError:
    whole = ".caffemodel" if kind is NetParameter else f"binary {kind.DESCRIPTOR.name}"
    return InvalidModelError(
        f"{what} is neither a prototxt nor a whole {whole}; it may have been cut short"
    )


def _wire_type(field: Any) -> int:
    if field.type in (field.TYPE_MESSAGE, field.TYPE_STRING) or field.GetOptions().packed:
        return wire_format.DELIMITED
    return wire_format.FIXED32 if field.type == field.TYPE_FLOAT else wire_format.VARINT


def _is_exactly(content: bytes, kind: type[Message]) -> bool:
    try:
        return not unknown_fields(kind.FromString(content))
    except DecodeError:
        return False


def _best_fit(names: list[str]) -> type[Message]:
    return max(FILE_TYPES, key=lambda kind: sum(n in kind.DESCRIPTOR.fields_by_name for n in names))


def _read_binary(content: bytes, kind: type[Message], what: str) -> Parsed:
    limits.check_binary(content, kind.DESCRIPTOR)
    try:
        message = kind.FromString(content)
    except DecodeError:
        raise damaged(what, kind) from None
    return Parsed(message, "binary", [Problem(Severity.WARNING, c) for c in clashes(message)])


def _read_json(text: str, kind: type[Message] | None, what: str) -> Parsed:
    limits.check_fields(sum(map(text.count, ",[{")))
    try:
        fields = json.loads(text)
        if not isinstance(fields, dict):
            raise ValueError("it must be an object")
        snake_case = [re.sub("([A-Z])", r"_\1", name).lower() for name in fields]
        message = (kind or _best_fit(snake_case))()
        return Parsed(message, "json", _from_json(fields, message))
    except JSON_ERRORS as error:
        cause = str(error).partition("\n")[0].replace("outboard.caffe.v1.", "")
        cause = cause.encode(errors="backslashreplace").decode()  # JSON allows lone surrogates.
        raise InvalidModelError(f"{what} does not parse as JSON: {cause}") from None


def _from_json(fields: dict[str, Any], message: Message) -> list[Problem]:
    descriptor, problems = message.DESCRIPTOR, []
    for name, value in fields.items():
        known = descriptor.fields_by_name.get(name) or descriptor.fields_by_camelcase_name.get(name)
        if name == _UNKNOWN_KEY:
            problems += prototxt.merge_text("\n".join(value), message)
        elif known and known.message_type and value is not None:
            target = getattr(message, known.name)
            limits.check_layers(len(value) if known.name in ("layer", "layers") else 0)
            for element in value if is_repeated(known) else [value]:
                if not isinstance(element, dict):
                    raise ValueError(f"{name} takes objects")
                child = target.add() if is_repeated(known) else target
                child.SetInParent()
                problems += _from_json(element, child)
        else:
            json_format.ParseDict({name: value}, message)
    return problems


def _to_json(message: Message) -> dict[str, Any]:
    fields = json_format.MessageToDict(message, preserving_proto_field_name=True)
    for path, part in walk(message):
        target: Any = fields
        for step in path:
            target = target[int(step) if isinstance(target, list) else step]
        unknown = [each.text for each in unknown_fields(part)]
        for each, value in part.ListFields():
            # JSON cannot hold a string that is not UTF-8, and the text form can.
            values = value if is_repeated(each) else [value]
            if each.type == each.TYPE_STRING and any(isinstance(v, bytes) for v in values):
                del target[each.name]
                unknown.append(f"{each.name}: {prototxt.field_text(each, value)}")
        if unknown:
            target[_UNKNOWN_KEY] = unknown
    return fields
