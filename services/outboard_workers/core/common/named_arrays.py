"""Finds a model's inputs among the arrays of a file, which may hold others too."""

from collections.abc import Collection, Mapping, Sequence

from outboard.errors import InvalidArgumentError
from outboard.v1.tensor_pb2 import DATA_TYPE_STRING, Tensor, TensorSpec

#: What the targets are usually called.
TARGET_NAMES = ("y", "target", "targets", "labels", "label")


def select_inputs(
    specs: Sequence[TensorSpec], given: Sequence[Tensor], aliases: Collection[str] = ()
) -> Sequence[Tensor]:
    """Less the optional tensors that no input takes. The others get their inputs' names."""
    arrays = {each.name: each for each in given if each.optional}
    if not arrays:
        return given
    required = [each for each in given if not each.optional]
    names = [each.name for each in required]
    wanted = [spec for spec in specs if spec.name not in names][names.count("") :]
    known = {*aliases, *(spec.name for spec in specs)}
    chosen = {name: each for name, each in arrays.items() if name in known}
    chosen = chosen or assign_arrays(wanted, arrays)
    if not chosen and (wanted or not specs):
        return given  # So that the error names them.
    for name, tensor in chosen.items():
        tensor.name = name
    return [*required, *chosen.values()]


def assign_arrays(
    specs: Sequence[TensorSpec], arrays: Mapping[str, Tensor], rows: int | None = None
) -> dict[str, Tensor]:
    """By input name, as far as there are any. ``rows`` is the number of examples, if known."""
    if named := {spec.name: arrays[spec.name] for spec in specs if spec.name in arrays}:
        return named
    if len(specs) == 1 and arrays:  # With several, a guess could swap them.
        return {specs[0].name: arrays[_only_input(specs[0], arrays, rows)]}
    return {spec.name: arrays[f"arr_{n}"] for n, spec in enumerate(specs) if f"arr_{n}" in arrays}


def _only_input(spec: TensorSpec, arrays: Mapping[str, Tensor], rows: int | None) -> str:
    """The one called x, or else the one that could be the input, by its name, shape and length."""
    example = [] if spec.unknown_rank else spec.shape[1:]

    def fits(tensor: Tensor) -> bool:
        sizes = zip(reversed(example), reversed(tensor.shape), strict=False)
        return (
            (tensor.dtype == DATA_TYPE_STRING) == (spec.dtype == DATA_TYPE_STRING)
            and len(tensor.shape) > len(example)
            and all(want in (-1, got) for want, got in sizes)
            and rows in (None, tensor.shape[0])
        )

    others = [name for name in arrays if name.lower() not in TARGET_NAMES] or list(arrays)
    found = [name for name in others if name.lower() in ("x", "arr_0")] or others
    found = [name for name in found if fits(arrays[name])] or found
    if len(found) > 1:
        raise InvalidArgumentError(
            f"any of {found} could be the model's input; name it {spec.name!r} or 'x'"
        )
    return found[0]
