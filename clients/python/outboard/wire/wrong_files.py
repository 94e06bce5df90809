"""What a failed download, or a careless save, leaves in place of a model."""

import re

from outboard.errors import InvalidModelError
from outboard.wire.text import peek_text

HEAD_BYTES = 4096
_OPENINGS = {
    r"\s*version https://git-lfs": "a Git LFS pointer; fetch the real file with 'git lfs pull'",
    r"\s*<(!doctype )?html": "an HTML page; download the raw file",
    r"\0?([\t-~]\0){16}": "UTF-16 with no byte-order mark; save it as UTF-8",
}


def refuse_wrong_file(head: bytes, what: str) -> None:
    if not head:
        raise InvalidModelError(f"{what} is empty")
    opening = peek_text(head)
    for pattern, description in _OPENINGS.items():
        if re.match(pattern, opening, re.IGNORECASE):
            raise InvalidModelError(f"{what} is {description}")
