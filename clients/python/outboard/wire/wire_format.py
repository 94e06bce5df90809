"""Protobuf's wire format, for the two jobs that its library cannot do.

Those are to leave a large payload where it lies, and to write a field that has no descriptor.
"""

from collections.abc import Iterator, Sequence

from google.protobuf.message import DecodeError

from outboard.wire.tensors import Bytes

VARINT, FIXED64, DELIMITED, FIXED32 = 0, 1, 2, 5
MAX_FIELD_NUMBER = (1 << 29) - 1
_FIXED_SIZES = {FIXED64: 8, FIXED32: 4}


def spans(message: Bytes) -> Iterator[tuple[int, int, int, int, int]]:
    """Each field's number and wire type, and where it starts, its payload starts, and it ends."""
    end, size = 0, len(message)
    while (start := end) < size:
        key, payload = message[start], start + 1
        if key > 0x7F:  # Few are, and every inference request comes this way.
            key, payload = read_varint(message, start)
        if (wire_type := key & 7) == DELIMITED:
            length, payload = read_varint(message, payload)
            end = payload + length
        elif wire_type == VARINT:
            end = read_varint(message, payload)[1]
        elif wire_type in _FIXED_SIZES:
            end = payload + _FIXED_SIZES[wire_type]
        else:
            raise DecodeError("a field has an unknown wire type")
        if end > size or key < 8:
            raise DecodeError("a field is cut short, or has no number")
        yield key >> 3, wire_type, start, payload, end


def read_varint(message: Bytes, start: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    if start < len(message) and (byte := message[start]) < 0x80:
        return byte, start + 1
    value = shift = 0
    for byte in message[start : start + 10]:
        value |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            return value, start + shift // 7
    raise DecodeError("a number is cut short")


def varints(*values: int) -> bytes:
    encoded = []
    for value in values:
        while value > 0x7F:
            encoded.append(value & 0x7F | 0x80)
            value >>= 7
        encoded.append(value)
    return bytes(encoded)


def field_prefix(number: int, length: int) -> bytes:
    """What goes before a payload of ``length`` bytes."""
    return varints(number << 3 | DELIMITED, length)


def delimited(number: int, pieces: Sequence[Bytes]) -> list[Bytes]:
    """The pieces of a field whose payload is the given pieces, which are not copied."""
    return [field_prefix(number, sum(map(len, pieces))), *pieces]
