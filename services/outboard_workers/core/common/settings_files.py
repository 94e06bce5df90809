"""The small TOML and JSON files in which users keep settings and rules."""

import tomllib
from typing import Any

from google.protobuf import json_format

from outboard.wire.sizes import format_size
from outboard.wire.text import decode_text

#: What reading JSON or TOML into a message raises. Protobuf's SystemError is for a lone surrogate.
JSON_ERRORS = (
    ValueError,
    TypeError,
    OverflowError,
    RecursionError,
    SystemError,
    json_format.ParseError,
)
MAX_SETTINGS_BYTES = 1 << 20  # Limit: A rules or settings file (INVALID_ARGUMENT)
#: ``tomllib`` needs memory for the square of a dotted key's length.
MAX_DOTS_IN_A_LINE = 100  # Limit: Dots in a line of TOML (INVALID_ARGUMENT)


def check_settings_size(size: int) -> None:
    if size > MAX_SETTINGS_BYTES:
        raise ValueError(f"it is larger than {format_size(MAX_SETTINGS_BYTES)}")


def parse_toml(content: bytes) -> dict[str, Any]:
    text = decode_text(content, comments=True)
    for number, line in enumerate(text.split("\n"), 1):
        if line.count(".") > MAX_DOTS_IN_A_LINE and not line.lstrip().startswith("#"):
            raise ValueError(f"line {number} has more than {MAX_DOTS_IN_A_LINE} dots")
    return tomllib.loads(text)
