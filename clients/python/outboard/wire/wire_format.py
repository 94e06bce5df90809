"""Protobuf's framing of a ``bytes`` field, by hand, where the library would copy too much."""

from collections.abc import Iterator

_LENGTH_DELIMITED = 2


def field_prefix(number: int, length: int) -> bytes:
    """What goes before ``length`` bytes of a field numbered below 16."""
    prefix = [number << 3 | _LENGTH_DELIMITED]
    while length > 0x7F:
        prefix.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*prefix, length])


def spans(message: bytes) -> Iterator[tuple[int, int, int, int]]:
    """Each field's number, and where it starts, its payload starts, and it ends.

    Raises ValueError at a field that ``field_prefix`` could not have begun.
    """
    end, size = 0, len(message)
    while end < size:
        start, tag = end, message[end]
        if tag & 0x87 != _LENGTH_DELIMITED:
            raise ValueError("not a length-delimited field with a short tag")
        length = shift = 0
        for byte in message[start + 1 : start + 6]:
            length |= (byte & 0x7F) << shift
            shift += 7
            if byte < 0x80:
                break
        else:
            raise ValueError("a field's length is cut short")
        payload = start + 1 + shift // 7
        if (end := payload + length) > size:
            raise ValueError("a field is cut short")
        yield tag >> 3, start, payload, end
