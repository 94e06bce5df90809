"""Finds inputs that a model takes, in which each dynamic axis has more than one size."""

from collections.abc import Callable, Sequence

from outboard.errors import UnsupportedError
from outboard.v1.publish_pb2 import ModelSettings
from outboard.v1.tensor_pb2 import TensorSpec
from outboard_workers.core.runtime.sample_inputs import (
    Shapes,
    candidate_shapes,
    concrete_shape,
    dynamic_axes,
    with_other_size,
)


def varied_shapes(
    specs: Sequence[TensorSpec], settings: ModelSettings, takes: Callable[[Shapes], bool]
) -> list[Shapes]:
    """The first is the most like a real request."""
    if not (usual := next(filter(takes, _guesses(specs, settings)), None)):
        raise UnsupportedError("it ran on no random inputs; give each input's warm_up_shape")
    found = [usual]
    dynamic = dynamic_axes(specs)
    for at, axis in dynamic:
        if any(shapes[at][axis] != usual[at][axis] for shapes in found):
            continue
        size = usual[at][axis]
        sizes = (size + 2, 2 * size, size // 2, size + 32, size + 1, size - 1)
        changes = with_other_size(usual, (at, axis), dynamic, sizes)
        if not (other := next(filter(takes, changes), None)):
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
