"""The names of a table's columns, as people write them."""

import unicodedata

#: Trimmed from both ends of names and cells.
SPACES = " \t\n\r\u00a0\u2009\u200b\u202f\u3000\ufeff"


def clean_name(name: str) -> str:
    return unicodedata.normalize("NFC", " ".join(name.strip(SPACES).split()))


def folded(name: str) -> str:
    return clean_name(name).casefold()
