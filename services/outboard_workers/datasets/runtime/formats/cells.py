"""What each format of tables gives: the columns' names, and blocks of cells."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from outboard.errors import LimitExceededError
from outboard.wire.tensors import Array

if TYPE_CHECKING:
    import pyarrow as pa

MAX_COLUMNS = 10_000  # Limit: Columns or arrays of a data set (LIMIT_EXCEEDED)
MAX_LINE_LENGTH = 4 << 20  # Limit: Characters in a line or cell of a data set (INVALID_DATA)
BLOCK_CELLS = 1 << 17
BLOCK_BYTES = 4 << 20


class Block(NamedTuple):
    #: Row after row, with no nulls.
    cells: "pa.StringArray"
    #: Where each row is in the file, counted from 1.
    places: Array


@dataclass(frozen=True)
class Cells:
    names: Sequence[str]
    blocks: Iterator[Block]
    #: What a place is.
    unit: str = "line"
    #: What is between a line's cells. It tells something of how numbers are written.
    delimiter: str = ","


def in_blocks(rows: Iterable[tuple[int, Sequence[str]]]) -> Iterator[Block]:
    import pyarrow as pa  # The reader of arrays shares this module's limits, and does without it.

    cells: list[str] = []
    places: list[int] = []
    size = 0
    for place, row in rows:
        cells += row
        places.append(place)
        size += sum(map(len, row))
        if len(cells) >= BLOCK_CELLS or size >= BLOCK_BYTES:
            yield Block(pa.array(cells, pa.string()), np.array(places))
            cells, places, size = [], [], 0
    if places:
        yield Block(pa.array(cells, pa.string()), np.array(places))


def check_width(columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise LimitExceededError(f"a data set may have at most {MAX_COLUMNS} columns or arrays")
