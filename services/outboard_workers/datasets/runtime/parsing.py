"""Tells a file's format by its content, and turns it into a data set's folder."""

import re
import shutil
import tempfile
from pathlib import Path
from zipfile import ZipFile

from outboard.errors import InvalidArgumentError, InvalidDataError, InvalidModelError
from outboard.v1.data_set_pb2 import DataSetOptions
from outboard.wire import delimited
from outboard.wire.columns import folded
from outboard.wire.text import TextError, peek_text
from outboard.wire.wrong_files import HEAD_BYTES, refuse_wrong_file
from outboard_workers.core.common.archives import check_expansion
from outboard_workers.core.runtime.operations import failing_as
from outboard_workers.datasets.manifest import Manifest
from outboard_workers.datasets.runtime import tables
from outboard_workers.datasets.runtime.formats import (
    arrays,
    json_lines,
    parquet,
    pictures,
)
from outboard_workers.datasets.runtime.formats.cells import (
    MAX_LINE_LENGTH,
    Cells,
    check_width,
    in_blocks,
)
from outboard_workers.datasets.runtime.output import Output

_WORKBOOK = "a spreadsheet's own file; save the sheet as CSV"
_WRONG_FILES = {
    b"\xd0\xcf\x11\xe0": _WORKBOOK,
    b"\x1f\x8b": "compressed with gzip; unpack it",
    b"\x93NUMPY": "a single array; save the inputs and targets together with numpy.savez",
    b"\xff\xd8\xff": "one picture; send a folder with a subfolder for each class",
    b"\x89PNG": "one picture; send a folder with a subfolder for each class",
}
# A line of something else may come first. Within a cell of CSV, a quote would be doubled.
_JSON = re.compile(r'\s*(.*\n)?\s*(\[\s*)?\{\s*"[^"]')
_TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl", ".ndjson", ".parquet")


def parse(path: Path, options: DataSetOptions, output: Output) -> None:
    if options.decimal not in ("", ".", ","):
        raise InvalidArgumentError(f"decimal= is '.' or ',', not {options.decimal[:20]!r}")
    with path.open("rb") as file:
        is_archive = file.read(4) in (b"PK\3\4", b"PK\5\6")
    (_from_archive if is_archive else _from_table)(path, options, output).write(output.folder)


def _from_archive(path: Path, options: DataSetOptions, output: Output) -> Manifest:
    with tempfile.NamedTemporaryFile() as table:
        with failing_as(InvalidDataError, "the archive cannot be read"), ZipFile(path) as archive:
            check_expansion(path, sum(member.file_size for member in archive.infolist()))
            names = archive.namelist()
            if "xl/workbook.xml" in names or {"mimetype", "content.xml"} <= set(names):
                raise InvalidDataError(f"the file is {_WORKBOOK}")
            if names and all(name.endswith(".npy") for name in names):
                return arrays.convert(archive, options, output)
            files = list(pictures.members(archive).items())
            if len(files) != 1 or files[0][0].suffix.lower() not in _TABLE_SUFFIXES:
                return pictures.convert(archive, options, output)
            with archive.open(files[0][1]) as packed:
                shutil.copyfileobj(packed, table)
        table.flush()
        return _from_table(Path(table.name), options, output)


def _from_table(path: Path, options: DataSetOptions, output: Output) -> Manifest:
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
