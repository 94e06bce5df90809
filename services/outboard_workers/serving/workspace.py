"""What the front and an instance tell each other about a batch.

The elements lie in the workspace that both have mapped, or in a client's region. These few words
say where. A model sees the same few manifests again and again, so both codecs remember them.
"""

import json
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from outboard.wire.tensors import DataTypeCode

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


class Placed(NamedTuple):
    """A tensor. An output that is only asked for has no type or shape, and perhaps no place."""

    name: str
    dtype: DataTypeCode
    shape: tuple[int, ...]
    place: Place | None


class Part(NamedTuple):
    """One request. In the answer, ``inputs`` is empty."""

    inputs: tuple[Placed, ...]
    outputs: tuple[Placed, ...]
    #: In the answer, the reason and message of a failure.
    error: tuple[str, ...] = ()


Manifest: TypeAlias = tuple[Part, ...]


def after(place: Place) -> int:
    """Where the next tensor may start."""
    return -(-(place.offset + place.size) // _ALIGNMENT) * _ALIGNMENT


@lru_cache(64)
def pack(manifest: Manifest) -> bytes:
    return json.dumps(manifest).encode()


@lru_cache(64)
def unpack(packed: bytes) -> Manifest:
    def placed(name: str, dtype: DataTypeCode, shape: list[int], place: list[int] | None) -> Placed:
        return Placed(name, dtype, tuple(shape), Place._make(place) if place else None)

    return tuple(
        Part(tuple(placed(*t) for t in inputs), tuple(placed(*t) for t in outputs), tuple(error))
        for inputs, outputs, error in json.loads(packed)
    )
