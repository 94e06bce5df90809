"""Tells a file's format by its content, and turns it into a data set's folder.

Arrays need neither pyarrow nor Pillow, so the readers of the other formats are imported late.
"""

import shutil
import tempfile
from pathlib import Path
from zipfile import ZipFile

from outboard.errors import InvalidArgumentError, InvalidDataError
from outboard.v1.data_set_pb2 import DataSetOptions
from outboard_workers.core.common.archives import check_expansion
from outboard_workers.core.runtime.operations import failing_as
from outboard_workers.datasets.manifest import Manifest
from outboard_workers.datasets.runtime.formats import (
    arrays,
)
from outboard_workers.datasets.runtime.output import Output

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
            if names and all(name.endswith(".npy") for name in names):
                return arrays.convert(archive, options, output)
            from outboard_workers.datasets.runtime.formats import pictures
            from outboard_workers.datasets.runtime.table_files import WORKBOOK

            if "xl/workbook.xml" in names or {"mimetype", "content.xml"} <= set(names):
                raise InvalidDataError(f"the file is {WORKBOOK}")
            files = list(pictures.members(archive).items())
            if len(files) != 1 or files[0][0].suffix.lower() not in _TABLE_SUFFIXES:
                return pictures.convert(archive, options, output)
            with archive.open(files[0][1]) as packed:
                shutil.copyfileobj(packed, table)
        table.flush()
        return _from_table(Path(table.name), options, output)


def _from_table(path: Path, options: DataSetOptions, output: Output) -> Manifest:
    from outboard_workers.datasets.runtime import table_files

    return table_files.convert(path, options, output)
