"""The rows of docs/reference/limits.md."""

import re
from typing import NamedTuple

from tests.support import ROOT

_ROW = re.compile(r"^\| (?!Limit |---)(.+?) \| (.+?) \|(.*?)\|(.*?)\|$", re.MULTILINE)
_NUMBER = re.compile(r"(under )?(2\^)?(\d[\d,]*)(?: ([KM])iB)?")
_UNITS = {"": 1, "K": 1 << 10, "M": 1 << 20}


class Limit(NamedTuple):
    #: The greatest that is allowed, for each number in its value.
    numbers: list[int]
    flag: str
    reason: str


def _number(under, power, digits, unit):
    number = int(digits.replace(",", ""))
    return (2**number if power else number) * _UNITS[unit] - bool(under)


LIMITS = {
    name.strip("`"): Limit(
        [_number(*each) for each in _NUMBER.findall(value)], flag.strip("` "), reason.strip("` ")
    )
    for name, value, flag, reason in _ROW.findall((ROOT / "docs/reference/limits.md").read_text())
}
