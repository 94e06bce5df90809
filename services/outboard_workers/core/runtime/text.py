"""Users' text files, as editors save them."""

import codecs

UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def decode_text(content: bytes) -> str:
    """With no byte-order mark, and with newlines for line ends."""
    # Bytes that are not UTF-8 turn up in comments, where replacing them loses nothing.
    text = content.decode("utf-16" if content.startswith(UTF16_MARKS) else "utf-8-sig", "replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")
