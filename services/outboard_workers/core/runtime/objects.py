"""The two kinds of object that every worker holds: tensors and files."""

import math
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO, Self

from outboard.errors import InvalidArgumentError, OutOfSpaceError
from outboard.wire.sizes import format_size
from outboard.wire.tensors import Array, Bytes, DataTypeCode, dtype_code, encoded_length
from outboard_workers.core.runtime.handles import LeaseObject


def footprint(array: Array) -> int:
    """What an array counts for in the quota: for strings, their pointers and their bytes."""
    return array.nbytes + (encoded_length(array) if array.dtype.hasobject else 0)


class ResidentTensor(LeaseObject):
    """A writable, contiguous array in host memory. A worker may keep its own kind instead."""

    noun = "a tensor"

    def __init__(self, array: Array) -> None:
        self._array = array

    @property
    def dtype(self) -> DataTypeCode:
        return dtype_code(self._array.dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._array.shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def read(self) -> Array:
        """The elements, in the tensor's own memory where that is possible."""
        return self._array

    def write(self, source: Array) -> None:
        """Overwrite with an array of the same type and shape, or with a scalar."""
        self._array[...] = source

    def view(self, position: int, limit: int, shape: tuple[int, ...]) -> "ResidentTensor":
        return ResidentTensor(self._array.reshape(-1)[position:limit].reshape(shape)).sharing(self)

    def sharing(self, other: "ResidentTensor") -> Self:
        """Mark this tensor as living in the memory of another."""
        self.parents = (other,)
        self._owner = other.owner
        return self

    @property
    def owner(self) -> "ResidentTensor":
        """The tensor that is charged for the memory."""
        return self._owner if self.parents else self

    def nbytes(self) -> int:
        return 0 if self.parents else footprint(self._array)


class StoredFile(LeaseObject):
    """A file in the lease's private folder, which is deleted with this object."""

    noun = "a file"

    def __init__(self, chunks: Iterable[Bytes] = ()) -> None:
        descriptor, name = tempfile.mkstemp()
        self.path = Path(name)
        self._delete = weakref.finalize(self, self.path.unlink, missing_ok=True)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.writelines(chunks)
        except BaseException:
            self._delete()
            raise

    def open(self) -> BinaryIO:
        try:
            return self.path.open("rb")
        except FileNotFoundError:
            raise InvalidArgumentError(
                "the file was deleted from the worker's temporary folder, perhaps by a cleaner; "
                "send or make it again"
            ) from None

    def nbytes(self) -> int:
        return self.path.stat().st_size

    def close(self) -> None:
        self._delete()


class DataSetFile(LeaseObject):
    """Only ever read in pieces, so it takes no room in the quota, and no other call can use it."""

    noun = "a data set's file"

    def __init__(self, size: int, chunks: Iterable[Bytes]) -> None:
        # What it is parsed into takes about as much again.
        if 2 * size > (free := shutil.disk_usage(tempfile.gettempdir()).free):
            raise OutOfSpaceError(
                f"a data set of {format_size(size)} needs over twice that in the worker's "
                f"temporary folder, which has {format_size(free)} free"
            )
        self.file = StoredFile(chunks)

    def close(self) -> None:
        self.file.close()
