"""A model's nested arguments and results, as the flat, named values that a call carries.

A structure is a mapping, a tuple, a list, a named tuple or a dataclass. All else is a leaf.
"""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

#: The keys, fields and indices that lead to a leaf.
KeyPath: TypeAlias = tuple[Any, ...]


def leaves(value: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """In order, less those that are None."""
    if (items := _items(value)) is not None:
        for key, item in items:
            yield from leaves(item, (*path, key))
    elif value is not None:
        yield path, value


def name_of(path: KeyPath) -> str:
    """Such as "batch_mask" or "state_0". A result that has no key of its own is "output"."""
    keyed = path and isinstance(path[0], str)
    return "_".join(map(str, path if keyed else ("output", *path)))


def flatten(value: Any) -> dict[str, Any]:
    """The leaves by name. Where two paths spell one name, the later gets an underscore more."""
    named: dict[str, Any] = {}
    for path, leaf in leaves(value):
        name = name_of(path)
        while name in named:
            name += "_"
        named[name] = leaf
    return named


def plain(value: Any, convert: Callable[[Any], Any]) -> Any:
    """The structure as dicts, tuples and lists, which any process can load, with new leaves."""
    if (items := _items(value)) is None:
        return convert(value)
    parts = {key: plain(item, convert) for key, item in items}
    if isinstance(value, tuple | list) and not hasattr(value, "_fields"):
        return (list if isinstance(value, list) else tuple)(parts.values())
    return parts


def rebuild(value: Any, like: Any) -> Any:
    """Undoes ``plain``: the leaves of ``value`` in the classes of ``like``."""
    if (items := _items(like)) is None:
        return value
    parts = {key: rebuild(value[key], item) for key, item in items}
    if isinstance(like, Mapping):
        mapping: Any = copy.copy(like)
        for key, part in parts.items():
            mapping[key] = part
        return mapping
    if hasattr(like, "_fields"):
        return type(like)(**parts)
    if isinstance(like, tuple | list):
        return type(like)(parts.values())
    return dataclasses.replace(like, **parts)


def batch_axes(shapes: Sequence[Sequence[int]]) -> list[int | None]:
    """For each tensor, the first axis that is as long as the first tensor's first, if it has one.

    A recurrent layer's state has its batch second. A size of 1 is too common to mean that.
    """
    batch = next((shape[0] for shape in shapes if shape and shape[0]), None)
    searched = (list(shape[: 1 if batch == 1 else None]) for shape in shapes)
    return [shape.index(batch) if batch and batch in shape else None for shape in searched]


def _items(value: Any) -> Iterable[tuple[Any, Any]] | None:
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, tuple | list):
        return zip(getattr(value, "_fields", range(len(value))), value, strict=True)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(f.name, getattr(value, f.name)) for f in dataclasses.fields(value) if f.init]
    return None
