"""How much a file may hold. A parsed field takes a hundred times the room of its bytes."""

from contextlib import suppress
from typing import Any

from google.protobuf.message import DecodeError

from outboard.errors import LimitExceededError
from outboard.wire import wire_format
from outboard.wire.sizes import format_size

MAX_TEXT_BYTES = 64 << 20  # Limit: A prototxt or JSON file (LIMIT_EXCEEDED)
#: In a binary file, all the numbers of a blob are one field.
MAX_FIELDS = 1_000_000  # Limit: Fields in a file (LIMIT_EXCEEDED)
MAX_LAYERS = 20_000  # Limit: Layers in a net (LIMIT_EXCEEDED)

_HARMLESS_BYTES = 256 << 10
_ADVICE = "weights belong in a binary file"


def check_text_size(content: bytes, what: str) -> None:
    if len(content) > MAX_TEXT_BYTES:
        raise LimitExceededError(
            f"{what} is text of more than {format_size(MAX_TEXT_BYTES)}; {_ADVICE}"
        )


def check_fields(count: int) -> None:
    if count > MAX_FIELDS:
        raise LimitExceededError(f"a message has at most {MAX_FIELDS} fields; {_ADVICE}")


def check_layers(count: int) -> None:
    if count > MAX_LAYERS:
        raise LimitExceededError(f"a net has at most {MAX_LAYERS} layers")


def check_binary(content: bytes, descriptor: Any) -> None:
    """Counts fields and layers without parsing them. The parser reports any damage."""
    if len(content) < _HARMLESS_BYTES:
        return
    fields, waiting = 0, [(memoryview(content), descriptor)]
    while waiting:
        (encoded, descriptor), layers = waiting.pop(), 0
        with suppress(DecodeError):
            for number, wire_type, _, payload, end in wire_format.spans(encoded):
                check_fields(fields := fields + 1)
                known = descriptor.fields_by_number.get(number)
                if known and known.message_type and wire_type == wire_format.DELIMITED:
                    check_layers(layers := layers + (known.name in ("layer", "layers")))
                    waiting.append((encoded[payload:end], known.message_type))
