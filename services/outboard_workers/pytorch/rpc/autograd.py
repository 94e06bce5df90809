"""AutogradService."""

from typing import Any

import torch

from outboard.errors import ExecutionError, InvalidArgumentError, NotFiniteError
from outboard.pytorch.v1 import autograd_pb2 as pb
from outboard_workers.core.runtime.context import Context
from outboard_workers.core.runtime.handles import LeaseObject
from outboard_workers.core.runtime.operations import failing_as, operation
from outboard_workers.pytorch.base.arrays import to_numpy
from outboard_workers.pytorch.base.devices import find_device
from outboard_workers.pytorch.base.tensors import (
    TorchTensor,
    gradient_for,
    is_finite,
    keep,
    keep_outputs,
    operand,
    target_operand,
)
from outboard_workers.pytorch.dispatch import call_op
from outboard_workers.pytorch.dispatch.mode_stack import STACK
from outboard_workers.pytorch.model.model import Model
from outboard_workers.pytorch.training.losses import Objective

_PLAIN_FIELDS = {bool: "boolean", int: "integer", float: "real"}


@operation
def place(request: pb.PlaceTensorRequest, context: Context) -> pb.PlaceTensorResponse:
    source, device = operand(request.tensor, context, "the tensor"), find_device(request.device)
    context.handles.make_room(source.numel() * source.itemsize)
    with failing_as(InvalidArgumentError, "PyTorch cannot place this tensor"):
        placed = source.detach().to(device, copy=True).requires_grad_(request.requires_grad)
    return pb.PlaceTensorResponse(tensor=keep(placed, context))


@operation
def forward(request: pb.ForwardRequest, context: Context) -> pb.ForwardResponse:
    STACK.refuse_dry_run()
    model = context.handles.get(request.model, Model)
    inputs = model.bind(request.inputs, context)
    with failing_as(ExecutionError, "the model failed"), model.transaction(learning=True):
        with model.autocast():
            outputs = model.run(inputs, learning=True)
        model.check_statistics(learning=True)
        return pb.ForwardResponse(outputs=keep_outputs(outputs, context))


@operation
def compute_loss(request: pb.ComputeLossRequest, context: Context) -> pb.ComputeLossResponse:
    STACK.refuse_dry_run()
    prediction = operand(request.prediction, context, "the prediction")
    target = target_operand(request.target, context).to(prediction.device)
    with failing_as(ExecutionError, "the loss failed"):
        loss = Objective(request.loss, context, prediction.device).of(prediction, target)
    return pb.ComputeLossResponse(loss=keep(loss, context))


@operation
def backward(request: pb.BackwardRequest, context: Context) -> pb.BackwardResponse:
    STACK.refuse_dry_run()
    tensors = [context.handles.get(handle, TorchTensor).tensor for handle in request.tensors]
    if not tensors or len(request.gradients) not in (0, len(tensors)):
        raise InvalidArgumentError("give some tensors, and a gradient for each or for none")
    gradients = [
        gradient_for(tensor, message, context, f"gradient {position}")
        for position, (tensor, message) in enumerate(zip(tensors, request.gradients, strict=False))
    ]
    for tensor in () if gradients else tensors:
        if tensor.numel() == 1 and not is_finite(tensor):
            loss = tensor.to_dense().item()
            raise NotFiniteError(f"the loss is {loss}, so no gradient was changed")
    with failing_as(ExecutionError, "the backward pass failed"), STACK.active("backward"):
        torch.autograd.backward(tensors, gradients or None, retain_graph=request.retain_graph)
    return pb.BackwardResponse()


@operation
def get_gradients(request: pb.GetGradientsRequest, context: Context) -> pb.GetGradientsResponse:
    owner = context.handles.get(request.owner, LeaseObject)
    if isinstance(owner, Model):
        leaves = owner.parameters
    elif isinstance(owner, TorchTensor) and owner.tensor.is_leaf:
        leaves = {"": owner.tensor}
    else:
        raise InvalidArgumentError("only models, and tensors with no history, keep gradients")
    found = ((name, to_numpy(leaf.grad)) for name, leaf in leaves.items() if leaf.grad is not None)
    return pb.GetGradientsResponse(gradients=context.results(found))


@operation
def list_ops(request: pb.ListOpsRequest, context: Context) -> pb.ListOpsResponse:
    response = pb.ListOpsResponse()
    for name, operator in call_op.matching(request.pattern):
        schema = call_op.schema(operator)
        described = response.ops.add(name=name, schema=str(schema))
        for each in schema.arguments:
            described.arguments.add(
                name=each.name,
                type=str(each.real_type),
                has_default=each.has_default_value(),
                keyword_only=each.kwarg_only,
            )
    return response


@operation
def call_operator(request: pb.CallOpRequest, context: Context) -> pb.CallOpResponse:
    STACK.refuse_dry_run()
    values = _Values(context)
    operator, args, kwargs = call_op.select(
        request.name,
        [values.read(value) for value in request.args],
        {name: values.read(value) for name, value in request.kwargs.items()},
    )
    with failing_as(ExecutionError, f"{operator} failed"), STACK.active("op"):
        result = operator(*args, **kwargs)
    count = len(call_op.schema(operator).returns)
    results = [result] if count == 1 else result or []
    return pb.CallOpResponse(results=[values.write(each) for each in results])


class _Values:
    """Converts an operator's arguments and results, and notices results that alias an argument."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._given: list[TorchTensor] = []

    def read(self, value: pb.Value) -> Any:
        kind = value.WhichOneof("kind")
        if kind == "tensor":
            tensor = operand(value.tensor, self._context, "an argument")
            if value.tensor.HasField("handle"):
                self._given.append(self._context.handles.get(value.tensor.handle, TorchTensor))
            return tensor
        if kind == "list":
            return [self.read(item) for item in value.list.values]
        if kind == "complex":
            return complex(value.complex.real, value.complex.imag)
        return getattr(value, kind) if kind else None

    def write(self, result: Any) -> pb.Value:
        if isinstance(result, torch.Tensor):
            call_op.check_result(result)
            return pb.Value(tensor=self._context.resident(self._hold(result)))
        if isinstance(result, list | tuple):
            return pb.Value(list=pb.ValueList(values=map(self.write, result)))
        if field := _PLAIN_FIELDS.get(type(result)):
            return pb.Value(**{field: result})
        if isinstance(result, complex):
            return pb.Value(complex=pb.Complex(real=result.real, imag=result.imag))
        return pb.Value() if result is None else pb.Value(text=str(result).removeprefix("torch."))

    def _hold(self, tensor: torch.Tensor) -> TorchTensor:
        for given in self._given:
            if given.tensor is tensor:
                return given
        held = TorchTensor(tensor)
        for given in self._given:
            if _address(given.tensor) and _address(given.tensor) == _address(held.tensor):
                return held.sharing(given)
        return held


def _address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else 0
