"""The grammar of a prototxt, with no schema.

Protobuf's own parser stops at the first mistake, drops or refuses the fields of other forks, and
forgets lines. A tree of what was written has none of those faults.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from outboard.wire.text import TextError, refuse_bad_bytes
from outboard_workers.caffe.messages import limits

_TOKEN = re.compile(
    r"""(?P<skipped> [^\S\n]+ | \#[^\n]* | \x1a+\Z )  # DOS ends a file with Ctrl-Z.
      | (?P<newline> \n )
      | (?P<string> "[A-Za-z]:\\[^"\n]*" | "(?:[^"\\\n]|\\.)*+" | '(?:[^'\\\n]|\\.)*+'
          | "[^"\n]*\\" )  # The first and last are Windows paths, which may end in a backslash.
      | (?P<word> (?:-[^\S\n]*)? [\w.] (?:[eE][+-]\d|[\w.])*+ )
      | (?P<mark> . )""",
    re.VERBOSE,
)
_NAME = re.compile(r"[A-Za-z_]\w*|\d{1,9}", re.ASCII)
_CLOSERS = {"{": "}", "<": ">"}
MAX_DEPTH = 64  # Limit: Nesting in a prototxt (INVALID_MODEL)


class Quoted(tuple[str, ...]):
    """Adjacent string literals, as written."""


#: A word or number, a string, or the fields of a message.
Value: TypeAlias = "str | Quoted | list[Entry]"


class Entry(NamedTuple):
    name: str
    value: Value
    line: int
    #: Whether it was written in brackets.
    listed: bool = False

    def __str__(self) -> str:
        if isinstance(self.value, list):
            return " ".join([self.name, "{", *map(str, self.value), "}"])
        return f"{self.name}: {self.value if isinstance(self.value, str) else ' '.join(self.value)}"


def parse(text: str) -> list[Entry]:
    return _Parser(text).entries(closer="", depth=0)


def comments(text: str) -> Iterator[tuple[int, str]]:
    """Each comment, after its line's number."""
    line = 1
    for match in _TOKEN.finditer(text):
        line += match.lastgroup == "newline"
        if match[0].startswith("#"):
            yield line, match[0].rstrip()


class _Parser:
    def __init__(self, text: str) -> None:
        self._values = 0
        self._tokens = self._tokenize(text)
        self._kind, self._token, self._line = next(self._tokens)

    def entries(self, closer: str, depth: int) -> list[Entry]:
        opened, entries = self._line, []
        if depth > MAX_DEPTH:
            raise TextError(f"messages nest more than {MAX_DEPTH} deep", opened)
        if closer:
            self._advance()
        while self._token != closer:
            if not self._token:
                raise TextError(
                    f"the file ends before the {closer!r} that closes this block", opened
                )
            entries += self._field(depth)
            if self._token in (",", ";"):
                self._advance()
        self._advance()
        return entries

    def _field(self, depth: int) -> list[Entry]:
        line = self._line
        if not _NAME.fullmatch(self._token):
            raise self._unexpected("a field's name")
        name, colon = self._advance(), self._accept(":")
        if not colon and self._token not in ("{", "<", "["):
            raise self._unexpected(f"':' or '{{' after {name!r}")
        if not self._accept("["):
            return [Entry(name, self._value(depth), line)]
        elements: list[Entry] = []
        while not self._accept("]"):
            if elements and not self._accept(","):
                raise self._unexpected("',' or ']'")
            elements.append(Entry(name, line=self._line, value=self._value(depth), listed=True))
        return elements

    def _value(self, depth: int) -> Value:
        self._values += 1
        limits.check_fields(self._values)
        if self._token in _CLOSERS:
            return self.entries(_CLOSERS[self._token], depth + 1)
        if self._kind == "word":
            return "".join(self._advance().split())
        literals = []
        while self._kind == "string":
            refuse_bad_bytes(self._token, self._line)
            literals.append(self._advance())
        if not literals:
            raise self._unexpected("a value")
        return Quoted(literals)

    def _accept(self, mark: str) -> bool:
        return self._token == mark and bool(self._advance())

    def _advance(self) -> str:
        token = self._token
        self._kind, self._token, self._line = next(self._tokens, ("", "", self._line))
        return token

    def _unexpected(self, wanted: str) -> TextError:
        if self._token in ("'", '"'):
            return TextError("a string is not closed on its line", self._line)
        found = repr(self._token[:40]) if self._token else "the end of the file"
        hint = "; comments start with '#'" if self._token == "/" else ""
        return TextError(f"expected {wanted}, and found {found}{hint}", self._line)

    @staticmethod
    def _tokenize(text: str) -> Iterator[tuple[str, str, int]]:
        line = 1
        for match in _TOKEN.finditer(text):
            if match.lastgroup == "newline":
                line += 1
            elif match.lastgroup != "skipped":
                yield match.lastgroup or "", match[0], line
        yield "", "", line
