"""Generates the inputs that a conversion is checked on, so that every path in the model runs."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from outboard.errors import ExecutionError, InvalidArgumentError, UnsupportedError
from outboard.v1.tensor_pb2 import TensorSpec
from outboard.wire.tensors import Array
from outboard_workers.core.runtime.agreement import TOLERANCE, Values, is_float
from outboard_workers.core.runtime.sample_inputs import (
    Shapes,
    affordable_shapes,
    dynamic_axes,
    random_inputs,
    with_other_size,
)

Run: TypeAlias = Callable[[Values], Values]

#: Floats to fill an input with, so that a condition on its sum, mean or extreme goes both ways.
_RANGES = ((0.1, 1), (-1, -0.1), (0, 0), (-1e-3, 1e-3), (10, 100), (-100, -10))
#: Integers of unknown use stay below this, since they may be sizes.
_SMALL = 8
#: A model with more inputs than this has only its first ones varied one by one.
_MOST_VARIED = 4
#: How a source says that it does not take some inputs.
_REJECTIONS = (ExecutionError, InvalidArgumentError, UnsupportedError)


@dataclass(frozen=True)
class Traits:
    """What a model's graph tells about checking it. The defaults suit a plain float32 net."""

    #: Unless the caller gives one. It is infinite for a quantized model.
    tolerance: float = TOLERANCE
    #: For each input that indexes a table, that table's length.
    tables: Mapping[str, int] = field(default_factory=dict)
    #: For each input, the constants that it, or what follows from it, is compared with.
    thresholds: Mapping[str, Sequence[float]] = field(default_factory=dict)
    #: The inputs whose values choose between branches.
    deciding: Collection[str] = ()
    #: Gives the condition of each such branching node, by the node's name.
    conditions: Run | None = None


@dataclass(frozen=True)
class Trial:
    inputs: Values
    #: The source's.
    outputs: Values


