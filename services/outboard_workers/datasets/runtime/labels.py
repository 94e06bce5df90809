"""Counts the rows of each class."""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from outboard.errors import InvalidDataError, LimitExceededError
from outboard.wire.tensors import Array

MAX_CLASSES = 10_000  # Limit: Classes of a data set (LIMIT_EXCEEDED)
MAX_CLASS_NAME = 256  # Limit: Characters in the name of a class (INVALID_DATA)
#: With more different whole numbers than this, the label is a quantity.
_MOST_NUMBERED_CLASSES = 1000


class Classes:
    def __init__(self) -> None:
        self._names = Counter[str]()
        self._numbers = Counter[int]()
        self._is_quantity = False

    def add_names(self, counts: Iterable[tuple[str, int]]) -> None:
        for name, rows in counts:
            if len(name) > MAX_CLASS_NAME:
                raise InvalidDataError(
                    f"the label {name[:40]!r}... has over {MAX_CLASS_NAME} characters, so it is "
                    "not the name of a class"
                )
            self._names[name] += rows
        if len(self._names) > MAX_CLASSES:
            raise LimitExceededError(f"the label has over {MAX_CLASSES} classes")

    def add_numbers(self, labels: Array) -> None:
        if not self._is_quantity:
            values, counts = np.unique(labels, return_counts=True)
            self._numbers.update(dict(zip(map(int, values), counts.tolist(), strict=True)))
            is_whole = values.dtype.kind != "f" or not (values % 1).any()
            self._is_quantity = not is_whole or len(self._numbers) > _MOST_NUMBERED_CLASSES

    def counts(self) -> list[tuple[str, int]]:
        numbers = () if self._is_quantity else sorted(self._numbers.items())
        return [*sorted(self._names.items()), *((str(value), rows) for value, rows in numbers)]

    def twins(self) -> tuple[str, str] | None:
        """Two names that differ only in letter case."""
        seen: dict[str, str] = {}
        for name in self._names:
            if (other := seen.setdefault(name.casefold(), name)) != name:
                return other, name
        return None
