"""Tells a table's format by its content, and turns it into a data set's folder."""

import re
from pathlib import Path

from outboard.errors import InvalidDataError, InvalidModelError
from outboard.v1.data_set_pb2 import DataSetOptions
from outboard.wire import delimited
from outboard.wire.columns import folded
from outboard.wire.text import TextError, peek_text
from outboard.wire.wrong_files import HEAD_BYTES, refuse_wrong_file
from outboard_workers.datasets.manifest import Manifest
from outboard_workers.datasets.runtime import tables
from outboard_workers.datasets.runtime.formats import (
    json_lines,
    parquet,
)
from outboard_workers.datasets.runtime.formats.cells import (
    MAX_LINE_LENGTH,
    Cells,
    check_width,
    in_blocks,
)
from outboard_workers.datasets.runtime.output import Output

WORKBOOK = "a spreadsheet's own file; save the sheet as CSV"
_WRONG_FILES = {
    b"\xd0\xcf\x11\xe0": WORKBOOK,
    b"\x1f\x8b": "compressed with gzip; unpack it",
    b"\x93NUMPY": "a single array; save the inputs and targets together with numpy.savez",
    b"\xff\xd8\xff": "one picture; send a folder with a subfolder for each class",
    b"\x89PNG": "one picture; send a folder with a subfolder for each class",
}
# A line of something else may come first. Within a cell of CSV, a quote would be doubled.
_JSON = re.compile(r'\s*(.*\n)?\s*(\[\s*)?\{\s*"[^"]')


def convert(path: Path, options: DataSetOptions, output: Output) -> Manifest:
    try:
        return tables.convert(_cells(path, options, output), options, output)
    except TextError as error:
        raise InvalidDataError(str(error)) from None


def _cells(path: Path, options: DataSetOptions, output: Output) -> Cells:
    with path.open("rb") as file:
        head = file.read(HEAD_BYTES)
    for opening, description in _WRONG_FILES.items():
        if head.startswith(opening):
            raise InvalidDataError(f"the file is {description}")
    try:
        refuse_wrong_file(head, "the file")
    except InvalidModelError as error:
        raise InvalidDataError(error.message) from None
    wanted = {folded(name) for name in (options.label, options.text) if name}
    ignored = set(map(folded, options.ignore))

    def is_used(name: str) -> bool:
        if options.text:
            return folded(name) in (*wanted, *(() if options.label else tables.USUAL_LABELS))
        return folded(name) not in ignored

    if head.startswith(b"PAR1"):
        return parquet.read(path, is_used)
    if _JSON.match(peek_text(head)):
        return json_lines.read(path, is_used)
    table = delimited.read(path, MAX_LINE_LENGTH, wanted, output.warnings)
    check_width(len(table.names))
    return Cells(table.names, in_blocks(table.rows), delimiter=table.delimiter)
