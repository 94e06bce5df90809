"""Finds the columns that a request's options name."""

from collections.abc import Collection, Sequence
from itertools import islice

from outboard.errors import InvalidArgumentError, InvalidDataError
from outboard.v1.data_set_pb2 import DataSetOptions
from outboard_workers.core.common.inputs import listing

_LISTED = 30


def matches(names: Sequence[str], wanted: str) -> list[int]:
    """Those that are spelt so, or else those that are in another letter case."""
    exact = [at for at, name in enumerate(names) if name == wanted]
    key = " ".join(wanted.split()).casefold()
    return exact or [at for at, name in enumerate(names) if name.casefold() == key]


def find_all(names: Sequence[str], wanted: str, option: str) -> list[int]:
    if not (found := matches(names, wanted)):
        raise InvalidDataError(
            f"{option}= names {wanted!r}, which the file lacks; it has {some_of(names)}"
        )
    return found


def find(names: Sequence[str], wanted: str, option: str) -> int:
    if len(found := find_all(names, wanted, option)) > 1:
        places = " and ".join(str(at + 1) for at in found[:2])
        raise InvalidDataError(f"columns {places} are both called {wanted!r}; rename one")
    return found[0]


def refuse_options(options: DataSetOptions, what: str, *allowed: str) -> None:
    if given := [f"{each.name}=" for each, _ in options.ListFields() if each.name not in allowed]:
        raise InvalidArgumentError(f"{what} has no use for {', '.join(given)}; leave that out")


def some_of(names: Collection[str]) -> str:
    more = f" and {len(names) - _LISTED} more" * (len(names) > _LISTED)
    return listing(name[:80] for name in islice(names, _LISTED)) + more
