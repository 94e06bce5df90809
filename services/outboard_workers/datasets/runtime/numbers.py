"""Reads cells as numbers. 1,234 has two meanings, so each is read with either decimal mark."""

import re
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from outboard.wire.missing import MISSING, MISSING_NUMBER
from outboard.wire.tensors import Array

#: What a spreadsheet shows beside a number. A cell's unit is a place in this.
UNITS = ("", "%", "$", "€", "£", "¥", "₹", "₩", "₽")

# Nearly all numbers are plain, and Arrow reads those. Python reads the rest.
_PLAIN = r"^-?(0|[1-9][0-9]{0,14})([.,][0-9]+)?([eE][-+]?[0-9]{1,2})?$"
_AMBIGUOUS = r"^-?[1-9][0-9]{0,2}[.,][0-9]{3}$"
_GAP = " \u00a0\u2009\u202f"
_GROUPING = f"'\u2019{_GAP}"
_SIGNS = "-+\u2212"
_SYMBOLS = "".join(UNITS)
_FORMATTED = (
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
#: Such as a postcode, or an identifier with more digits than a float has.
_CODE = re.compile(r"0[0-9]+|[0-9]{16,}")


class Numbers(NamedTuple):
    """Each has an element for each cell."""

    #: The value if the decimal mark is a point, and if it is a comma. NaN where there is none.
    point: Array
    comma: Array
    unit: Array
    is_code: Array
    is_missing: Array


def read(cells: pa.StringArray, missing: Collection[str]) -> Numbers:
    encoded = cells.dictionary_encode()
    texts = encoded.dictionary
    point, comma = np.full((2, len(texts)), np.nan)
    unit, is_code = np.zeros(len(texts), np.uint8), np.zeros(len(texts), bool)

    is_plain = _mask(pc.match_substring_regex(texts, _PLAIN))
    plain = texts.filter(is_plain)
    has_point, has_comma = (_mask(pc.match_substring(plain, mark)) for mark in ".,")
    value = _floats(pc.replace_substring(plain, ",", ".") if has_comma.any() else plain)
    grouped = np.where(_mask(pc.match_substring_regex(plain, _AMBIGUOUS)), value * 1000, np.nan)
    point[is_plain] = np.where(has_comma, grouped.round(), value)
    comma[is_plain] = np.where(has_point, grouped.round(), value)

    places = np.flatnonzero(~is_plain)
    places = places[_mask(pc.match_substring_regex(texts.take(places), _FORMATTED))]
    for at, text in zip(places.tolist(), texts.take(places).to_pylist(), strict=True):
        point[at], comma[at], unit[at] = _formatted(text)
        is_code[at] = bool(_CODE.fullmatch(text))

    is_missing = is_among(texts, [*MISSING, *MISSING_NUMBER, *missing])
    if missing:  # So that -999 also stands for -999.0.
        values = read(pa.array(list(missing), pa.string()), ()).point
        is_missing |= np.isin(point, values) | (np.isin(comma, values) & np.isnan(point))
    point[is_missing] = comma[is_missing] = np.nan
    indices = encoded.indices.to_numpy()
    return Numbers(*(each[indices] for each in (point, comma, unit, is_code, is_missing)))


def read_plain(cells: pa.StringArray) -> Array | None:
    """Much faster, for cells that are known to be numbers with a decimal point, or missing."""
    try:
        return _floats(pc.if_else(pc.equal(cells, ""), "nan", cells))
    except pa.ArrowInvalid:
        return None


def is_among(cells: pa.StringArray, spellings: Collection[str]) -> Array:
    lowered = pc.utf8_lower(pa.array(list(spellings), pa.string()))
    return _mask(pc.is_in(pc.utf8_lower(cells), lowered))


def _formatted(text: str) -> tuple[float, float, int]:
    match = re.match(_FORMATTED, text)
    assert match
    opening, sign, before, second_sign, digits, exponent, after, closing = match.groups("")
    if len(opening) != len(closing) or len(opening + sign + second_sign) > 1 or (before and after):
        return np.nan, np.nan, 0
    minus = "-" if opening + sign + second_sign not in ("", "+") else ""
    power = int(exponent[1:] or 0) - 2 * (before + after == "%")

    def value(mark: str) -> float:
        parts = _DIGITS[mark].fullmatch(digits)
        if not parts or not (parts[1] or parts[3]):
            return np.nan
        number = float(f"{minus}{re.sub('[^0-9]', '', parts[1])}.{parts[3] or 0}e{power}")
        return number if np.isfinite(number) else np.nan

    return value("."), value(","), UNITS.index(before + after)


def _mask(booleans: pa.BooleanArray) -> Array:
    mask: Array = booleans.to_numpy(zero_copy_only=False)
    return mask


def _floats(texts: pa.StringArray) -> Array:
    values: Array = texts.cast(pa.float64()).to_numpy()
    return values
