"""The metadata entry in which a model states its own control edges.

It is a run of base-128 varints: the version, the number of subgraphs, and for each subgraph a count
followed by that many pairs of zigzag-coded node positions.
"""

from collections.abc import Iterator, Sequence

from google.protobuf.message import DecodeError

from outboard.wire.wire_format import read_varint, varints

METADATA_NAME = "model_control_dependencies"
_VERSION = 1


def parse(entry: bytes, subgraphs: int) -> list[list[tuple[int, int]]] | None:
    """Each subgraph's edges. None for an entry that the runtime would ignore as malformed."""
    numbers = _varints(entry)
    try:
        if (next(numbers), next(numbers)) != (_VERSION, subgraphs):
            return None
        edges = [
            [(_signed(next(numbers)), _signed(next(numbers))) for _ in range(next(numbers))]
            for _ in range(subgraphs)
        ]
        return edges if next(numbers, None) is None else None
    except (StopIteration, DecodeError):
        return None


def encode(edges: Sequence[Sequence[tuple[int, int]]]) -> bytes:
    counted = (varints(len(each), *(node << 1 for edge in each for node in edge)) for each in edges)
    return varints(_VERSION, len(edges)) + b"".join(counted)


def _varints(data: bytes) -> Iterator[int]:
    end = 0
    while end < len(data):
        number, end = read_varint(data, end)
        yield number


def _signed(zigzag: int) -> int:
    return zigzag >> 1 ^ -(zigzag & 1)
