"""Carries a prototxt's comments over to its edited text, each with the field that it was on."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence

from outboard.wire.text import decode_text
from outboard_workers.caffe.messages import syntax
from outboard_workers.caffe.messages.syntax import Entry


def carried_over(original: bytes, edited: bytes) -> bytes:
    """``edited`` has no comments. Those of a field that is gone go before the next field."""
    old, new = decode_text(original, comments=True), edited.decode()
    if not (comments := list(syntax.comments(old))):
        return edited
    lines = new.split("\n")
    new_lines = dict(_fields(syntax.parse(new)))
    moves = [
        (line, new_lines[path]) for path, line in _fields(syntax.parse(old)) if path in new_lines
    ]
    above, beside = defaultdict(list), {}
    for line, comment in comments:
        place = bisect_left(moves, line, key=lambda move: move[0])
        source, target = moves[place] if place < len(moves) else (0, len(lines))
        if source == line and target not in beside:
            beside[target] = f"  {comment}"
        else:
            above[target].append(comment)
    merged = []
    for number, text in enumerate(lines, 1):
        indent = text[: len(text) - len(text.lstrip())]
        merged += [*(indent + comment for comment in above[number]), text + beside.get(number, "")]
    return "\n".join(merged).encode(errors="surrogateescape")  # A comment may be in any encoding.


def _fields(entries: Sequence[Entry], parent: Hashable = ()) -> Iterator[tuple[Hashable, int]]:
    """Each field's path and line. A layer is known by its name, since an upgrade adds layers."""
    seen = Counter[Hashable]()
    for entry in entries:
        inner = entry.value if isinstance(entry.value, list) else []
        field = "layer" if entry.name == "layers" else entry.name
        key = field, next((str(each) for each in inner if each.name == "name"), "")
        path = parent, key, seen[key]
        seen[key] += 1
        yield path, entry.line
        yield from _fields(inner, path)
