"""Settles a new model's signature, and runs it on zeros so that no request is its first."""

import logging
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from outboard.errors import ExecutionError, InvalidArgumentError, InvalidModelError, OutboardError
from outboard.v1.publish_pb2 import ModelSettings, PublishResponse
from outboard.v1.tensor_pb2 import DATA_TYPE_STRING, TensorSpec
from outboard.wire import tensors
from outboard.wire.datatypes import datatype_name
from outboard.wire.tensors import Array
from outboard_workers.core.common.inputs import check_shape, choose
from outboard_workers.core.runtime.operations import failing_as
from outboard_workers.core.runtime.sample_inputs import candidate_shapes, total_elements
from outboard_workers.core.runtime.servable import Servable

log = logging.getLogger(__name__)

# Some runtimes record a first run, and optimize during the second.
_RUNS = 3


def warm(model: Servable, settings: ModelSettings, is_warm: bool = False) -> PublishResponse:
    """The model's inputs and outputs."""
    inputs = refined(model.inputs, settings)
    required = [spec for spec in inputs if not spec.optional]
    results = () if is_warm else _first_results(model, required, settings)
    signature = PublishResponse(inputs=inputs, outputs=model.outputs)
    for spec, result in zip(signature.outputs, results, strict=False):
        spec.dtype = spec.dtype or tensors.dtype_code(result.dtype)
        if spec.unknown_rank:
            spec.unknown_rank, spec.shape[:] = False, [-1] * result.ndim
    for spec in (*signature.inputs, *signature.outputs):
        if spec.dtype:
            with failing_as(InvalidModelError, f"{spec.name!r} cannot be served"):
                datatype_name(spec.dtype)
        if (
            settings.max_batch_size
            and spec.shape[:1] != [-1]
            and not spec.optional
            and not (spec.unknown_rank and spec in signature.outputs)
        ):
            raise InvalidModelError(
                f"requests cannot be batched, because the first axis of {spec.name!r} is fixed; "
                "save the model with a dynamic batch axis, or leave out max_batch_size"
            )
    return signature


def refined(declared: Sequence[TensorSpec], settings: ModelSettings) -> list[TensorSpec]:
    specs = {spec.name: TensorSpec.FromString(spec.SerializeToString()) for spec in declared}
    for name, given in settings.inputs.items():
        spec = choose(specs, name, "input")
        if given.dtype and spec.dtype not in (0, dtype := tensors.dtype_named(given.dtype)):
            raise InvalidArgumentError(
                f"input {name!r} is {tensors.dtype_name(spec.dtype)} in the file"
            )
        if given.dtype:
            spec.dtype = dtype
        if given.shape:
            tensors.element_count([1 if size == -1 else size for size in given.shape])
            check_shape(spec, given.shape)
            spec.unknown_rank, spec.shape[:] = False, given.shape
        if given.warm_up_shape:
            check_shape(spec, given.warm_up_shape)
    return list(specs.values())


def _first_results(
    model: Servable, inputs: Sequence[TensorSpec], settings: ModelSettings
) -> Sequence[Array]:
    """Empty if no input could be guessed. Only shapes that the operator gave must work."""
    chosen = {name: s.warm_up_shape for name, s in settings.inputs.items() if s.warm_up_shape}
    if not all(spec.dtype and (spec.name in chosen or not spec.unknown_rank) for spec in inputs):
        log.warning("a model is not warmed, as its file has no types or shapes; give its inputs")
        return []
    specs = [TensorSpec(shape=chosen.get(spec.name, spec.shape)) for spec in inputs]
    for shapes in sorted(candidate_shapes(specs), key=total_elements):  # The cheapest will do.
        try:
            with failing_as(ExecutionError, "the model failed"):
                for _ in range(_RUNS):
                    results = model.infer(list(map(_zeros, inputs, shapes)))
        except OutboardError as error:
            failure = error.message
        else:
            if settings.max_batch_size and all(shapes):
                with suppress(Exception):  # Its first axis may have a lower limit.
                    full = [(settings.max_batch_size, *shape[1:]) for shape in shapes]
                    model.infer(list(map(_zeros, inputs, full)))
            return results
    if chosen:
        raise InvalidModelError(f"warming up on zeros of warm_up_shape: {failure}")
    log.warning("a model is not warmed, as it failed on zeros; give a warm_up_shape: %s", failure)
    return []


def _zeros(spec: TensorSpec, shape: tuple[int, ...]) -> Array:
    if spec.dtype == DATA_TYPE_STRING:
        return np.full(shape, b"", object)
    return np.zeros(shape, tensors.numpy_dtype(spec.dtype))
