"""Sequences, which are lists of tensors, and optional values, which may be None.

A result that is one of these is returned inside a list, as the node's only output.
"""

from typing import Any, TypeAlias

import torch
from torch import Tensor

from outboard_workers.pytorch.onnx.ops.registry import op

Items: TypeAlias = list[Tensor]


@op("Identity")
def identity(value: Any) -> list[Any]:
    return [value]


@op("SequenceConstruct", "SequenceEmpty", ignores=("dtype",))
def construct(*items: Tensor) -> list[Items]:
    return [list(items)]


@op("SequenceLength")
def length(items: Items, *, device: torch.device) -> Tensor:
    return torch.tensor(len(items), device=device)


@op("SequenceAt")
def item_at(items: Items, position: int) -> Tensor:
    return items[position]


@op("SequenceInsert")
def insert(items: Items, item: Tensor, position: int | None = None) -> list[Items]:
    if position is None:
        position = len(items)
    if abs(position) > len(items):
        raise IndexError(f"a sequence of {len(items)} has no position {position}")
    return [[*items[:position], item, *items[position:]]]


@op("SequenceErase")
def erase(items: Items, position: int | None = None) -> list[Items]:
    rest = list(items)
    del rest[-1 if position is None else position]
    return [rest]


@op("SplitToSequence")
def split(x: Tensor, lengths: Tensor | None = None, *, axis: int, keepdims: int) -> list[Items]:
    if lengths is not None:
        return [list(torch.split(x, lengths.tolist(), axis))]
    return [list(torch.split(x, 1, axis) if keepdims else x.unbind(axis))]


@op("ConcatFromSequence")
def concat(items: Items, *, axis: int, new_axis: int) -> Tensor:
    return torch.stack(items, axis) if new_axis else torch.cat(items, axis)


@op("Optional", ignores=("type",))
def optional(value: Any = None) -> list[Any]:
    return [value]


@op("OptionalHasElement")
def has_element(value: Any = None, *, device: torch.device) -> Tensor:
    return torch.tensor(value is not None, device=device)


@op("OptionalGetElement")
def element(value: Any) -> list[Any]:
    if value is None:
        raise ValueError("its optional input is empty")
    return [value]
