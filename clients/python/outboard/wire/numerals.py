"""Numbers as spreadsheets show them. 1,234 has two meanings, so each is read with either mark."""

import math
import re
from collections.abc import Collection
from typing import NamedTuple

#: What a spreadsheet shows beside a number.
UNITS = ("", "%", "$", "€", "£", "¥", "₹", "₩", "₽")

_GAP = " \u00a0\u2009\u202f"
_GROUPING = f"'\u2019{_GAP}"
_SIGNS = "-+\u2212"
_SYMBOLS = "".join(UNITS)
#: No other text is a number. Arrow can run this too.
PATTERN = (
    rf"^(\(?)([{_SIGNS}]?)([{_SYMBOLS}]?)[{_GAP}]?([{_SIGNS}]?)([0-9.,][0-9.,{_GROUPING}]{{0,60}}?)"
    rf"([eE][-+]?[0-9]{{1,3}})?[{_GAP}]?([{_SYMBOLS}]?)(\)?)$"
)
_DIGITS = {
    mark: re.compile(
        rf"([0-9]*|[1-9][0-9]{{0,2}}([{other}{_GROUPING}])(?:[0-9]{{2,3}}\2)*[0-9]{{3}})"
        rf"(?:[{mark}]([0-9]*))?"
    )
    for mark, other in (".,", ",.")
}
AMBIGUOUS = "could have a decimal mark or a thousands separator, and no other number settles which"


class Numeral(NamedTuple):
    #: The value if the decimal mark is a point, and if it is a comma. NaN where there is none.
    point: float = math.nan
    comma: float = math.nan
    #: A place in UNITS.
    unit: int = 0

    @property
    def values(self) -> dict[str, float]:
        """By each decimal mark that gives one."""
        return {m: v for m, v in ((".", self.point), (",", self.comma)) if not math.isnan(v)}


def read(text: str) -> Numeral:
    if not (match := re.match(PATTERN, text)):
        return Numeral()
    opening, sign, before, second_sign, digits, exponent, after, closing = match.groups("")
    if len(opening) != len(closing) or len(opening + sign + second_sign) > 1 or (before and after):
        return Numeral()
    minus = "-" if opening + sign + second_sign not in ("", "+") else ""
    power = int(exponent[1:] or 0) - 2 * (before + after == "%")

    def value(mark: str) -> float:
        parts = _DIGITS[mark].fullmatch(digits)
        if not parts or not (parts[1] or parts[3]):
            return math.nan
        number = float(f"{minus}{re.sub('[^0-9]', '', parts[1])}.{parts[3] or 0}e{power}")
        return number if math.isfinite(number) else math.nan

    return Numeral(value("."), value(","), UNITS.index(before + after))


def likely_mark(ambiguous: str, elsewhere: Collection[str], delimiter: str) -> str:
    """For a cell such as 1,234, from the marks that other columns show. Empty if it is unclear."""
    marks = set(elsewhere)
    # Spreadsheets that write decimal commas put semicolons between cells, or else tabs.
    if "." in ambiguous and (delimiter == "," or (delimiter != ";" and not marks)):
        marks.add(".")
    return marks.pop() if len(marks) == 1 else ""
