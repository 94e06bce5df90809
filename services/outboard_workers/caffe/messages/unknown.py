"""Fields that the schema lacks.

One from a binary file has a number and no name, and protobuf keeps it. One from a prototxt has a
name and no number, so its text rides in the highest field number, which no fork uses. Both then
survive whatever is done to their message, and go when its unknown fields are discarded.
"""

import re
from typing import Any, NamedTuple

from google.protobuf.message import Message
from google.protobuf.text_encoding import CEscape
from google.protobuf.unknown_fields import UnknownFieldSet

from outboard.wire import wire_format

_CARRIER = wire_format.MAX_FIELD_NUMBER
_CARRIED = re.compile(rb"([A-Za-z_]\w*|\d+)(: | \{).*")


class Unknown(NamedTuple):
    #: Its name, or else its number.
    name: str
    #: The whole field, in text form, on one line.
    text: str


def carry(message: Message, text: str) -> None:
    message.MergeFromString(b"".join(wire_format.delimited(_CARRIER, [text.encode()])))


def unknown_fields(message: Message) -> list[Unknown]:
    """Those of the message itself, and not of the messages in it."""
    return [_unknown(field) for field in numbered(message)]


def numbered(message: Message) -> list[Any]:
    """As protobuf has them: each with a ``field_number``, a ``wire_type`` and ``data``."""
    fields: Any = UnknownFieldSet(message)
    return list(fields)


def _unknown(field: Any) -> Unknown:
    number, data = field.field_number, field.data
    if field.wire_type == wire_format.DELIMITED:
        if number == _CARRIER and (carried := _CARRIED.fullmatch(data)):
            return Unknown(carried[1].decode(), data.decode(errors="replace"))
        value = f'"{CEscape(data, as_utf8=False)}"'
    elif field.wire_type == wire_format.VARINT:
        value = str(data)
    elif field.wire_type in (wire_format.FIXED32, wire_format.FIXED64):
        value = f"0x{data:0{8 if field.wire_type == wire_format.FIXED32 else 16}x}"
    else:
        value = f"{{ {' '.join(_unknown(member).text for member in data)} }}"
    return Unknown(str(number), f"{number}: {value}")
