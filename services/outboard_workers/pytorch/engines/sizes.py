"""Finds inputs that a model takes, in which each dynamic axis has more than one size."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from outboard.errors import UnsupportedError
from outboard.v1.publish_pb2 import ModelSettings
from outboard.v1.tensor_pb2 import TensorSpec
from outboard_workers.core.runtime.sample_inputs import Shapes, candidate_shapes, concrete_shape

#: The position of an input, and one of its axes.
_Axis: TypeAlias = tuple[int, int]


def varied_shapes(
    specs: Sequence[TensorSpec], settings: ModelSettings, takes: Callable[[Shapes], bool]
) -> list[Shapes]:
    """The first is the most like a real request."""
    if not (usual := next(filter(takes, _guesses(specs, settings)), None)):
        raise UnsupportedError("it ran on no random inputs; give each input's warm_up_shape")
    found = [usual]
    dynamic = [(at, a) for at, s in enumerate(specs) for a, size in enumerate(s.shape) if size < 0]
    for at, axis in dynamic:
        if any(shapes[at][axis] != usual[at][axis] for shapes in found):
            continue
        if not (other := next(filter(takes, _changes(usual, (at, axis), dynamic)), None)):
            raise UnsupportedError(
                f"it ran at only one size of axis {axis} of {specs[at].name!r}; if that is its "
                "only size, fix it in the input's shape"
            )
        found.append(other)
    # Exporters are most often wrong about an axis of one element.
    if (smallest := tuple(map(concrete_shape, specs))) not in found and takes(smallest):
        found.append(smallest)
    return found


def _guesses(specs: Sequence[TensorSpec], settings: ModelSettings) -> list[Shapes]:
    given = {name: each.warm_up_shape for name, each in settings.inputs.items()}
    sized = [TensorSpec(shape=given.get(spec.name) or spec.shape) for spec in specs]
    *larger, smallest = candidate_shapes(sized, batch=1)
    return list(dict.fromkeys([*(larger or [smallest]), *candidate_shapes(sized)]))


def _changes(usual: Shapes, changed: _Axis, dynamic: Sequence[_Axis]) -> Iterator[Shapes]:
    """With the axis alone, and then with those that it may have to match."""
    size = usual[changed[0]][changed[1]]
    equal = [(at, axis) for at, axis in dynamic if usual[at][axis] == size]
    aligned = [each for each in equal if each[1] == changed[1]]
    # Broadcasting lets one input's 1 match any size, so axes that may be a pair go first.
    pairs = [(changed, each) for each in equal]
    for group in dict.fromkeys(map(frozenset, (aligned, *pairs, equal))):
        for new in dict.fromkeys((size + 2, 2 * size, size // 2, size + 32, size + 1, size - 1)):
            if 0 < new != size:
                yield tuple(
                    tuple(new if (at, axis) in group else old for axis, old in enumerate(shape))
                    for at, shape in enumerate(usual)
                )
