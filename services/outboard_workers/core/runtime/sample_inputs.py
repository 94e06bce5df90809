"""Chooses sizes for a model's dynamic axes, and random inputs, where its caller gave none."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

import numpy as np

from outboard.errors import UnsupportedError
from outboard.v1.tensor_pb2 import DATA_TYPE_STRING, TensorSpec
from outboard.wire import tensors
from outboard.wire.tensors import Array

#: One for each input.
Shapes: TypeAlias = tuple[tuple[int, ...], ...]
#: The position of an input, and one of its axes.
Axis: TypeAlias = tuple[int, int]

#: For a dynamic first axis, and for the other dynamic axes. Most image models take the first.
_USUAL_SIZES = ((2, 224), (2, 32), (1, 224), (1, 512))
_TINY_SIZES = ((2, 2), (1, 1))
_MAX_ELEMENTS = 1 << 26
_MAX_GUESSED_ELEMENTS = 1 << 22


def candidate_shapes(specs: Sequence[TensorSpec], batch: int = 0) -> list[Shapes]:
    """To try in turn, until the model takes one. ``batch`` settles a dynamic first axis."""
    *larger, smallest = dict.fromkeys(
        tuple(shape_of(spec, batch or first, others) for spec in specs)
        for shape_of, sizes in (
            (concrete_shape, _USUAL_SIZES),
            (_conventional_shape, _USUAL_SIZES),
            (concrete_shape, _TINY_SIZES),
        )
        for first, others in sizes
    )
    return [*(each for each in larger if total_elements(each) <= _MAX_GUESSED_ELEMENTS), smallest]


def affordable_shapes(specs: Sequence[TensorSpec], batch: int = 0) -> list[Shapes]:
    return [
        each for each in candidate_shapes(specs, batch) if total_elements(each) <= _MAX_ELEMENTS
    ]


def candidate_inputs(specs: Sequence[TensorSpec], batch: int = 0) -> Iterator[dict[str, Array]]:
    for shapes in affordable_shapes(specs, batch):
        yield random_inputs(specs, shapes)
        yield random_inputs(specs, shapes, low=0.1)  # For logarithms and roots.


def dynamic_axes(specs: Sequence[TensorSpec]) -> list[Axis]:
    return [(at, a) for at, spec in enumerate(specs) for a, n in enumerate(spec.shape) if n < 0]


def with_other_size(
    usual: Shapes, changed: Axis, dynamic: Sequence[Axis], sizes: Sequence[int]
) -> Iterator[Shapes]:
    """With one of the sizes for an axis alone, and then for those that it may have to match."""
    size = usual[changed[0]][changed[1]]
    equal = [(at, axis) for at, axis in dynamic if usual[at][axis] == size]
    aligned = [each for each in equal if each[1] == changed[1]]
    # Broadcasting lets one input's 1 match any size, so axes that may be a pair go first.
    pairs = [(changed, each) for each in equal]
    for group in dict.fromkeys(map(frozenset, (aligned, *pairs, equal))):
        for new in dict.fromkeys(sizes):
            if 0 < new != size and (new > 1 or len(group) == len(equal)):
                yield tuple(
                    tuple(new if (at, axis) in group else old for axis, old in enumerate(shape))
                    for at, shape in enumerate(usual)
                )


def concrete_shape(spec: TensorSpec, first: int = 1, others: int = 1) -> tuple[int, ...]:
    """The spec's shape, with these sizes for its dynamic axes."""
    return tuple(
        size if size >= 0 else others if axis else first for axis, size in enumerate(spec.shape)
    )


def _conventional_shape(spec: TensorSpec, batch: int, others: int) -> tuple[int, ...]:
    """An image has three channels, and a recurrent state has its batch axis second."""
    shape, dynamic = list(concrete_shape(spec, batch, others)), [size < 0 for size in spec.shape]
    if dynamic[1:] == [True, True, True]:
        shape[1] = 3
    elif dynamic == [False, True, False]:
        shape[1] = batch
    return tuple(shape)


def total_elements(shapes: Iterable[Sequence[int]]) -> int:
    return sum(map(math.prod, shapes))


def random_inputs(
    specs: Sequence[TensorSpec], shapes: Sequence[Sequence[int]], low: float = -1.0
) -> dict[str, Array]:
    """Always the same: floats from ``low`` to 1, and integers that are 0 or 1, to fit any table."""
    random = np.random.default_rng(0)
    arrays = {}
    for spec, shape in zip(specs, shapes, strict=True):
        if not spec.dtype or spec.unknown_rank:
            raise UnsupportedError(f"the model declares no type or shape for {spec.name!r}")
        dtype = tensors.numpy_dtype(spec.dtype)
        if spec.dtype == DATA_TYPE_STRING:
            values = np.full(shape, b"", object)
        elif "float" in dtype.name or "complex" in dtype.name:
            values = random.uniform(low, 1, shape)
        else:
            values = random.integers(low > 0, 2, shape)
        arrays[spec.name] = np.asarray(values).astype(dtype)
    return arrays
