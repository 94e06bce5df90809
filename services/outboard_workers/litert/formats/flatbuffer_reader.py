"""Reads FlatBuffers tables by field number. An offset that leaves the file is refused."""

import mmap
import struct
from typing import Any

from outboard.errors import InvalidModelError

#: Many offsets may point to one table or vector, so a small file can stand for a vast model. An
#: honest one is read about once.
MAX_EXPANSION = 8  # Limit: Times its size that a flatbuffer's parts add up to (INVALID_MODEL)
_SPARE_BYTES = 1 << 20  # Limit: What those parts may add up to beyond that
_TABLE_BYTES = 32
_UINT = struct.Struct("<I").unpack_from
_INT = struct.Struct("<i").unpack_from


def damaged(cause: str) -> InvalidModelError:
    return InvalidModelError(f"this TFLite model is damaged or cut short: {cause}")


class Reader:
    def __init__(self, content: mmap.mmap | bytes) -> None:
        self.content = content
        self._layouts: dict[int, tuple[int, ...]] = {}
        self._allowance = MAX_EXPANSION * len(content) + _SPARE_BYTES

    def root(self) -> "Table":
        return Table(self, self.follow(0))

    def follow(self, position: int) -> int:
        """Where the offset at ``position`` points. All that one points to has at least 4 bytes."""
        target: int = position + _UINT(self.content, position)[0]
        self.require(target, 4)
        return target

    def require(self, position: int, length: int) -> None:
        if position < 0 or position + length > len(self.content):
            raise damaged(f"it refers to bytes past its end at {len(self.content)}")

    def spend(self, length: int) -> None:
        """Before this many bytes are copied out of the file."""
        self._allowance -= length
        if self._allowance < 0:
            raise damaged(f"its parts overlap, and come to over {MAX_EXPANSION} times its size")

    def layout(self, table: int) -> tuple[int, ...]:
        """The offset of each field in a table, or 0 for one that is absent."""
        position = table - _INT(self.content, table)[0]
        if position not in self._layouts:
            self.require(position, 4)
            length: int = struct.unpack_from("<H", self.content, position)[0]
            self.require(position, length)
            self.spend(length)
            count = max(length // 2 - 2, 0)
            self._layouts[position] = struct.unpack_from(f"<{count}H", self.content, position + 4)
        return self._layouts[position]


class Table:
    __slots__ = ("_layout", "_position", "_reader")

    def __init__(self, reader: Reader, position: int) -> None:
        self._reader = reader
        self._position = position
        self._layout = reader.layout(position)

    def scalar(self, field: int, code: str, default: int = 0) -> int:
        """``code`` is a format character of ``struct``."""
        if position := self._find(field, struct.calcsize(code)):
            default = struct.unpack_from(f"<{code}", self._reader.content, position)[0]
        return default

    def span(self, field: int, width: int = 1) -> tuple[int, int]:
        """Where a vector's items start, and how many there are."""
        if not (position := self._find(field, 4)):
            return 0, 0
        start = self._reader.follow(position)
        count: int = _UINT(self._reader.content, start)[0]
        self._reader.require(start + 4, count * width)
        return start + 4, count

    def numbers(self, field: int, code: str = "i") -> tuple[Any, ...]:
        start, count = self.span(field, width := struct.calcsize(code))
        self._reader.spend(count * width)
        return struct.unpack_from(f"<{count}{code}", self._reader.content, start)

    def text(self, field: int) -> str:
        start, count = self.span(field)
        self._reader.require(start, count + 1)  # With its closing NUL.
        self._reader.spend(count)
        return self._reader.content[start : start + count].decode(errors="replace")

    def table(self, field: int) -> "Table | None":
        position = self._find(field, 4)
        return Table(self._reader, self._reader.follow(position)) if position else None

    def tables(self, field: int) -> list["Table"]:
        reader, (start, count) = self._reader, self.span(field, 4)
        reader.spend(count * _TABLE_BYTES)
        return [Table(reader, reader.follow(at)) for at in range(start, start + 4 * count, 4)]

    def _find(self, field: int, width: int) -> int:
        if field >= len(self._layout) or not self._layout[field]:
            return 0
        position = self._position + self._layout[field]
        self._reader.require(position, width)
        return position
