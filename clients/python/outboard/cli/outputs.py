"""The files that commands write: checking their names before any work, and a run's arrays."""

import zipfile
from collections.abc import Mapping, Sized
from pathlib import Path

import numpy as np

from outboard._client.file_names import check_name
from outboard._client.outputs import replacing
from outboard.cli.display import json_text
from outboard.errors import InvalidArgumentError
from outboard.wire.tensors import Array, is_numpy_type


def check_output(path: Path, *inputs: Path | str | None) -> None:
    """``inputs`` are the files that it must not replace, or arguments such as NAME=FILE."""
    if not path.absolute().parent.is_dir():
        raise InvalidArgumentError(f"cannot write {path}: there is no folder {path.parent}")
    names = [n for each in filter(None, inputs) for n in (each, str(each).partition("=")[2]) if n]
    if not path.is_char_device() and any(is_same_file(path, name) for name in names):
        raise InvalidArgumentError(f"{path} is an input, and would be lost; name another output")


def is_same_file(path: Path, other: Path | str) -> bool:
    try:
        return path.samefile(other)
    except (OSError, ValueError):  # One does not exist, or is JSON and no name.
        return False


def arrays_format(path: Path, outputs: Sized = ()) -> str:
    """The suffix of the format in which these outputs of a model go to this file."""
    suffix = check_name(path, "a model's outputs", ".npz", ".npy", ".json") or ".npz"
    if suffix == ".npy" and len(outputs) > 1:
        raise InvalidArgumentError(
            f"{path} can hold one array, and there are {len(outputs)} outputs; name a .npz file"
        )
    return suffix


def write_arrays(path: Path, outputs: Mapping[str, Array]) -> None:
    suffix = arrays_format(path, outputs)
    with replacing(path) as file:
        if suffix == ".json":
            file.write(f"{json_text(outputs)}\n".encode())
        elif suffix == ".npy":
            for name, array in outputs.items():
                np.save(file, _storable(name, array), allow_pickle=False)
        else:  # Not np.savez, whose keywords an output's name could collide with.
            with zipfile.ZipFile(file, "w") as archive:
                for name, array in outputs.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.save(member, _storable(name, array), allow_pickle=False)


def _storable(name: str, array: Array) -> Array:
    """The .npy format has no variable-length strings and none of the types of ml_dtypes."""
    if array.dtype.hasobject:
        if any(text.endswith(b"\0") for text in array.flat):
            raise InvalidArgumentError(
                f"output {name!r} has a string that ends in a NUL, which NumPy's files drop; "
                "name a .json file"
            )
        return array.astype(bytes)
    if is_numpy_type(array.dtype):
        return array
    return array.astype(np.complex64 if "complex" in array.dtype.name else np.float32)
