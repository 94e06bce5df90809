"""A token's file, which workers and clients read alike."""

from pathlib import Path

from outboard.errors import InvalidArgumentError
from outboard.wire.text import TextError, decode_text


def read_token(path: Path) -> str:
    try:
        token = decode_text(path.read_bytes()).strip()
    except (OSError, TextError) as error:
        raise InvalidArgumentError(f"cannot read the token file {path}: {error}") from None
    if not token:
        raise InvalidArgumentError(f"the token file {path} is empty")
    return token
