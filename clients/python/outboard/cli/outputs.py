"""Checks the files that a command is to write, before it does any work."""

from pathlib import Path

from outboard.errors import InvalidArgumentError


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
