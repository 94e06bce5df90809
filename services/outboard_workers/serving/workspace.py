"""The memory that the front and an instance share, in which a batch's elements lie."""

from typing import NamedTuple

#: Only the pages that are touched take memory.
WORKSPACE_BYTES = 1 << 30
_ALIGNMENT = 64


class Place(NamedTuple):
    offset: int
    size: int
    #: A shared-memory object. Empty: the workspace.
    key: str = ""
    #: Tells that object from a later one of the same name.
    inode: int = 0


def after(offset: int, size: int) -> int:
    """Where the next tensor may start."""
    return -(-(offset + size) // _ALIGNMENT) * _ALIGNMENT
