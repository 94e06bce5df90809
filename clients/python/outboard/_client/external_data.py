"""Sends an ONNX file together with the weights that its exporter put beside it."""

import os
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from outboard._client.files import FileSource
from outboard.errors import InvalidArgumentError
from outboard.v1.constants_pb2 import FileNames


@contextmanager
def with_external_data(source: FileSource) -> Iterator[FileSource]:
    """An archive of ``NAME.onnx`` and its data files, if it has any. Anything else as it is."""
    if not isinstance(source, str | os.PathLike) or not (data := data_files(Path(source))):
        yield source
        return
    with tempfile.NamedTemporaryFile(suffix=".zip") as packed:
        try:
            with zipfile.ZipFile(packed, "w", strict_timestamps=False) as archive:
                for path in (Path(source), *data):
                    archive.write(path, path.name)
            packed.flush()
        except OSError as error:
            raise InvalidArgumentError(f"cannot pack {source}: {error.strerror}") from None
        yield packed.name


def data_files(model: Path) -> list[Path]:
    if model.suffix.lower() != ".onnx":
        return []
    names = (model.stem + suffix for suffix in FileNames().onnx_data.split())
    return [path for name in names if os.path.isfile(path := model.with_name(name))]  # noqa: PTH113
