"""The manual's pages, and the fenced blocks in them."""

import re
from typing import NamedTuple

from outboard.wire import WORKERS
from tests.support import ROOT

PATHS = sorted(path for each in ("*.md", "docs/*.md", "docs/*/*.md") for path in ROOT.glob(each))
PAGES = {path.name: path for path in PATHS}
_FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
_FILE_NAME = re.compile(r"(?:#|//) ([\w./-]+\.\w+)\n")


class Block(NamedTuple):
    language: str
    text: str

    @property
    def file(self):
        """A block that opens with a file's name, in a comment, is that file."""
        return (named := _FILE_NAME.match(self.text)) and named[1]


def blocks(page, language=None):
    found = _FENCE.findall(PAGES[page].read_text())
    return [Block(kind, text) for kind, text in found if language in (None, kind)]


def write_files(page, folder):
    for block in blocks(page):
        if block.file:
            (folder / block.file).parent.mkdir(parents=True, exist_ok=True)
            (folder / block.file).write_text(block.text)


def readdressed(text, addresses):
    """With each worker's usual address replaced by where it listens."""
    for name, address in addresses.items():
        text = text.replace(f"127.0.0.1:{WORKERS[name]}", address)
    return text