class Trials:
    """Keeps only inputs that the source takes, since a model rarely declares all that it needs."""

    def __init__(self, specs: Sequence[TensorSpec], traits: Traits, source: Run) -> None:
        self._specs, self._traits, self._source = specs, traits, source
        self._random = np.random.default_rng(1)
        self._taken: set[tuple[str, bool]] = set()

    def first(self) -> Trial:
        """Raises ExecutionError if the source takes none."""
        failure = ExecutionError("none could be made small enough")
        for shapes in affordable_shapes(self._specs):
            plain = random_inputs(self._specs, shapes)
            likely = {name: self._likely(name, array) for name, array in plain.items()}
            differs = any(likely[name] is not plain[name] for name in plain)
            positive = random_inputs(self._specs, shapes, low=0.1)  # For logarithms and roots.
            for inputs in [likely] * differs + [plain, positive]:
                try:
                    return self._run(inputs)
                except ExecutionError as error:
                    failure = error
        raise failure

    def other_values(self, first: Trial) -> Iterator[Trial]:
        """Full masks, more integers, and whatever takes a branch that has not been taken."""
        self.note_branches(first.inputs)
        discrete = {n: a for n, a in first.inputs.items() if a.dtype.kind in "biu" and a.size}
        changes: list[Values] = [{n: np.ones_like(a) for n, a in discrete.items()}] * bool(discrete)
        for name, array in list(discrete.items())[:_MOST_VARIED]:
            if array.dtype.kind == "b":
                changes.append({name: ~array})
            elif array.itemsize > 1 and not _is_mask(name) and name not in self._traits.tables:
                changes.append({name: self._integers(name, array, _SMALL)})
        for change in changes:
            if not all(np.array_equal(first.inputs[name], new) for name, new in change.items()):
                with suppress(*_REJECTIONS):
                    trial = self._run({**first.inputs, **change})
                    self.note_branches(trial.inputs)
                    yield trial
        yield from self._other_branches(first)

    def other_sizes(self, samples: Sequence[Values]) -> Iterator[Trial]:
        """The first sample, cut or repeated, until each dynamic axis has had two sizes."""
        if not all(spec.name in samples[0] for spec in self._specs):
            return
        seen = [tuple(each[spec.name].shape for spec in self._specs) for each in samples]
        usual, dynamic = seen[0], dynamic_axes(self._specs)
        for at, axis in dynamic:
            if not (size := usual[at][axis]) or any(each[at][axis] != size for each in seen):
                continue
            # Smaller ones first, as they cost less. Many image models need a multiple of 32.
            sizes = (size // 2 if size < 5 else size - 3, size - 32, 2 * size, size + 1)
            for shapes in with_other_size(usual, (at, axis), dynamic, sizes):
                with suppress(*_REJECTIONS):
                    trial = self._run(self._resized(samples[0], shapes))
                    seen.append(shapes)
                    yield trial
                    break

    def note_branches(self, inputs: Values) -> None:
        self._taken |= self._branches(inputs)

    def one_sided(self) -> list[str]:
        """The branching nodes that all inputs so far sent the same way."""
        return sorted(name for name, side in self._taken if (name, not side) not in self._taken)

    def _other_branches(self, first: Trial) -> Iterator[Trial]:
        deciding = [name for name in first.inputs if name in self._traits.deciding]
        for name in deciding[:_MOST_VARIED]:
            for array in self._fills(name, first.inputs[name]):
                if self._taken and not self.one_sided():
                    return
                inputs = {**first.inputs, name: array}
                if not (taken := self._branches(inputs)) or taken - self._taken:
                    with suppress(*_REJECTIONS):
                        trial = self._run(inputs)
                        self._taken |= taken
                        yield trial

    def _branches(self, inputs: Values) -> set[tuple[str, bool]]:
        with suppress(*_REJECTIONS):
            found = self._traits.conditions(inputs) if self._traits.conditions else {}
            return {(name, bool(np.all(side))) for name, side in found.items()}
        return set()

    def _fills(self, name: str, like: Array) -> Iterator[Array]:
        thresholds = self._traits.thresholds.get(name, ())
        if is_float(like.dtype):
            around = [(c * low, c * (low + 0.4)) for c in thresholds if c for low in (0.5, 1.1)]
            for ends in (*_RANGES, *around, *((c, c) for c in thresholds if c)):
                values = self._random.uniform(min(ends), max(ends), like.shape)
                yield np.asarray(values).astype(like.dtype)
        elif like.dtype.kind in "biu":
            near = [int(c) + step for c in thresholds for step in (0, 1, -1)]
            for value in dict.fromkeys([0, 1, *near] if like.dtype.kind != "b" else [0, 1]):
                yield np.full(like.shape, value).astype(like.dtype)

    def _likely(self, name: str, plain: Array) -> Array:
        """In place of floats from -1 to 1 and integers that are 0 or 1, what the input is for."""
        if plain.dtype.kind in "iu" and name in self._traits.tables:
            return self._integers(name, plain, self._traits.tables[name])
        if plain.dtype.kind in "iu" and plain.itemsize == 1 and not _is_mask(name):  # Pixels.
            return np.asarray(self._random.integers(0, 256, plain.shape)).astype(plain.dtype)
        if plain.ndim and plain.size and (_is_mask(name) or plain.dtype.kind == "b"):
            if plain.dtype.kind in "OSU" or (length := plain.shape[-1]) < 2:
                return plain
            # Rows of different lengths, padded. A row with nothing in it has no right answer.
            lengths = self._random.integers(1, length, (*plain.shape[:-1], 1))
            return np.asarray(np.arange(length) < lengths).astype(plain.dtype)
        return plain

    def _integers(self, name: str, like: Array, end: int) -> Array:
        """With the highest, and those that the model looks for, such as a padding token."""
        end = min(end, int(np.iinfo(like.dtype).max))
        values = np.array(self._random.integers(0, end, like.shape), like.dtype)
        special = [end - 1, *(c for c in self._traits.thresholds.get(name, ()) if 0 <= c < end)]
        places = self._random.permutation(values.size)[: min(len(special), (values.size + 1) // 2)]
        values.flat[places] = special[: len(places)]
        return values

    def _resized(self, sample: Values, shapes: Shapes) -> Values:
        resized = dict(sample)
        for spec, shape in zip(self._specs, shapes, strict=True):
            for axis, size in enumerate(shape):
                if size != resized[spec.name].shape[axis]:
                    resized[spec.name] = resized[spec.name].take(range(size), axis, mode="wrap")
        return resized

    def _run(self, inputs: Values) -> Trial:
        outputs = self._source(inputs)
        if any(map(_has_nan, outputs.values())):  # NaNs would agree, whatever made them.
            raise ExecutionError("the source model gave NaN")
        return Trial(inputs, outputs)


def _is_mask(name: str) -> bool:
    return "mask" in name.lower()


def _has_nan(array: Array) -> bool:
    return (is_float(array.dtype) or array.dtype.kind == "c") and bool(np.isnan(array).any())
