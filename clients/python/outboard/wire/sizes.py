"""Byte counts as people write them. Units are powers of 1024, as in JavaCPP and Docker."""

import re
from decimal import Decimal

from outboard.errors import InvalidArgumentError

_UNITS = ("", "K", "M", "G", "T", "P")
_SIZE = re.compile(r"\s*([0-9]{1,20}(?:\.[0-9]{1,20})?)\s*(?:([KMGTP])I?)?B?\s*", re.I | re.A)


def parse_size(text: str) -> int:
    match = _SIZE.fullmatch(text)
    if match:
        size = int(Decimal(match[1]) * 1024 ** _UNITS.index((match[2] or "").upper()))
        if size < 1 << 63:
            return size
    raise InvalidArgumentError(f"{text!r} is not a size; write one like 512M, 4G or 1048576")


def format_size(size: int) -> str:
    if size < 0:
        return f"-{format_size(-size)}"
    power = min(max(size.bit_length() - 1, 0) // 10, len(_UNITS) - 1)
    if power == 0:
        return f"{size} B"
    return f"{size / 1024**power:.1f} {_UNITS[power]}iB"
