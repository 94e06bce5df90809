"""Parquet, a batch at a time."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from outboard.errors import InvalidDataError
from outboard_workers.core.common.archives import check_expansion
from outboard_workers.core.runtime.operations import failing_as
from outboard_workers.datasets.runtime.formats import cells
from outboard_workers.datasets.runtime.formats.cells import Block, Cells

_DAMAGED = "the Parquet file cannot be read"


def read(path: Path, is_used: Callable[[str], bool]) -> Cells:
    with failing_as(InvalidDataError, _DAMAGED):
        # With a buffer, a row group is never held whole.
        file = pq.ParquetFile(path, buffer_size=1 << 16, pre_buffer=False)
        schema, metadata = file.schema_arrow, file.metadata
        size = sum(metadata.row_group(at).total_byte_size for at in range(file.num_row_groups))
        index = json.loads((schema.metadata or {}).get(b"pandas", "{}")).get("index_columns", ())
    cells.check_width(len(schema))
    check_expansion(path, max(size, metadata.num_rows * len(schema)))
    names = ["" if name in index and name.startswith("__") else name for name in schema.names]
    used = [bool(name) and is_used(name) for name in names]
    row_bytes = size // (metadata.num_rows or 1) + 1
    rows = max(min(cells.BLOCK_CELLS // (len(names) or 1), cells.BLOCK_BYTES // row_bytes), 1)

    def blocks() -> Iterator[Block]:
        done = unpacked = 0
        with file, failing_as(InvalidDataError, _DAMAGED):
            for batch in file.iter_batches(rows, use_threads=False):
                columns = [
                    _as_text(name, column) if is_wanted else pa.repeat("", len(batch))
                    for name, column, is_wanted in zip(names, batch.columns, used, strict=True)
                ]
                order = np.arange(len(columns) * len(batch)).reshape(len(columns), -1).T.ravel()
                block = pa.concat_arrays(columns).take(order)
                yield Block(block, np.arange(len(batch)) + done + 1)
                done += len(batch)
                # A dictionary's values are counted once in the file's sizes.
                check_expansion(path, unpacked := unpacked + block.buffers()[2].size // 8)

    return Cells(names, blocks(), unit="row")


def _as_text(name: str, column: pa.Array) -> pa.StringArray:
    try:
        return pc.fill_null(column.cast(pa.string()), "")
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid):
        raise InvalidDataError(
            f"the column {name!r} holds {column.type}, which is neither numbers nor text; name it "
            "in ignore="
        ) from None
