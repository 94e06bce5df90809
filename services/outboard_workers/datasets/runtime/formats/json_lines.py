"""JSON Lines: an object on each line. A key that a line lacks is a missing value."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from outboard.wire.columns import SPACES, folded
from outboard.wire.text import TextError, read_lines
from outboard_workers.datasets.runtime.formats import cells
from outboard_workers.datasets.runtime.formats.cells import MAX_LINE_LENGTH, Cells

_ADVICE = "JSON Lines has one whole object on each line, and no list around them"
_CONSTANTS = {None: "", True: "true", False: "false"}


def read(path: Path, is_used: Callable[[str], bool]) -> Cells:
    # A key may first come on any line, and in another letter case than before.
    names: dict[str, str] = {}
    spellings: dict[str, str] = {}
    for _, fields in _objects(path):
        for key in [key for key in fields if key not in names]:
            earlier = spellings.setdefault(folded(key), key)
            names[key] = key if earlier in fields else earlier
            cells.check_width(len(names))
    columns = list(dict.fromkeys(names.values()))
    places = {key: columns.index(name) for key, name in names.items() if is_used(name)}

    def rows() -> Iterator[tuple[int, list[str]]]:
        for line, fields in _objects(path):
            row = [""] * len(columns)
            for key, value in fields.items():
                if key in places:
                    is_plain = type(value) is str and value.isascii()
                    row[places[key]] = value if is_plain else _text(key, value, line)
            yield line, row

    return Cells(columns, cells.in_blocks(rows()))


def _objects(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    decoder = json.JSONDecoder(
        parse_float=str, parse_int=str, parse_constant=str, object_pairs_hook=_without_repeats
    )
    with path.open("rb") as file:
        for line, text in enumerate(read_lines(file, MAX_LINE_LENGTH), 1):
            if text := text.strip(SPACES):
                try:
                    fields = decoder.decode(text)
                except (ValueError, RecursionError) as error:
                    problem = getattr(error, "msg", error)
                    raise TextError(f"it is not JSON ({problem}); {_ADVICE}", line) from None
                if not isinstance(fields, dict):
                    raise TextError(f"it is not an object; {_ADVICE}", line)
                yield line, fields


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        raise ValueError("it has a key twice")
    return fields


def _text(key: str, value: Any, line: int) -> str:
    if isinstance(value, list | dict):
        raise TextError(f"{key!r} is a list or an object; flatten it, or name it in ignore=", line)
    if not isinstance(value, str):
        return _CONSTANTS[value]
    try:
        value.encode()
    except UnicodeEncodeError:
        raise TextError(f"{key!r} has half of a surrogate pair", line) from None
    return value
