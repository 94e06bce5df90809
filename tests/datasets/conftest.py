import itertools

import numpy as np
import pytest

from outboard.v1.data_set_pb2 import DataSetOptions
from outboard_workers.datasets.runtime.output import Output
from outboard_workers.datasets.runtime.parsing import parse
from outboard_workers.datasets.runtime.reader import Reader


class Parsed(Reader):
    """A file as the worker parses it, with its rows at hand."""

    def __init__(self, path, folder, **options):
        folder.mkdir()
        parse(path, DataSetOptions(**options), output := Output(folder))
        super().__init__(folder)
        self.folder, self.warnings = folder, output.warnings
        self.files = {each.name: each.read_bytes() for each in folder.iterdir()}

    def __getitem__(self, name):
        values = self.read_columns(np.arange(len(self)), [name])[name].tolist()
        return [e.decode() if isinstance(e, bytes) else None if e != e else e for e in values]


@pytest.fixture
def parsed(tmp_path):
    numbers = itertools.count()

    def read(content, **options):
        path = tmp_path / f"file-{next(numbers)}"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return Parsed(path, path.with_suffix(".parsed"), **options)

    return read
