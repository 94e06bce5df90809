"""The text form of a message, in both directions, with unknown fields kept."""

import codecs
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from google.protobuf import text_format
from google.protobuf.message import DecodeError, Message
from google.protobuf.text_encoding import CEscape

from outboard.wire import wire_format
from outboard.wire.text import TextError
from outboard_workers.caffe.messages import syntax
from outboard_workers.caffe.messages.problems import Problem, Severity
from outboard_workers.caffe.messages.reflection import is_repeated
from outboard_workers.caffe.messages.syntax import Entry, Quoted
from outboard_workers.caffe.messages.unknown import carry, unknown_fields

_ESCAPE = re.compile(
    rb"""\\(?:([0-7]{1,3})|x([0-9a-fA-F]{1,2})|u([0-9a-fA-F]{4})|([abfnrtv\\?'"]))"""
)
_PATH_FIELD = re.compile(r"source|weights|(.*_)?(net|file|folder|directory|prefix)|file_name")
_DRIVE = re.compile(rb"[A-Za-z]:\\[^\\]")
_PATH_ESCAPE = re.compile(rb"\\([abfnrtv]|[01][0-7]{0,2}|[2-7](?![0-7]{2}))")
_NUMBERED = re.compile(r"0x[0-9a-f]{8}|0x[0-9a-f]{16}|0|[1-9][0-9]{0,18}|1[0-8][0-9]{18}")


def merge(entries: Sequence[Entry], message: Message, layer: str = "") -> list[Problem]:
    """Put what was written into a message. What does not fit is reported and left out."""
    problems: list[Problem] = []
    seen = set()
    for entry in entries:
        field = message.DESCRIPTOR.fields_by_name.get(entry.name)
        try:
            if field is None:
                _keep(entry, message)
                continue
            if not is_repeated(field) and (entry.listed or entry.name in seen):
                raise ValueError("is not a repeated field, and is specified multiple times")
            seen.add(entry.name)
            if field.message_type:
                problems += _merge_message(entry, field, message, layer)
            elif note := _set_scalar(entry, field, message):
                problems.append(Problem(Severity.WARNING, note, entry.line, layer))
        except ValueError as error:
            problems.append(Problem(Severity.ERROR, f"{entry.name} {error}", entry.line, layer))
    return problems


def merge_text(text: str, message: Message) -> list[Problem]:
    try:
        return merge(syntax.parse(text), message)
    except TextError as error:
        return [Problem(Severity.ERROR, error.problem, error.line)]


def write(message: Message) -> str:
    return "".join(f"{line}\n" for line in _lines(message, ""))


def value_text(field: Any, value: Any) -> str:
    """One value, or one element of a repeated field, on one line."""
    if field.message_type:
        return " ".join(["{", *(line.lstrip() for line in _lines(value, "")), "}"])
    if field.enum_type:
        return str(field.enum_type.values_by_number[value].name)
    if isinstance(value, str | bytes):
        return quoted(value)
    if isinstance(value, float):
        shortest = np.float32(value) if field.type == field.TYPE_FLOAT else value
        return str(shortest).removesuffix(".0")
    return str(value).lower()


def quoted(value: Any) -> str:
    """A string or bytes, as a literal."""
    return f'"{CEscape(value, as_utf8=isinstance(value, str))}"'


def field_text(field: Any, value: Any) -> str:
    if is_repeated(field):
        return f"[{', '.join(value_text(field, element) for element in value)}]"
    return value_text(field, value)


def _lines(message: Message, indent: str) -> Iterator[str]:
    for field, value in message.ListFields():
        for element in value if is_repeated(field) else [value]:
            if field.message_type:
                yield f"{indent}{field.name} {{"
                yield from _lines(element, indent + "  ")
                yield f"{indent}}}"
            else:
                yield f"{indent}{field.name}: {value_text(field, element)}"
    for unknown in unknown_fields(message):
        yield indent + unknown.text


def _merge_message(entry: Entry, field: Any, message: Message, layer: str) -> list[Problem]:
    if not isinstance(entry.value, list):
        raise ValueError("takes a block in braces")
    target = getattr(message, field.name)
    child = target.add() if is_repeated(field) else target
    child.SetInParent()
    if field.name in ("layer", "layers"):
        names = (e.value for e in entry.value if e.name == "name" and isinstance(e.value, Quoted))
        layer = "".join(literal[1:-1] for literal in next(names, ())) or layer
    return merge(entry.value, child, layer)


