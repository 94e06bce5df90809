"""Holds a request to a model's inputs, in the front, so that a wrong one never joins a batch."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from outboard.errors import InvalidArgumentError
from outboard.v1.tensor_pb2 import DATA_TYPE_STRING, Tensor, TensorSpec
from outboard.wire import tensors
from outboard.wire.datatypes import datatype_name
from outboard_workers.core.common.inputs import check_shape, choose, match_inputs
from outboard_workers.core.common.optional_inputs import expected_inputs
from outboard_workers.serving.front.messages import Header, Input, Request


@dataclass(frozen=True, slots=True, eq=False)
class Binding:
    """Requests of the same form share one, so it is a cheap key for what depends on that form."""

    header: Header
    #: For each of the model's inputs, its position in the request.
    order: tuple[int, ...]
    #: The bytes that the request carries for each of its inputs. None for one in shared memory.
    sizes: list[int | None]
    #: The length of the inputs' first axis, or zero if they share none. Also zero with an optional
    #: input, if rows were shown to be independent only without.
    rows: int
    #: Requests for which this is equal can be joined.
    kind: Hashable


class Signature:
    def __init__(
        self, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec], independent: bool = False
    ) -> None:
        """``independent``: no row affects another, whichever optional inputs are given."""
        self.inputs, self._independent = inputs, independent
        self.outputs = [spec for spec in outputs if not spec.optional]
        #: With those that are sent only on request.
        self._all_outputs = {spec.name: spec for spec in outputs}
        self._required = sum(not spec.optional for spec in inputs)
        self._binding = lru_cache(64)(self._work_out)

    def bind(self, request: Request) -> Binding:
        binding = self._binding(request.header)
        sizes = [None if each is None else len(each) for each in request.elements]
        if sizes == binding.sizes:
            return binding
        # Only those of strings may differ.
        for given, size in zip(request.header.inputs, sizes, strict=True):
            if size is not None:
                _check_length(given, size)
        return replace(binding, sizes=sizes)

    def _work_out(self, header: Header) -> Binding:
        given = header.inputs
        # Each stand-in's one size is its position.
        stand_ins = [Tensor(name=each.name, shape=[at]) for at, each in enumerate(given)]
        specs = expected_inputs(self.inputs, [each.name for each in given])
        order = tuple(each.shape[0] for each in match_inputs(specs, stand_ins))
        for spec, at in zip(specs, order, strict=True):
            if spec.dtype and spec.dtype != given[at].dtype:
                raise InvalidArgumentError(
                    f"input {spec.name!r} must be {datatype_name(spec.dtype)}, not "
                    f"{datatype_name(given[at].dtype)}"
                )
            check_shape(spec, given[at].shape)
        for name, _ in header.outputs if self.outputs else ():
            choose(self._all_outputs, name, "output")
        first = {each.shape[0] if each.shape else 0 for each in given}
        may_join = self._independent or len(specs) == self._required
        return Binding(
            header,
            order,
            list(map(_size, given)),
            rows=first.pop() if len(first) == 1 and may_join else 0,
            kind=tuple(
                (spec.name, given[at].dtype, given[at].shape[1:])
                for spec, at in zip(specs, order, strict=True)
            ),
        )


def _size(given: Input) -> int | None:
    """Also None for strings, whose length the header does not give."""
    count = tensors.element_count(given.shape)
    if given.shared:
        _check_length(given, given.shared.size)
    if given.shared or given.dtype == DATA_TYPE_STRING:
        return None
    return count * tensors.numpy_dtype(given.dtype).itemsize


def _check_length(given: Input, length: int) -> None:
    try:
        tensors.check_length(given.dtype, given.shape, length)
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"input {given.name!r}: {error.message}") from None
