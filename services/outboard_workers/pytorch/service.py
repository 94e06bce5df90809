"""PyTorchService."""

import importlib
from collections.abc import Sequence

import torch

from outboard.errors import ExecutionError, InvalidModelError
from outboard.pytorch.v1 import pytorch_pb2 as pb
from outboard.v1.tensor_pb2 import Tensor
from outboard_workers.core.runtime.context import Context, Runtime
from outboard_workers.core.runtime.inputs import bind_inputs
from outboard_workers.core.runtime.operations import failing_as, operation
from outboard_workers.pytorch.arrays import spec_of, to_numpy, to_torch
from outboard_workers.pytorch.exported import Exported, load_program
from outboard_workers.pytorch.training import Model, Optimizer, check_rate

# Loading a model or making an optimizer imports these, which would cost each lease seconds.
for lazily_imported in (
    "torch._dynamo",
    "torch.export._trace",
    "torch.export._unlift",
    "torch.export.pt2_archive._package",
    "sympy.tensor.tensor",
):
    importlib.import_module(lazily_imported)

RUNTIME = Runtime("torch", torch.__version__, start=torch.seed)


@operation
def load_model(request: pb.LoadModelRequest, context: Context) -> pb.LoadModelResponse:
    with failing_as(InvalidModelError, "PyTorch cannot use this model"):
        graph = Exported(load_program(context.file(request.file)))
    return pb.LoadModelResponse(
        model=context.handles.add(Model(graph)),
        inputs=graph.inputs,
        outputs=graph.outputs,
        parameters=[spec_of(name, value) for name, value in graph.module.named_parameters()],
    )


@operation
def run_model(request: pb.RunModelRequest, context: Context) -> pb.RunModelResponse:
    model = context.handles.get(request.model, Model)
    inputs = _inputs(model, request.inputs, context)
    with failing_as(ExecutionError, "the model failed"), torch.no_grad():
        outputs = model.graph(inputs)
    arrays = ((name, to_numpy(tensor)) for name, tensor in outputs.items())
    return pb.RunModelResponse(outputs=context.results(arrays, request.keep_outputs))


@operation
def get_state_dict(request: pb.GetStateDictRequest, context: Context) -> pb.GetStateDictResponse:
    state = context.handles.get(request.model, Model).graph.module.state_dict()
    arrays = ((name, to_numpy(tensor)) for name, tensor in state.items())
    return pb.GetStateDictResponse(tensors=context.results(arrays))


@operation
def create_optimizer(
    request: pb.CreateOptimizerRequest, context: Context
) -> pb.CreateOptimizerResponse:
    optimizer = Optimizer(context.handles.get(request.model, Model), request.options)
    return pb.CreateOptimizerResponse(optimizer=context.handles.add(optimizer))


@operation
def train_step(request: pb.TrainStepRequest, context: Context) -> pb.TrainStepResponse:
    optimizer = context.handles.get(request.optimizer, Optimizer)
    inputs = _inputs(optimizer.model, request.inputs, context)
    target = to_torch(context.array(request.target, what="the target"))
    loss = optimizer.train_step(inputs, target, request.loss.name)
    context.handles.remeasure(optimizer)
    return pb.TrainStepResponse(loss=loss)


@operation
def get_lr(request: pb.GetLearningRateRequest, context: Context) -> pb.GetLearningRateResponse:
    optimizer = context.handles.get(request.optimizer, Optimizer)
    return pb.GetLearningRateResponse(lr=optimizer.native.param_groups[0]["lr"])


@operation
def set_lr(request: pb.SetLearningRateRequest, context: Context) -> pb.SetLearningRateResponse:
    check_rate("lr", request.lr)
    context.handles.get(request.optimizer, Optimizer).native.param_groups[0]["lr"] = request.lr
    return pb.SetLearningRateResponse()


def _inputs(model: Model, given: Sequence[Tensor], context: Context) -> list[torch.Tensor]:
    return [to_torch(array) for array in bind_inputs(model.graph.inputs, given, context)]
