"""The two kinds of object that every worker holds: tensors and files."""

import tempfile
import weakref
from collections.abc import Iterable
from pathlib import Path

from outboard.wire.tensors import Array, Bytes, encoded_length
from outboard_workers.core.runtime.handles import Held


def footprint(array: Array) -> int:
    """What an array counts for in the quota: for strings, their pointers and their bytes."""
    return array.nbytes + (encoded_length(array) if array.dtype.hasobject else 0)


class ResidentTensor(Held):
    """A writable, contiguous array in host memory, which frameworks use without a copy."""

    noun = "a tensor"

    def __init__(self, array: Array, viewed: "ResidentTensor | None" = None) -> None:
        self.array = array
        self.parents = (viewed,) if viewed else ()
        self._owner: ResidentTensor | None = viewed.owner if viewed else None

    @property
    def owner(self) -> "ResidentTensor":
        """The tensor that is charged for the memory."""
        return self._owner or self

    def nbytes(self) -> int:
        return 0 if self._owner else footprint(self.array)


class StoredFile(Held):
    """A file in the lease's private folder, which is deleted with this object."""

    noun = "a file"

    def __init__(self, chunks: Iterable[Bytes]) -> None:
        with tempfile.NamedTemporaryFile(prefix="upload-", delete=False) as file:
            self.path = Path(file.name)
            self._delete = weakref.finalize(self, self.path.unlink, missing_ok=True)
            try:
                file.writelines(chunks)
            except BaseException:
                self._delete()
                raise
            self.size = file.tell()

    def nbytes(self) -> int:
        return self.size

    def close(self) -> None:
        self._delete()
