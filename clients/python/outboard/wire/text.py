"""Users' text files, as editors save them: UTF-8, or UTF-16 with a byte-order mark."""

import io
import re
from collections.abc import Iterator
from functools import partial
from typing import BinaryIO

import webencodings

# A byte that does not decode becomes a lone surrogate. NUL is how other encodings look in UTF-8.
_BAD_BYTE = re.compile("[\0\udc80-\udcff]")
_CHUNK_BYTES = 1 << 16


class TextError(ValueError):
    """A mistake on one line of a file."""

    def __init__(self, problem: str, line: int) -> None:
        super().__init__(f"line {line}: {problem}")
        self.problem, self.line = problem, line


def decode_text(content: bytes, comments: bool = False) -> str:
    """With no byte-order mark, and with newlines for line ends. A bad byte is a TextError.

    With ``comments``, one after a ``#`` stays, as a lone surrogate that no message can hold.
    Only the format's parser knows whether that ``#`` is in a string.
    """
    try:
        text = _decode(content, "surrogateescape")
    except UnicodeDecodeError as error:
        raise _damaged(error) from None
    refuse_bad_bytes(re.sub("#.*", "", text) if comments else text)
    return text


def read_lines(file: BinaryIO, longest: int) -> Iterator[str]:
    """The lines of ``decode_text``, with their ends, from a file of any size."""
    chunks = iter(partial(file.read, _CHUNK_BYTES), b"")
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    number, rest = 1, ""
    try:
        for chunk in webencodings.iter_decode(chunks, "utf-8", "surrogateescape")[0]:
            refuse_bad_bytes(text := newlines.decode(chunk), number)
            lines = io.StringIO(rest + text, newline="\n").readlines() or [""]
            if len(lines[0]) > longest:
                raise TextError(f"it has over {longest:,} characters", number)
            rest = "" if lines[-1].endswith("\n") else lines.pop()
            yield from lines
            number += len(lines)
    except UnicodeDecodeError as error:
        raise _damaged(error, number) from None
    if rest:
        yield rest


def peek_text(content: bytes) -> str:
    """Enough to tell a file's format by. The file may be binary, or cut anywhere."""
    return _decode(content, "replace")


def refuse_bad_bytes(text: str, first_line: int = 1) -> None:
    if bad := _BAD_BYTE.search(text):
        line, byte = first_line + text.count("\n", 0, bad.start()), ord(bad[0]) & 0xFF
        raise TextError(f"the byte {byte:#04x} is not text; save the file as UTF-8", line)


def _damaged(error: UnicodeDecodeError, first_line: int = 1) -> TextError:
    lines = error.object[: error.start].decode(error.encoding, "ignore").count("\n")
    return TextError(f"its UTF-16 is damaged: {error.reason}", first_line + lines)


def _decode(content: bytes, errors: str) -> str:
    text: str = webencodings.decode(content, "utf-8", errors)[0]
    return text.replace("\r\n", "\n").replace("\r", "\n")
