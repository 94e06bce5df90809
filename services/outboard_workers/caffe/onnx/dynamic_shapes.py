"""Finds which sizes of a net's inputs may vary, and which sizes of its blobs then follow.

It tries them. An axis is dynamic if, made much longer, it leaves every layer valid and every
learned blob's shape alone. So the answer comes from the shape rules, and no layer restates it.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice, product
from typing import TypeAlias

from outboard_workers.caffe.layers.base import LayerError, Shape, resized
from outboard_workers.caffe.layers.onnx_builder import Dims
from outboard_workers.caffe.model.nodes import Layer, Version

BATCH = "batch"
#: Each size is a number, the name of an input's dynamic axis, or None where it merely varies.
Labelled: TypeAlias = tuple[int | str | None, ...]

_Axes: TypeAlias = Sequence[tuple[Version, int]]
# Factors and offsets. 1024 is a multiple of every usual stride, so branches that were rounded apart
# still meet.
_STRETCHES = ((1, 1024), (3, 1), (4, 0))
_MAX_ATTEMPTS = 32


class DynamicAxes:
    def __init__(
        self, steps: Sequence[Layer], inputs: Sequence[Version], batch: bool, image: bool
    ) -> None:
        self._steps = steps
        versions = [*inputs, *(v for step in steps for v in step.writes if not v.is_input)]
        self._inputs = {version: version.shape or () for version in inputs}
        self._sizes: dict[Version, list[int | str | None]] = {
            v: [*(v.shape or ())] for v in versions
        }
        self._names: set[str] = set()
        shapes = [step.shapes for step in steps if step.shapes]
        if batch:
            streams = [step.bottom_shapes[0][1] for step in steps if step.behaviour.is_sequential]
            first_axes = [(version, 0) for version in inputs if version.shape]
            if streams:
                self._vary_streams(streams[0])
            self._vary("steps" if streams else BATCH, [a for a in first_axes if self._is_fixed(*a)])
        if image and not any(each.fixed_size for each in shapes):
            for back, name in enumerate(("width", "height", "depth"), 1):
                ranks = ((version, len(shape)) for version, shape in self._inputs.items())
                self._vary(name, [(v, rank - back) for v, rank in ranks if rank - back >= 2])
        if any(each.counted_axis is not None for each in shapes):
            self._note_counted()

    def labelled(self, version: Version) -> Labelled:
        return tuple(self._sizes[version])

    def dims(self, version: Version) -> Dims:
        return tuple(size if isinstance(size, int) else None for size in self._sizes[version])

    def _is_fixed(self, version: Version, axis: int) -> bool:
        return isinstance(self._sizes[version][axis], int)

    def _vary_streams(self, count: int) -> None:
        """A recurrent net's batch is the second axis of a sequence, and the first of the rest."""
        options = (
            [(version, axis) for axis in (1, 0) if shape[axis : axis + 1] == (count,)]
            for version, shape in self._inputs.items()
        )
        for axes in islice(product(*filter(None, options)), _MAX_ATTEMPTS):
            if axes and self._try(BATCH, axes):
                return

    def _vary(self, name: str, candidates: _Axes) -> None:
        """Each axis alone if that works, or with the others of its size, or else with all."""
        if len(candidates) > _MAX_ATTEMPTS:  # Each attempt goes through the whole net.
            self._try(None, candidates)
            return
        bound: dict[int, list[tuple[Version, int]]] = {}
        for version, axis in candidates:
            if not self._try(name, [(version, axis)]):
                bound.setdefault(self._inputs[version][axis], []).append((version, axis))
        stuck = [group for group in bound.values() if not (group[1:] and self._try(name, group))]
        if stuck and len(stuck[0]) < len(candidates):
            self._try(None, candidates)

    def _try(self, name: str | None, axes: _Axes) -> bool:
        first, axis = axes[0]
        name = f"{first.blob}_{name}" if name in self._names else name
        trials: list[dict[Version, Shape]] = []
        for factor, offset in _STRETCHES:
            shapes = {v: self._inputs[v] for v, _ in axes}
            longer = {v: resized(shapes[v], a, shapes[v][a] * factor + offset) for v, a in axes}
            if len(trials) < 2 and longer != shapes and (found := self._infer(longer)):
                trials.append(found)
        if trials and name:
            self._names.add(name)
        for version, place in self._changes(*trials):
            sizes = self._sizes[version]
            follows = all(trial[version][place] == trial[first][axis] for trial in trials)
            sizes[place] = name if follows and sizes[place] == self._inputs[first][axis] else None
        return bool(trials)

    def _note_counted(self) -> None:
        counted = [
            (version, step.shapes.counted_axis)
            for step in self._steps
            for version in step.writes
            if step.shapes and step.shapes.counted_axis is not None
        ]
        shapes = self._infer({}, more_counted=1024)
        for version, place in (*counted, *(self._changes(shapes) if shapes else ())):
            self._sizes[version][place] = None

    def _changes(self, *trials: Mapping[Version, Shape]) -> Iterator[tuple[Version, int]]:
        for version in self._sizes:
            for place, size in enumerate(version.shape or ()):
                if any(shapes[version][place] != size for shapes in trials):
                    yield version, place

    def _infer(
        self, inputs: Mapping[Version, Shape], more_counted: int = 0
    ) -> dict[Version, Shape]:
        """Every shape, or none if the net does not take these inputs."""
        known = {**self._inputs, **inputs}
        for step in self._steps:
            try:
                shapes = step.behaviour.infer([known[version] for version in step.reads])
            except LayerError:
                return {}
            if shapes.params != step.param_shapes:
                return {}
            for version, top in zip(step.writes, shapes.tops, strict=True):
                if (axis := shapes.counted_axis) is not None:
                    top = resized(top, axis, top[axis] + more_counted)
                known.setdefault(version, top)
        return known
