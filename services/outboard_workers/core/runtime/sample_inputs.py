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

#: For a dynamic first axis, and for the other dynamic axes. Most image models take the first.
_SIZES = ((2, 224), (2, 32), (1, 224), (1, 512), (2, 2), (1, 1))
_MAX_ELEMENTS = 1 << 26
_MAX_GUESSED_ELEMENTS = 1 << 22


def candidate_shapes(specs: Sequence[TensorSpec], batch: int = 0) -> list[Shapes]:
    """To try in turn, until the model takes one. ``batch`` settles a dynamic first axis."""
    *larger, smallest = dict.fromkeys(
        tuple(concrete_shape(spec, batch or first, others) for spec in specs)
        for first, others in _SIZES
    )
    return [*(each for each in larger if total_elements(each) <= _MAX_GUESSED_ELEMENTS), smallest]


def candidate_inputs(specs: Sequence[TensorSpec], batch: int = 0) -> Iterator[dict[str, Array]]:
    for shapes in candidate_shapes(specs, batch):
        if total_elements(shapes) <= _MAX_ELEMENTS:
            yield random_inputs(specs, shapes)
            yield random_inputs(specs, shapes, low=0.1)  # For logarithms and roots.


def concrete_shape(spec: TensorSpec, first: int = 1, others: int = 1) -> tuple[int, ...]:
    """The spec's shape, with these sizes for its dynamic axes."""
    return tuple(
        size if size >= 0 else others if axis else first for axis, size in enumerate(spec.shape)
    )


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
