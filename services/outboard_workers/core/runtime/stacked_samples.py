"""Cuts tensors that hold many samples into calls of the shapes that a model takes."""

from collections.abc import Iterator, Sequence

from outboard.errors import InvalidArgumentError
from outboard.v1.tensor_pb2 import Tensor, TensorSpec
from outboard.v1.verification_pb2 import Sample
from outboard.wire import tensors
from outboard.wire.tensors import Array
from outboard_workers.core.common.inputs import listing
from outboard_workers.core.common.named_arrays import select_inputs
from outboard_workers.core.runtime.context import Context

_NHWC = (0, 2, 3, 1)


def calls_in(
    sample: Sample, specs: Sequence[TensorSpec], context: Context
) -> Iterator[Sequence[Tensor]]:
    """The inputs of each call that the sample stands for."""
    if not sample.stacked:
        if sample.channels_first:
            raise InvalidArgumentError("only a stacked sample can be channels_first")
        yield sample.inputs
        return
    given = select_inputs(specs, sample.inputs)
    by_name, named = {spec.name: spec for spec in specs}, {each.name for each in given}
    unnamed = (spec.name for spec in specs if spec.name not in named)
    names = [each.name or next(unnamed, "") for each in given]
    if specs and "" in names:
        raise InvalidArgumentError(f"there are too many inputs; the model takes {listing(by_name)}")
    columns = [
        _cut(context.array(each, what=f"input {name!r}"), name, by_name.get(name))
        for each, name in zip(given, names, strict=True)
    ]
    if len(set(counts := [len(column) for column in columns])) > 1:
        raise InvalidArgumentError(
            f"the inputs have different numbers of samples: {dict(zip(names, counts, strict=True))}"
        )
    if sample.channels_first:
        columns = [
            [_channels_last(each, name, by_name.get(name)) for each in column]
            for column, name in zip(columns, names, strict=True)
        ]
    for arrays in zip(*columns, strict=True):
        yield [_like(*each) for each in zip(given, names, arrays, strict=True)]


def _channels_last(array: Array, name: str, spec: TensorSpec | None) -> Array:
    if array.ndim != len(_NHWC):
        return array
    if spec and len(spec.shape) == array.ndim and array.shape[1] != spec.shape[3] == array.shape[3]:
        raise InvalidArgumentError(
            f"the samples of input {name!r} are NHWC already; give them as the source model takes "
            "them, with their channels first"
        )
    return array.transpose(_NHWC)


def _cut(array: Array, name: str, spec: TensorSpec | None) -> list[Array]:
    if not (array.ndim and len(array)):
        raise InvalidArgumentError(f"input {name!r} has no samples along a first axis")
    if spec and not spec.unknown_rank and array.ndim > len(spec.shape):
        return [array[index, ...] for index in range(len(array))]
    batch = max(spec.shape[0], 1) if spec and spec.shape else 1
    if len(array) % batch:
        raise InvalidArgumentError(
            f"input {name!r} takes {batch} samples at a time, and there are {len(array)}"
        )
    return [array[start : start + batch] for start in range(0, len(array), batch)]


def _like(whole: Tensor, name: str, part: Array) -> Tensor:
    return Tensor(
        name=name,
        dtype=tensors.dtype_code(part.dtype),
        shape=part.shape,
        data=bytes(tensors.encode(part)),
        convert=whole.convert or bool(whole.numbers and not whole.dtype),
    )
