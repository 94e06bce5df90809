"""Makes up inputs for a model whose caller gave none."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from outboard.errors import UnsupportedError
from outboard.v1.tensor_pb2 import DATA_TYPE_STRING, TensorSpec
from outboard.wire import tensors
from outboard.wire.tensors import Array

#: For a free first axis, and for the other free axes. Most image models take the first.
_SIZES = ((2, 224), (2, 32), (1, 224), (1, 512), (2, 2), (1, 1))
_MAX_ELEMENTS = 1 << 26
_MAX_GUESSED_ELEMENTS = 1 << 22


def plausible_inputs(specs: Sequence[TensorSpec]) -> Iterator[dict[str, Array]]:
    """Samples to try in turn, until the model takes one."""
    choices = dict.fromkeys(tuple(filled(s, *sizes) for s in specs) for sizes in _SIZES)
    for position, shapes in enumerate(choices, 1):
        most = _MAX_ELEMENTS if position == len(choices) else _MAX_GUESSED_ELEMENTS
        if sum(map(math.prod, shapes)) <= most:
            yield made_up(specs, shapes)
            yield made_up(specs, shapes, low=0.1)  # For logarithms and roots.


def filled(spec: TensorSpec, first: int = 1, others: int = 1) -> tuple[int, ...]:
    """The spec's shape, with these sizes for its free axes."""
    return tuple(
        size if size >= 0 else others if axis else first for axis, size in enumerate(spec.shape)
    )


def made_up(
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
