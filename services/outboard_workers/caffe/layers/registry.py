"""The table of layer types, and the checks that they share."""

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from outboard.caffe.v1.schema_pb2 import LayerParameter

Shape: TypeAlias = tuple[int, ...]


class LayerError(Exception):
    """Caffe would refuse the layer. The message need not name it."""


class NotInferableError(Exception):
    """The layer may be valid, but its shapes are not in the file."""


class Shapes(NamedTuple):
    tops: list[Shape]
    params: list[Shape] = []  # noqa: RUF012 - never changed


Rule: TypeAlias = Callable[[LayerParameter, Sequence[Shape]], Shapes]
_MAX_AXES = 32


def at_least(count: int) -> range:
    return range(count, sys.maxsize)


@dataclass(frozen=True)
class _LayerType:
    rule: Rule
    bottoms: range
    tops: range


_types: dict[str, _LayerType] = {}


def layer_type(
    *names: str, bottoms: int | range = 1, tops: int | range = 1
) -> Callable[[Rule], Rule]:
    """Register a rule. It may return more tops than the layer has, if the last are optional."""

    def register(rule: Rule) -> Rule:
        allowed = [n if isinstance(n, range) else range(n, n + 1) for n in (bottoms, tops)]
        _types.update(dict.fromkeys(names, _LayerType(rule, *allowed)))
        return rule

    return register


def infer(layer: LayerParameter, bottoms: Sequence[Shape]) -> Shapes:
    kind = _types.get(layer.type)
    if not kind:
        raise NotInferableError("this layer type is unknown")
    _check_count("bottoms", len(bottoms), kind.bottoms)
    _check_count("tops", len(layer.top), kind.tops)
    tops, params = kind.rule(layer, bottoms)
    for shape in (*tops, *params):
        require(
            len(shape) <= _MAX_AXES and min(shape, default=0) >= 0 and math.prod(shape) < 1 << 62,
            f"it would make a blob of the impossible shape {list(shape)}",
        )
    return Shapes(tops[: len(layer.top)], params)


def require(condition: object, problem: str) -> None:
    if not condition:
        raise LayerError(problem)


def canonical_axis(axis: int, shape: Shape) -> int:
    require(-len(shape) <= axis < len(shape), f"a blob of shape {list(shape)} has no axis {axis}")
    return axis % len(shape)


def as_image(shape: Shape) -> tuple[int, int, int, int]:
    """Number, channels, height and width, as Caffe's older layers read any blob."""
    require(len(shape) <= 4, f"its bottom has shape {list(shape)}, and it takes at most 4 axes")
    number, channels, height, width = (*shape, 1, 1, 1, 1)[:4]
    return number, channels, height, width


def _check_count(noun: str, count: int, allowed: range) -> None:
    if allowed.stop == sys.maxsize:
        wanted = f"{allowed.start} or more"
    else:
        wanted = " or ".join(map(str, allowed))
    require(count in allowed, f"it has {count} {noun}, and takes {wanted}")
