"""Nested dicts, tuples and lists, as the flat values inside them."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch


def leaves(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """In order, less those that are None, each after the keys that lead to it."""
    if isinstance(value, Mapping | tuple | list):
        keys = getattr(value, "_fields", range(len(value)))
        items = value.items() if isinstance(value, Mapping) else zip(keys, value, strict=True)
        for key, item in items:
            yield from leaves(item, (*path, key))
    elif value is not None:
        yield path, value


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for _, leaf in leaves(value) if isinstance(leaf, torch.Tensor)]
