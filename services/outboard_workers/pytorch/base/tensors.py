"""Resident tensors that are torch tensors, so that they have a device and a history."""

from collections.abc import Mapping, Sequence

import torch

from outboard.errors import InvalidArgumentError, NotFiniteError
from outboard.v1.tensor_pb2 import DATA_TYPE_UNSPECIFIED, Tensor
from outboard.wire.tensors import Array, DataTypeCode, dtype_code
from outboard_workers.core.common.casting import convert
from outboard_workers.core.runtime.context import Context
from outboard_workers.core.runtime.objects import ResidentTensor
from outboard_workers.pytorch.base import private_api
from outboard_workers.pytorch.base.arrays import DTYPES, code_of, to_numpy, to_torch


class TorchTensor(ResidentTensor):
    def __init__(self, tensor: torch.Tensor) -> None:
        code_of(tensor.dtype)  # Refuses a type that cannot be sent.
        self.tensor = tensor.resolve_conj().resolve_neg()

    @property
    def dtype(self) -> DataTypeCode:
        return code_of(self.tensor.dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape)

    def read(self) -> Array:
        return to_numpy(self.tensor)

    def write(self, source: Array) -> None:
        if self.tensor.layout != torch.strided:
            raise InvalidArgumentError("a sparse tensor cannot be overwritten; call to_dense first")
        if self.tensor.is_cpu:
            self.read()[...] = source  # NumPy, unlike torch, allows the two to overlap.
            # So that a backward pass that needs the old values fails, and does not use the new.
            torch.autograd.graph.increment_version(self.tensor)
        else:
            self.tensor.detach().copy_(to_torch(source))

    def view(self, position: int, limit: int, shape: tuple[int, ...]) -> ResidentTensor:
        if self.tensor.layout != torch.strided or not self.tensor.is_contiguous():
            raise InvalidArgumentError("only a contiguous tensor has views; copy this one first")
        return TorchTensor(self.tensor.detach().view(-1)[position:limit].view(shape)).sharing(self)

    def nbytes(self) -> int:
        if self.parents:
            return 0
        if self.tensor.layout != torch.strided:
            return self.tensor.numel() * self.tensor.itemsize
        return self.tensor.untyped_storage().nbytes()


def hold(array: Array) -> ResidentTensor:
    if dtype_code(array.dtype) in DTYPES:
        return TorchTensor(to_torch(array))
    return ResidentTensor(array)


def operand(
    message: Tensor,
    context: Context,
    what: str,
    dtype: DataTypeCode = DATA_TYPE_UNSPECIFIED,
    float_type: torch.dtype = torch.float32,
) -> torch.Tensor:
    """A request's tensor. A resident one is the tensor itself, history and all.

    With no ``dtype``, floats that the caller left untyped become ``float_type``.
    """
    if message.HasField("handle"):
        held = context.handles.get(message.handle, ResidentTensor)
        if isinstance(held, TorchTensor) and dtype in (DATA_TYPE_UNSPECIFIED, held.dtype):
            return held.tensor
    tensor = to_torch(context.array(message, dtype, what))
    untyped = not dtype and (message.convert or not message.dtype)
    return with_float_type(tensor, float_type, what) if untyped else tensor


def target_operand(message: Tensor, context: Context) -> torch.Tensor:
    """Untyped numbers stay exact, since only the loss knows if they are labels or quantities."""
    return operand(message, context, "the target", float_type=torch.float64)


def with_float_type(tensor: torch.Tensor, float_type: torch.dtype, what: str) -> torch.Tensor:
    """Refuses a number that the type cannot hold. Integers stay as they are."""
    if not tensor.is_floating_point() or tensor.dtype == float_type:
        return tensor
    return to_torch(convert(to_numpy(tensor), code_of(float_type), what))


def keep(tensor: torch.Tensor, context: Context, name: str = "") -> Tensor:
    return context.resident(TorchTensor(tensor), name)


def keep_outputs(outputs: Mapping[str, torch.Tensor | Array], context: Context) -> list[Tensor]:
    """Copies, because an output may be a view of an input or a weight."""
    return [
        keep(value.clone(), context, name)
        if isinstance(value, torch.Tensor)
        else context.result(value, name, keep=True)
        for name, value in outputs.items()
    ]


def copies_of(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Of buffers on one device. A ResNet-50 has 159 buffers to copy each step."""
    if not tensors or tensors[0].is_cpu:
        return [each.clone() for each in tensors]
    copies = [torch.empty_like(each) for each in tensors]
    with torch.no_grad():
        private_api.copy_all(copies, tensors)
    return copies


def is_finite(tensor: torch.Tensor) -> bool:
    dense = tensor.detach().to_dense()
    # PyTorch has no such test for most of its 8-bit floats.
    return bool((dense.float() if dense.itemsize == 1 else dense).isfinite().all())


def gradient_for(
    tensor: torch.Tensor, message: Tensor, context: Context, what: str
) -> torch.Tensor:
    """A gradient that the client computed, checked against its tensor."""
    gradient = operand(message, context, what, code_of(tensor.dtype)).detach()
    if gradient.shape != tensor.shape:
        raise InvalidArgumentError(
            f"{what} has shape {list(gradient.shape)}, and its tensor {list(tensor.shape)}"
        )
    if not is_finite(gradient):
        raise NotFiniteError(f"{what} holds a NaN or an infinity, so nothing was changed")
    return gradient.to(tensor.device, copy=True)  # Clipping would write to a resident one.
