"""Data sets, which live in the worker's store."""

import hashlib
import io
import os
import warnings
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from datetime import UTC
from pathlib import Path
from typing import Any

from outboard._client.files import FileSource, open_seekable
from outboard._client.operands import Operands
from outboard._client.operation import (
    Driver,
    M,
    Remote,
    Steps,
    call_back,
    operation,
    out_of_band,
)
from outboard._client.tensor import as_names, checked_arguments
from outboard._client.transport import transfer
from outboard._client.transport.progress import transfer_progress
from outboard.errors import InvalidArgumentError
from outboard.v1 import data_set_pb2 as pb
from outboard.v1.transfer_pb2 import File


class DataSet(Remote[M]):
    """Rows in the store, for jobs to train on. They stay until someone deletes them."""

    def __init__(self, driver: Driver, info: pb.DataSetInfo) -> None:
        super().__init__(driver)
        #: The whole reply, with each column's type, shape and missing values.
        self.info = info
        #: Made from the rows, so the same rows have the same id.
        self.id = info.id
        #: "table", "text", "pictures" or "arrays".
        self.kind = pb.DataSetKind.Name(info.kind).removeprefix("DATA_SET_KIND_").lower()
        self.rows = info.rows
        #: The label's among them.
        self.columns = [column.name for column in info.columns]
        self.label = info.label or None
        #: The rows of each class, in the order of a trained model's ``scores``.
        self.classes = {each.name: each.rows for each in info.classes}
        self.warnings = list(info.warnings)
        self.source = info.source
        self.created = info.create_time.ToDatetime(UTC)

    @out_of_band
    def delete(self) -> Steps[None]:
        """Raises DataSetInUseError while a job that is queued or running has it."""
        yield from ()
        self._driver.lease.connection.call(pb.DeleteDataSetRequest(id=self.id))

    def __repr__(self) -> str:
        classes = f", {len(self.classes)} classes" if self.classes else ""
        return f"<DataSet {self.id}: {self.kind}, {self.rows} rows{classes}>"


class DataSets(Remote[M]):
    """The part of the PyTorch worker that reaches its data sets."""

    @operation
    def dataset(
        self,
        source: FileSource,
        *,
        label: str | None = None,
        text: str | None = None,
        ignore: str | Iterable[str] = (),
        categories: str | Iterable[str] = (),
        decimal: str | None = None,
        missing: str | float | Iterable[str | float] = (),
        on_progress: Callable[[int, int], object] | None = None,
    ) -> Steps[DataSet[M]]:
        """Store CSV, TSV, JSON Lines, Parquet, .npz, or a folder or zip of pictures by class.

        ``label`` is the column to learn. With ``text``, that column is the one input; otherwise
        every other column is, less those in ``ignore``. ``categories`` are read as text, whatever
        they hold. ``decimal`` is "." or ",", and ``missing`` adds spellings of a missing value.

        A file that the store has seen is not sent again. ``on_progress(done, total)`` is told the
        bytes as they are sent.
        """
        if not isinstance(source, bytes | str | os.PathLike):
            raise InvalidArgumentError(f"expected a path or bytes, not {type(source).__name__}")
        with checked_arguments():
            options = pb.DataSetOptions(
                label=label or "",
                text=text or "",
                ignore=as_names(ignore),
                categories=as_names(categories),
                decimal=decimal or "",
                missing=map(str, [missing] if isinstance(missing, str | int | float) else missing),
            )

        def report(done: int, total: int) -> None:
            assert on_progress
            call_back(lambda _: on_progress(done, total), None)

        lease = self._driver.lease
        opened: Any = io.BytesIO(source) if isinstance(source, bytes) else open_seekable(source)
        with Operands(self._driver) as operands, opened as file:
            file.seek(0)
            sha256 = hashlib.file_digest(file, "sha256").hexdigest()
            reply = lease.connection.call(pb.FindDataSetRequest(sha256=sha256, options=options))
            if not reply.HasField("data_set"):
                with transfer_progress(report) if on_progress else nullcontext():
                    handle = transfer.upload_file(lease, file, data_set=True)
                operands.uploads.append(handle.id)
                reply = yield pb.CreateDataSetRequest(
                    file=File(handle=handle), options=options, source=_name(source)
                )
        for warning in reply.data_set.warnings:
            warnings.warn(f"in {_name(source) or 'the data set'}, {warning}", stacklevel=2)
        return DataSet(self._driver, reply.data_set)

    @out_of_band
    def stored_dataset(self, id: str) -> Steps[DataSet[M]]:
        """One that any client has sent, by its id."""
        yield from ()
        with checked_arguments():
            request = pb.GetDataSetRequest(id=id)
        return DataSet(self._driver, self._driver.lease.connection.call(request).data_set)

    @out_of_band
    def datasets(self) -> Steps[list[DataSet[M]]]:
        """All that the store has, oldest first, less their columns, classes and warnings."""
        yield from ()
        reply = self._driver.lease.connection.call(pb.ListDataSetsRequest())
        return [DataSet(self._driver, info) for info in reply.data_sets]


def _name(source: FileSource) -> str:
    name = "" if isinstance(source, bytes) else Path(source).absolute().name
    return name.encode(errors="replace").decode()
