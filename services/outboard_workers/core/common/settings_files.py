"""Users' text files, as editors save them."""

import codecs
import tomllib
from typing import Any

from google.protobuf import json_format

from outboard.wire.sizes import format_size

UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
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


def decode_text(content: bytes) -> str:
    """With no byte-order mark, and with newlines for line ends."""
    # Bytes that are not UTF-8 turn up in comments, where replacing them loses nothing.
    text = content.decode("utf-16" if content.startswith(UTF16_MARKS) else "utf-8-sig", "replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def check_settings_size(size: int) -> None:
    if size > MAX_SETTINGS_BYTES:
        raise ValueError(f"it is larger than {format_size(MAX_SETTINGS_BYTES)}")


def parse_toml(text: str) -> dict[str, Any]:
    for number, line in enumerate(text.split("\n"), 1):
        if line.count(".") > MAX_DOTS_IN_A_LINE and not line.lstrip().startswith("#"):
            raise ValueError(f"line {number} has more than {MAX_DOTS_IN_A_LINE} dots")
    return tomllib.loads(text)
