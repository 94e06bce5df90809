"""The arrays of a .npz file, for the command line and for data sets alike."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO, Any
from zipfile import ZipFile

import numpy as np
from numpy.lib import format as npy

from outboard.errors import UnsupportedError
from outboard.wire.tensors import Array, dtype_code


@dataclass(frozen=True)
class StoredArray:
    name: str
    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype[Any]
    #: At its first element, and open until the next array is asked for.
    file: IO[bytes]

    def read(self) -> Array:
        self.file.seek(0)
        return read_npy(self.file)


def stored_arrays(archive: ZipFile, skip: Callable[[str], object]) -> Iterator[StoredArray]:
    """Raises ValueError, and whatever NumPy's parsers and zipfile let through.

    Pickled objects, dates and records are common beside the arrays that matter, so ``skip`` is
    told of them.
    """
    for member in archive.namelist():
        with archive.open(member) as file:
            if file.read(len(npy.MAGIC_PREFIX)) != npy.MAGIC_PREFIX:
                raise ValueError("it holds a file that is not .npy")
            file.seek(0)
            is_first = npy.read_magic(file) == (1, 0)
            header = (npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0)(file)
            array = StoredArray(member.removesuffix(".npy"), *header, file)
            if _is_tensor_type(array.dtype):
                yield array
            elif len(archive.namelist()) == 1:
                raise ValueError("it holds only pickled objects, dates or records")
            else:
                skip(array.name)


def read_npy(file: IO[bytes]) -> Array:
    return checked(npy.read_array(file, allow_pickle=False))


def checked(array: Array) -> Array:
    if array.dtype.kind == "U":
        codes = array.ravel().view(np.dtype(np.uint32).newbyteorder(array.dtype.byteorder))
        if (codes > sys.maxunicode).any():
            raise ValueError("its strings are not Unicode")
    return array


def _is_tensor_type(dtype: np.dtype[Any]) -> bool:
    try:
        return bool(dtype_code(dtype)) and not dtype.hasobject
    except UnsupportedError:
        return False
