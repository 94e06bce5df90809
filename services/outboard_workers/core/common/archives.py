"""How far an uploaded archive may unpack. A quota alone is, by default, the whole budget."""

from collections.abc import Callable
from pathlib import Path
from zipfile import ZipFile

from outboard.errors import LimitExceededError
from outboard.wire.sizes import format_size

#: Times its own size, beyond the first ``FREE_BYTES``. Weights hardly shrink.
MAX_EXPANSION = 100  # Limit: Times its size that an archive unpacks to (LIMIT_EXCEEDED)
FREE_BYTES = 64 << 20  # Limit: What an archive may unpack to beyond that


def check_expansion(archive: Path, unpacked_bytes: int) -> None:
    if unpacked_bytes > FREE_BYTES + MAX_EXPANSION * archive.stat().st_size:
        raise LimitExceededError(
            f"the archive unpacks to {format_size(unpacked_bytes)} or more, which is over "
            f"{MAX_EXPANSION} times its size; send it without compression"
        )


def make_room_for(archive: Path, opened: ZipFile, make_room: Callable[[int], None]) -> None:
    make_room(unpacked_bytes := sum(member.file_size for member in opened.infolist()))
    check_expansion(archive, unpacked_bytes)
