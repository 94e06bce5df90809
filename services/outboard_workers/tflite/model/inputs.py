"""A request's tensors as a model's inputs."""

from collections.abc import Sequence

from outboard.v1.tensor_pb2 import DATA_TYPE_FLOAT32, Tensor, TensorSpec
from outboard.wire.tensors import Array
from outboard_workers.core.runtime.context import Context
from outboard_workers.litert.base import quantization
from outboard_workers.tflite.model.model import Interface


def bind(
    interface: Interface,
    given: Sequence[Tensor],
    context: Context,
    resize: bool = False,
    quantize: bool = False,
) -> list[Array]:
    real = [quantize and quantization.is_quantized(info) for info in interface.inputs]
    specs = [
        TensorSpec(
            name=info.spec.name,
            dtype=DATA_TYPE_FLOAT32 if is_real else info.spec.dtype,
            shape=info.spec.shape,
            unknown_rank=resize or info.spec.unknown_rank,
        )
        for info, is_real in zip(interface.inputs, real, strict=True)
    ]
    arrays = context.bind_inputs(specs, given, interface.aliases)
    return [
        quantization.quantize(array, info) if is_real else array
        for array, info, is_real in zip(arrays, interface.inputs, real, strict=True)
    ]
