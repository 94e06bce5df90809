"""Small questions about any of Caffe's messages."""

import difflib
from collections.abc import Callable, Iterable, Iterator
from itertools import count
from typing import Any, TypeAlias

from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from outboard.caffe.v1 import schema_pb2
from outboard.errors import InvalidArgumentError

Suggest: TypeAlias = Callable[[str, Iterable[str]], str]

_SUGGESTIONS = 50


def message_class(name: str) -> type[Message]:
    """By its name alone, or with Caffe's package or ours."""
    types = schema_pb2.DESCRIPTOR.message_types_by_name
    if (short := name.rpartition(".")[2]) not in types:
        raise InvalidArgumentError(f"Caffe has no message {name!r}{suggestion(short, types)}")
    return GetMessageClass(types[short])


def suggestion(name: str, choices: Iterable[str]) -> str:
    by_lower_case = {choice[:100].lower(): choice for choice in choices}
    close = difflib.get_close_matches(name[:100].lower(), by_lower_case, 1, cutoff=0.8)
    return f" (did you mean {by_lower_case[close[0]]!r}?)" if close else ""


def first_suggestions() -> Suggest:
    """Each is slow, and a file may have any number of mistakes, so only the first few get one."""
    asked = count()
    return lambda name, choices: suggestion(name, choices) if next(asked) < _SUGGESTIONS else ""


def is_repeated(field: Any) -> bool:
    # Protobuf 7 has only the first, and protobuf 5 only the second.
    return bool(field.is_repeated if hasattr(field, "is_repeated") else field.label == 3)


def is_present(message: Message, field: Any) -> bool:
    return bool(
        getattr(message, field.name) if is_repeated(field) else message.HasField(field.name)
    )


def byte_size(message: Message) -> int:
    # Protobuf will not serialize an absent message that has required fields, even partially.
    return 0 if message == type(message)() else len(message.SerializePartialToString())


def walk(message: Message, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Message]]:
    """A message and all that it holds, each with its path."""
    yield path, message
    for field, value in message.ListFields():
        if field.message_type and is_repeated(field):
            for index, element in enumerate(value):
                yield from walk(element, (*path, field.name, str(index)))
        elif field.message_type:
            yield from walk(value, (*path, field.name))


def mend_strings(message: Message) -> None:
    """Make its own strings UTF-8, without which they cannot be copied to another field."""
    for field, value in message.ListFields():
        if field.type == field.TYPE_STRING and is_repeated(field):
            value[:] = [as_text(element) for element in value]
        elif field.type == field.TYPE_STRING:
            setattr(message, field.name, as_text(value))


def as_text(value: str | bytes) -> str:
    """A string field reads as bytes when it is not UTF-8. Escaped, such names stay distinct."""
    return value if isinstance(value, str) else value.decode(errors="backslashreplace")
