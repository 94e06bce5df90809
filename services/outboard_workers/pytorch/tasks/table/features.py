"""How a table's columns become a network's inputs. A model ships with this."""

import math
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from outboard.errors import InvalidArgumentError
from outboard.v1.tensor_pb2 import DATA_TYPE_FLOAT32, DATA_TYPE_STRING, TensorSpec
from outboard.wire import numerals
from outboard.wire.missing import MISSING
from outboard.wire.tensors import Array
from outboard_workers.pytorch.tasks.table import dates

#: Of one cell. Later ones are not read.
MOST_WORDS = 64
#: Beyond this many deviations a value grows as its logarithm, so that no outlier swamps a row.
_LINEAR_RANGE = 3.0
#: In days. A date also tells its place in each of these.
_PERIODS = (365.2425, 7.0, 1.0)
# Chinese and Japanese put no spaces between words, so each character counts as one.
_WORD = re.compile(r"[\u3040-\u9fff]|[^\W_\u3040-\u9fff]+")

_WHOLE_NUMBER = re.compile(r"(-?)0*([1-9][0-9]*|0)(?:\.0+)?")
#: A column that has one of these pairs takes the others too.
_TRUTH_VALUES = (("false", "true"), ("no", "yes"), ("0", "1"))


@dataclass(frozen=True)
class Feature:
    """What was learnt of one column."""

    name: str
    is_text: bool
    kind: Literal["number", "date", "category", "words", "unused"]
    center: float = 0.0
    scale: float = 1.0
    #: Some training rows had no number or date, so the network is told when there is none.
    has_gaps: bool = False
    vocabulary: Sequence[str] = ()
    date_form: str = dates.ISO
    #: What stood for no value in the data set, beside the usual spellings.
    missing: Sequence[str] = ()

    def key(self, cell: bytes) -> str:
        return "" if (text := key(cell)) in self._missing_keys else text

    def numbers(self, cells: Array) -> Array | list[float]:
        if self.is_text:
            return [dates.days(self.key(cell), self.date_form) for cell in cells]
        if not self._missing_numbers:
            return cells
        return np.where(np.isin(cells.astype(np.float32), self._missing_numbers), np.nan, cells)

    def check(self, cells: Array) -> None:
        """A date in another form would count as missing, and give another answer."""
        for row, cell in enumerate(cells if self.kind == "date" else ()):
            if (text := self.key(cell)) and math.isnan(dates.days(text, self.date_form)):
                raise InvalidArgumentError(
                    f"input {self.name!r} has {cell[:40].decode(errors='replace')!r} in row {row}; "
                    f'write a date as {dates.examples(self.date_form)}, or "" for none'
                )

    @cached_property
    def _missing_keys(self) -> set[str]:
        return {key(each.encode()) for each in self.missing}

    @cached_property
    def _missing_numbers(self) -> list[np.float32]:
        readings = (list(numerals.read(each).values.values()) for each in self.missing)
        return [np.float32(values[0]) for values in readings if values]

    def spec(self) -> TensorSpec:
        # The name of an optional input is a pattern if it has a star.
        optional = self.kind == "unused" and "*" not in self.name
        dtype = DATA_TYPE_STRING if self.is_text else DATA_TYPE_FLOAT32
        return TensorSpec(name=self.name, dtype=dtype, shape=[-1], optional=optional)


class Encoder:
    """Gives "numbers", and "categories" and "words" if there are any, as rows of one embedding."""

    def __init__(self, features: Sequence[Feature]) -> None:
        def of(*kinds: str) -> list[Feature]:
            return [each for each in features if each.kind in kinds]

        self._scaled = [*of("number"), *of("date")]
        self._dates = len(of("date"))
        self._centers = np.array([each.center for each in self._scaled])
        self._scales = np.array([each.scale for each in self._scaled])
        self._gaps = np.array([each.has_gaps for each in self._scaled], bool)
        #: Row 0 is padding.
        self.embeddings = 1
        self._categories = [self._vocabulary(each) for each in of("category")]
        self._words = [self._vocabulary(each) for each in of("words")]
        self.numbers = len(self._scaled) + int(self._gaps.sum()) + 2 * len(_PERIODS) * self._dates
        self.embedded = len(self._categories) + len(self._words)

    @property
    def unseen(self) -> list[int]:
        """The rows that stand for no value in particular."""
        return [0, *(each.other for each in self._categories)]

    def encode(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        encoded = {"numbers": self._numbers(inputs)} if self._scaled else {}
        if self._categories:
            columns = [each.categories(inputs[each.name]) for each in self._categories]
            encoded["categories"] = np.array(columns, np.int64).T.copy()
        if self._words:
            encoded["words"] = np.stack([each.words(inputs[each.name]) for each in self._words], 1)
        return encoded

    def _numbers(self, inputs: Mapping[str, Array]) -> Array:
        columns = [each.numbers(inputs[each.name]) for each in self._scaled]
        # Training rounds as a caller's float32 does.
        values = np.array(columns, np.float32).T.astype(np.float64)
        if np.isinf(values).any():
            row, column = np.argwhere(np.isinf(values))[0]
            raise InvalidArgumentError(
                f"input {self._scaled[column].name!r} is infinite in row {row}; for a missing "
                "value, send NaN"
            )
        scores = (values - self._centers) / self._scales
        within = scores.clip(-_LINEAR_RANGE, _LINEAR_RANGE)
        parts = [within + np.copysign(np.log1p(np.abs(scores - within)), scores)]
        for period in _PERIODS if self._dates else ():
            angles = values[:, -self._dates :] % period * (2 * math.pi / period)
            parts += [np.sin(angles), np.cos(angles)]
        joined = np.hstack([*parts, np.isnan(values[:, self._gaps])])
        return np.where(np.isnan(joined), 0, joined).astype(np.float32, order="C")

    def _vocabulary(self, feature: Feature) -> "_Vocabulary":
        vocabulary = _Vocabulary(feature, self.embeddings)
        self.embeddings += 1 + len(feature.vocabulary)
        return vocabulary


class _Vocabulary:
    def __init__(self, feature: Feature, first: int) -> None:
        self.name, self._key = feature.name, feature.key
        #: For values that training saw seldom or never.
        self.other = first
        self._rows = {value: row for row, value in enumerate(feature.vocabulary, first + 1)}
        for pair in _TRUTH_VALUES if feature.kind == "category" else ():
            if self._rows.keys() - {""} == set(pair):
                rows = [self._rows[value] for value in pair]
                for other in _TRUTH_VALUES:
                    self._rows.update(zip(other, rows, strict=True))

    def categories(self, cells: Array) -> list[int]:
        values = cells.tolist()
        rows = {value: self._rows.get(self._key(value), self.other) for value in set(values)}
        return list(map(rows.__getitem__, values))

    def words(self, cells: Array) -> Array:
        rows = np.zeros((len(cells), MOST_WORDS), np.int64)
        for row, cell in zip(rows, cells, strict=True):
            found = words(self._key(cell))
            known = [self._rows[word] for word in found if word in self._rows][:MOST_WORDS]
            row[: len(known)] = known
        return rows


def key(cell: bytes) -> str:
    """The same for all the ways to write one value. Empty for one that is missing."""
    text = " ".join(unicodedata.normalize("NFKC", cell.decode(errors="replace")).casefold().split())
    if number := _WHOLE_NUMBER.fullmatch(text):  # A file has 03 or 3.0, and a caller 3.
        return number[1] + number[2]
    return "" if text in MISSING else text


def words(text: str) -> Iterable[str]:
    return dict.fromkeys(_WORD.findall(text))
