"""Reads a block of cells as numbers, each as ``numerals`` would."""

import re
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from outboard.wire import numerals
from outboard.wire.missing import MISSING, MISSING_NUMBER
from outboard.wire.tensors import Array

# Nearly all numbers are plain, and Arrow reads those. Python reads the rest.
_PLAIN = r"^-?(0|[1-9][0-9]{0,14})([.,][0-9]+)?([eE][-+]?[0-9]{1,2})?$"
_AMBIGUOUS = r"^-?[1-9][0-9]{0,2}[.,][0-9]{3}$"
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
    places = places[_mask(pc.match_substring_regex(texts.take(places), numerals.PATTERN))]
    for at, text in zip(places.tolist(), texts.take(places).to_pylist(), strict=True):
        point[at], comma[at], unit[at] = numerals.read(text)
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


def _mask(booleans: pa.BooleanArray) -> Array:
    mask: Array = booleans.to_numpy(zero_copy_only=False)
    return mask


def _floats(texts: pa.StringArray) -> Array:
    values: Array = texts.cast(pa.float64()).to_numpy()
    return values
