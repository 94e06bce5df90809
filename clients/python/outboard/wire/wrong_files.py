"""What a failed download leaves in place of a model."""

import codecs

from outboard.errors import InvalidModelError

HEAD_BYTES = 4096
_OPENINGS = {
    b"version https://git-lfs": "a Git LFS pointer; fetch the real file with 'git lfs pull'",
    b"<!doctype html": "an HTML page; download the raw file",
    b"<html": "an HTML page; download the raw file",
}


def refuse_impostor(head: bytes, what: str) -> None:
    if not head:
        raise InvalidModelError(f"{what} is empty")
    opening = head.removeprefix(codecs.BOM_UTF8).lstrip().lower()
    for mark, impostor in _OPENINGS.items():
        if opening.startswith(mark):
            raise InvalidModelError(f"{what} is {impostor}")
