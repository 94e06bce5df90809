"""A file's name says what it holds, so nothing else is ever written under that name."""

from pathlib import Path

from outboard._client.files import FilePath
from outboard.errors import InvalidArgumentError
from outboard.v1.constants_pb2 import FileNames

#: Suffixes that promise a format. Any other name, such as /dev/stdout, can hold anything.
_FORMATS = frozenset(FileNames().formats.split())


def check_name(path: FilePath, what: str, *suffixes: str) -> str:
    """Returns the name's suffix if it is one of ``suffixes``, and "" if it promises no format."""
    suffix = Path(path).suffix.lower()
    if suffix in suffixes:
        return suffix
    if suffix in _FORMATS:
        raise InvalidArgumentError(
            f"cannot write {what} to {Path(path)}, which is the name of a {suffix} file; "
            f"end the name in {' or '.join(suffixes)}"
        )
    return ""
