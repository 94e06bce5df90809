"""Learns each column's scale or vocabulary from the training rows."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import chain

import numpy as np

from outboard.errors import InvalidArgumentError
from outboard.wire.tensors import Array
from outboard_workers.core.common.inputs import listing
from outboard_workers.datasets.runtime.reader import Reader
from outboard_workers.pytorch.tasks.table import dates
from outboard_workers.pytorch.tasks.table.features import Feature, key, words

#: With more than any of these, a random sample of the rows is enough.
_SAMPLE_ROWS, _SAMPLE_CELLS, _SAMPLE_TEXT_BYTES = 100_000, 2_000_000, 16 << 20
#: Shared by all the columns. Each step updates the whole embedding.
_VOCABULARY = 30_000
#: In a column with no more values than this, even one that comes once is a category.
_FEW_CATEGORIES = 10
_OUTLIERS = 0.01
#: Of those in a column of dates, which a caller may then send too.
_MOST_NOTES = 100
_IDENTIFIER = re.compile(r"(?i:(^|[\W_])(id|uuid|guid|index|key|row_?number))$|[a-z](Id|ID)$")
_LISTED = 10
_REASONS = {
    "identifier": "hold identifiers, which say nothing of a new row",
    "constant": "have the same value in every training row",
}


def sample(reader: Reader, rows: Array) -> Array:
    """The same for the same rows, and in no order."""
    count = min(len(rows), _SAMPLE_ROWS, max(_SAMPLE_CELLS // len(reader.inputs), 1000))
    return rows[np.random.RandomState(0).permutation(len(rows))[:count]]


def fit(reader: Reader, rows: Array, warnings: list[str]) -> list[Feature]:
    columns = _read(reader, sample(reader, rows))
    texts = sum(column.is_text for column in reader.inputs.values())
    features: list[Feature] = []
    unused: dict[str, list[str]] = {}
    for name, cells in columns.items():
        if is_text := reader.inputs[name].is_text:
            found = _from_text(name, cells, _VOCABULARY // texts, warnings)
        else:
            found = _from_numbers(name, cells, len(cells) == len(rows))
        if isinstance(found, str):
            unused.setdefault(found, []).append(name)
            found = Feature(name, is_text, "unused")
        features.append(replace(found, missing=[*reader.missing, *found.missing]))
    causes = [f"{_some(names)}: they {_REASONS[reason]}" for reason, names in unused.items()]
    if all(each.kind == "unused" for each in features):
        raise InvalidArgumentError(f"nothing can be learnt from the columns {'; '.join(causes)}")
    warnings += (f"the model does not use the columns {cause}" for cause in causes)
    if prose := [each.name for each in features if each.kind == "words"]:
        warnings.append(
            f"the columns {_some(prose)} have too many values to be categories, so the model "
            "reads their common words; for the meaning of a text, use text-classification"
        )
    return features


def _read(reader: Reader, rows: Array) -> Mapping[str, Array]:
    blocks, size = [], 0
    for block in reader.blocks(rows):
        blocks.append(reader.read(block))
        size += sum(sum(map(len, each)) for each in blocks[-1].values() if each.dtype.hasobject)
        if size > _SAMPLE_TEXT_BYTES:
            break
    return {name: np.concatenate([each[name] for each in blocks]) for name in reader.inputs}


def _from_numbers(name: str, values: Array, is_whole_column: bool) -> Feature | str:
    """Or why the column is of no use."""
    values = values.astype(np.float32).astype(np.float64)  # As the model takes them.
    present = values[~np.isnan(values)]
    distinct = len(np.unique(present))
    if not distinct or (distinct == 1 and len(present) == len(values) and is_whole_column):
        return "constant"
    if _IDENTIFIER.search(name) and not (present % 1).any() and _are_unique(present, distinct):
        return "identifier"
    return Feature(name, False, "number", *_scale(present), len(present) < len(values))


def _are_unique(values: Array, distinct: int) -> bool:
    # Long numbers that are neighbours have the same float32.
    return distinct > 0.95 * len(values) or bool(np.abs(values).min() > 1 << 24)


def _scale(values: Array) -> tuple[float, float]:
    """The mean and the deviation, which a few wild values do not move."""
    tamed = values.clip(*np.quantile(values, [_OUTLIERS, 1 - _OUTLIERS], method="nearest"))
    for each in (tamed, values):
        if each.min() < each.max():
            return float(each.mean()), float(each.std())
    return float(values[0]), max(abs(float(values[0])), 1.0)


def _from_text(name: str, cells: Array, room: int, warnings: list[str]) -> Feature | str:
    counts = Counter[str]()
    for cell, count in Counter(cells.tolist()).items():
        counts[key(cell)] += count
    if len(counts) == 1:
        return "constant"
    present = {value: count for value, count in counts.items() if value}
    forms = dates.forms_of(present) if len(present) > _FEW_CATEGORIES else []
    if len(forms) == 1:
        days = np.array([dates.days(value, forms[0]) for value in counts])
        known = np.repeat(days, list(counts.values()))
        known = known[~np.isnan(known)]
        has_gaps = len(known) < len(cells)
        notes = {e: count for e, count in present.items() if np.isnan(dates.days(e, forms[0]))}
        if missing := _common(notes, 1, _MOST_NOTES):
            warnings.append(
                f"the column {name!r} holds dates, so what is none counts as missing, such as "
                f"{_some([each[:40] for each in missing])}"
            )
        scale = _scale(known)
        return Feature(name, True, "date", *scale, has_gaps, date_form=forms[0], missing=missing)
    if forms:
        warnings.append(
            f"the column {name!r} is not read as dates, since either the day or the month could "
            "come first; write them as 2024-01-31"
        )
    is_few = len(counts) <= _FEW_CATEGORIES and len(counts) < len(cells)
    common = _common(counts, 1 if is_few else 2, room)
    if 2 * sum(present.get(value, 0) for value in common) >= sum(present.values()):
        return Feature(name, True, "category", vocabulary=common)
    return "identifier" if _IDENTIFIER.search(name) else _from_words(name, present, room)


def _from_words(name: str, present: Iterable[str], room: int) -> Feature | str:
    rows = [list(words(value)) for value in present]
    seen = Counter(chain.from_iterable(rows))
    # Parts of identifiers meet by chance, and a word in every row says nothing.
    least = max(len(rows) // 2000, 3)
    telling = {
        word: count
        for word, count in seen.items()
        if count < len(rows) and (word.isalpha() or count >= 4 * least)
    }
    vocabulary = _common(telling, least, room)
    if 5 * sum(map(set(vocabulary).isdisjoint, rows)) > 4 * len(rows):
        return "identifier"
    return Feature(name, True, "words", vocabulary=vocabulary)


def _common(counts: Mapping[str, int], least: int, most: int) -> list[str]:
    frequent = (value for value, count in counts.items() if count >= least)
    return sorted(frequent, key=lambda value: (-counts[value], value))[:most]


def _some(names: list[str]) -> str:
    return listing(names[:_LISTED]) + f" and {len(names) - _LISTED} more" * (len(names) > _LISTED)
