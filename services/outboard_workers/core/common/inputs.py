"""Matches a request's tensors to a model's inputs, with the same errors on every worker."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

from outboard.errors import InvalidArgumentError
from outboard.v1.tensor_pb2 import Tensor, TensorSpec
from outboard_workers.core.common.named_arrays import select_inputs

T = TypeVar("T")


def match_inputs(
    specs: Sequence[TensorSpec], given: Sequence[Tensor], aliases: Mapping[str, int] | None = None
) -> list[Tensor]:
    """The given tensors in the order of the specs."""
    positions = {**(aliases or {}), **{spec.name: index for index, spec in enumerate(specs)}}
    bound: dict[int, Tensor] = {}
    for position, tensor in enumerate(select_inputs(specs, given, aliases or ())):
        index = positions.get(tensor.name, -1) if tensor.name else position
        if not 0 <= index < len(specs):
            wanted = repr(tensor.name) if tensor.name else f"number {position + 1}"
            raise InvalidArgumentError(
                f"the model has no input {wanted}; its inputs are {_names(specs)}"
            )
        if index in bound:
            raise InvalidArgumentError(f"input {specs[index].name!r} is given twice")
        bound[index] = tensor
    if len(bound) < len(specs):
        missing = listing(spec.name for index, spec in enumerate(specs) if index not in bound)
        raise InvalidArgumentError(
            f"no tensor is given for {missing}; the inputs are {_names(specs)}"
        )
    return [bound[index] for index in range(len(specs))]


def choose(options: Mapping[str, T], name: str, noun: str) -> T:
    if name not in options:
        raise InvalidArgumentError(
            f"there is no {noun} {name!r}; the choices are {listing(options)}"
        )
    return options[name]


def listing(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names)) or "none"


def check_shape(spec: TensorSpec, shape: Sequence[int]) -> None:
    if spec.unknown_rank or (
        len(shape) == len(spec.shape)
        and all(want in (-1, got) for want, got in zip(spec.shape, shape, strict=True))
    ):
        return
    wanted = ", ".join("any" if size == -1 else str(size) for size in spec.shape)
    raise InvalidArgumentError(f"input {spec.name!r} must have shape [{wanted}], not {list(shape)}")


def _names(specs: Sequence[TensorSpec]) -> str:
    return listing(spec.name for spec in specs)
