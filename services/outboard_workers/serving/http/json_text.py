"""Parses a request's JSON within limits, and reads its fields with errors that name them."""

import codecs
import json
import math
from collections.abc import Collection
from typing import Any, TypeAlias, TypeVar

import numpy as np
import orjson

from outboard.errors import InvalidArgumentError, LimitExceededError
from outboard.wire.sizes import format_size
from outboard.wire.tensors import Bytes
from outboard_workers.core.common.inputs import listing

T = TypeVar("T")
Object: TypeAlias = dict[str, Any]

MAX_JSON_BYTES = 64 << 20  # Limit: The JSON of an HTTP request (LIMIT_EXCEEDED)
MAX_VALUES = 4_000_000  # Limit: Values in the JSON of an HTTP request (LIMIT_EXCEEDED)
MAX_DEPTH = 64  # Limit: Nesting of the JSON of an HTTP request (INVALID_ARGUMENT)
_MAX_NAME = 1024  # Limit: Characters in a name or an id in JSON (INVALID_ARGUMENT)
_ADVICE = "send fewer rows, or binary tensors"
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{},"'))
_NOUNS = {
    dict: "an object",
    list: "a list",
    str: "a string",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    type(None): "null",
}


def check_size(text: Bytes) -> int:
    if len(text) > MAX_JSON_BYTES:
        raise LimitExceededError(
            f"a request has at most {format_size(MAX_JSON_BYTES)} of JSON; {_ADVICE}"
        )
    return len(text)


def parse(content: Bytes, keys: Collection[str]) -> Object:
    """An object with no other keys. NaN, Infinity and -Infinity may stand bare."""
    text = bytes(content).removeprefix(codecs.BOM_UTF8)
    _check_structure(text)
    try:
        try:
            document = orjson.loads(text)
        except orjson.JSONDecodeError:
            if b"NaN" not in text and b"Infinity" not in text:
                raise
            document = json.loads(text.decode(), parse_float=_finite)
    except ValueError as error:
        raise InvalidArgumentError(f"the body is not JSON in UTF-8: {error}") from None
    return as_object(document, "the body", keys)


def as_object(value: object, what: str, keys: Collection[str]) -> Object:
    if not isinstance(value, dict):
        raise InvalidArgumentError(f"{what} must be an object, not {noun(type(value))}")
    for key in value:
        if key not in keys:
            raise InvalidArgumentError(
                f"{what} has the unknown key {key[:_MAX_NAME]!r}; its keys are {listing(keys)}"
            )
    return value


def optional(holder: Object, key: str, kind: type[T]) -> T | None:
    """null counts as absent. A string here is a name, and not content."""
    if (value := holder.get(key)) is None:
        return None
    if type(value) is not kind:
        raise InvalidArgumentError(f"{key!r} must be {noun(kind)}, not {noun(type(value))}")
    if isinstance(value, str):
        check_name(value, repr(key))
    return value


def required(holder: Object, key: str, kind: type[T]) -> T:
    if (value := optional(holder, key, kind)) is None:
        raise InvalidArgumentError(f"{key!r} is missing; it must be {noun(kind)}")
    return value


def check_name(name: str, what: str) -> None:
    if len(name) > _MAX_NAME:
        raise InvalidArgumentError(f"{what} has at most {_MAX_NAME} characters")
    utf8(name, what)


def utf8(text: str, what: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise InvalidArgumentError(f"{what} has half of a surrogate pair") from None


def noun(kind: type) -> str:
    return _NOUNS[kind]


def _finite(text: str) -> float:
    if math.isinf(number := float(text)):
        raise ValueError(f"{text[:40]} is too large for any type")
    return number


def _check_structure(text: bytes) -> None:
    """Before anything is built for it."""
    if len(text) < MAX_VALUES and text.count(b"[") + text.count(b"{") <= MAX_DEPTH:
        return
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
    marks = marks[~np.logical_xor.accumulate(marks == ord('"'))]  # Those outside strings.
    opens = (marks == ord("[")) | (marks == ord("{"))
    closes = (marks == ord("]")) | (marks == ord("}"))
    steps = (opens.view(np.int8) - closes.view(np.int8))[opens | closes]
    if np.cumsum(steps[: 2 * MAX_VALUES], dtype=np.int32).max(initial=0) > MAX_DEPTH:
        raise InvalidArgumentError(f"the JSON is nested more than {MAX_DEPTH} deep")
    if np.count_nonzero(opens) + np.count_nonzero(marks == ord(",")) > MAX_VALUES:
        raise LimitExceededError(f"a request's JSON has at most {MAX_VALUES:,} values; {_ADVICE}")