def _set_scalar(entry: Entry, field: Any, message: Message) -> str:
    """Returns a warning, if there is one."""
    written = entry.value
    if field.type in (field.TYPE_STRING, field.TYPE_BYTES):
        if not isinstance(written, Quoted):
            raise ValueError("takes a string in quotes")
        literals = [literal[1:-1].encode() for literal in written]
        as_path = any(_is_windows_path(literal, field.name) for literal in literals)
        pieces = literals if as_path else [_unescape(literal) for literal in literals]
        # Through the wire form, which takes strings that are not UTF-8 as Caffe does.
        message.MergeFromString(b"".join(wire_format.delimited(field.number, pieces)))
        return f"{field.name} is read as a Windows path, with no escapes" if as_path else ""
    if not isinstance(written, str):
        raise ValueError(f"takes {_wanted(field)}, with no quotes or braces")
    if field.enum_type and written.isidentifier() and written not in field.enum_type.values_by_name:
        carry(message, str(entry))  # A value that some fork adds.
        return ""
    try:
        value = _scalar(written, field)
        if is_repeated(field):
            getattr(message, field.name).append(value)
        else:
            setattr(message, field.name, value)
    except (ValueError, TypeError, OverflowError):
        raise ValueError(f"takes {_wanted(field)}, not {written[:40]}") from None
    return ""


def _scalar(word: str, field: Any) -> float | int | bool:
    if field.enum_type and word.isidentifier():
        return int(field.enum_type.values_by_name[word].number)
    if not word.isascii() or "_" in word:  # Python's numbers allow both.
        raise ValueError(word)
    if field.type == field.TYPE_BOOL:
        return bool(text_format.ParseBool(word))
    if field.type in (field.TYPE_FLOAT, field.TYPE_DOUBLE):
        return float(text_format.ParseFloat(word))
    return int(text_format.ParseInteger(word, is_signed=True, is_long=True))


def _wanted(field: Any) -> str:
    if field.enum_type:
        return f"one of {', '.join(field.enum_type.values_by_name)}"
    return {
        field.TYPE_BOOL: "true or false",
        field.TYPE_UINT32: "an integer from 0 to 4294967295",
        field.TYPE_INT32: "a 32-bit integer",
        field.TYPE_INT64: "a 64-bit integer",
    }.get(field.type, "a number")


def _is_windows_path(literal: bytes, field_name: str) -> bool:
    """Whether its backslashes were meant as themselves: Caffe would refuse or garble it."""
    if b"\\" not in literal:
        return False
    if _DRIVE.match(literal) or b"\\" in _ESCAPE.sub(b"", literal):
        return True
    single = literal.replace(b"\\\\", b"")
    return bool(_PATH_FIELD.fullmatch(field_name) and _PATH_ESCAPE.search(single))


def _unescape(literal: bytes) -> bytes:
    def character(match: re.Match[bytes]) -> bytes:
        octal, hexadecimal, code_point, letter = match.groups()
        if octal or hexadecimal:
            return bytes([int(octal, 8) & 0xFF if octal else int(hexadecimal, 16)])
        if code_point:
            return chr(int(code_point, 16)).encode(errors="replace")
        return letter if letter == b"?" else codecs.decode(match[0], "unicode_escape").encode()

    return _ESCAPE.sub(character, literal)


def _keep(entry: Entry, message: Message) -> None:
    """A field written by its number goes back under that number."""
    value = entry.value
    number = int(entry.name) if entry.name.isdigit() else 0
    if not 0 < number < wire_format.MAX_FIELD_NUMBER or isinstance(value, list):
        return carry(message, str(entry))
    if isinstance(value, Quoted):
        pieces = [_unescape(literal[1:-1].encode()) for literal in value]
        encoded = b"".join(wire_format.delimited(number, pieces))
    elif not _NUMBERED.fullmatch(value):
        return carry(message, str(entry))
    elif value.startswith("0x"):
        wire_type = wire_format.FIXED32 if len(value) == 10 else wire_format.FIXED64
        encoded = wire_format.varints(number << 3 | wire_type) + bytes.fromhex(value[2:])[::-1]
    else:
        encoded = wire_format.varints(number << 3 | wire_format.VARINT, int(value))
    try:
        message.MergeFromString(encoded)
    except DecodeError:
        raise ValueError("is the number of a field that cannot hold this value") from None
    return None
