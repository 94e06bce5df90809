"""What a data set's folder holds. docs/reference/data-sets.md has the format."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from outboard.errors import UnsupportedError
from outboard.v1 import data_set_pb2 as pb
from outboard.wire.tensors import DataTypeCode, dtype_named

FORMAT = 1
MANIFEST = "manifest.json"
TEXT = "string"


@dataclass(frozen=True)
class Column:
    name: str
    dtype: str
    #: Of the whole column, so it starts with the rows unless the column is a scalar.
    shape: Sequence[int]
    #: The columns of one part are stored together, row by row.
    part: int
    missing: int = 0

    @property
    def is_text(self) -> bool:
        return self.dtype == TEXT

    @property
    def code(self) -> DataTypeCode:
        return dtype_named(self.dtype)


@dataclass(frozen=True)
class Manifest:
    #: A DataSetKind, such as "table".
    kind: str
    rows: int
    columns: Sequence[Column]
    label: str
    #: The rows of each class, in the order of the classes' indices.
    classes: Sequence[tuple[str, int]]
    #: A table's own spellings of a missing value, which its model has to know too.
    missing: Sequence[str] = ()

    @classmethod
    def read(cls, folder: Path) -> Self:
        fields = json.loads((folder / MANIFEST).read_bytes())
        if (version := fields.pop("format")) > FORMAT:
            raise UnsupportedError(
                f"the data set has format {version}, and this release reads up to {FORMAT}; "
                "upgrade the worker"
            )
        return cls(**{**fields, "columns": [Column(**each) for each in fields["columns"]]})

    def write(self, folder: Path) -> None:
        (folder / MANIFEST).write_text(json.dumps({"format": FORMAT, **asdict(self)}))

    def describe(self) -> pb.DataSetInfo:
        return pb.DataSetInfo(
            kind=kind_named(self.kind),
            rows=self.rows,
            label=self.label,
            columns=[
                pb.DataSetColumn(name=e.name, dtype=e.code, shape=e.shape, missing=e.missing)
                for e in self.columns
            ],
            classes=[pb.DataSetClass(name=name, rows=rows) for name, rows in self.classes],
        )


def kind_named(name: str) -> pb.DataSetKind.ValueType:
    return pb.DataSetKind.Value(f"DATA_SET_KIND_{name.upper()}")
