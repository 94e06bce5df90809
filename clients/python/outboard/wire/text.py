"""Users' text files, as editors save them: UTF-8, or UTF-16 with a byte-order mark."""

import re

import webencodings

# A byte that does not decode becomes a lone surrogate. NUL is how other encodings look in UTF-8.
_BAD_BYTE = re.compile("[\0\udc80-\udcff]")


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
        line = error.object[: error.start].decode(error.encoding, "ignore").count("\n") + 1
        raise TextError(f"its UTF-16 is damaged: {error.reason}", line) from None
    refuse_bad_bytes(re.sub("#.*", "", text) if comments else text)
    return text


def peek_text(content: bytes) -> str:
    """Enough to tell a file's format by. The file may be binary, or cut anywhere."""
    return _decode(content, "replace")


def refuse_bad_bytes(text: str, first_line: int = 1) -> None:
    if bad := _BAD_BYTE.search(text):
        line, byte = first_line + text.count("\n", 0, bad.start()), ord(bad[0]) & 0xFF
        raise TextError(f"the byte {byte:#04x} is not text; save the file as UTF-8", line)


def _decode(content: bytes, errors: str) -> str:
    text: str = webencodings.decode(content, "utf-8", errors)[0]
    return text.replace("\r\n", "\n").replace("\r", "\n")
