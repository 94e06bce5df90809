"""TrainingService."""

from collections.abc import Iterator, Mapping
from contextlib import closing

import torch

from outboard.errors import InvalidArgumentError, SequenceExpiredError
from outboard.pytorch.v1 import training_pb2 as pb
from outboard_workers.core.common.inputs import choose
from outboard_workers.core.runtime.context import Context
from outboard_workers.core.runtime.operations import operation, progress_operation
from outboard_workers.pytorch.base.tensors import TorchTensor, gradient_for
from outboard_workers.pytorch.dispatch.mode_stack import STACK
from outboard_workers.pytorch.model.model import Model
from outboard_workers.pytorch.training import checkpoint, optimizer_options
from outboard_workers.pytorch.training.datasets import Batch, DataSet
from outboard_workers.pytorch.training.evaluation import Evaluation
from outboard_workers.pytorch.training.fit import Fit
from outboard_workers.pytorch.training.losses import Objective
from outboard_workers.pytorch.training.optimizer import Optimizer
from outboard_workers.pytorch.training.preflight import objective_for
from outboard_workers.pytorch.training.step import dry_step, train_step

REMEMBERED_BATCHES = 64
REMEMBERED_STREAMS = 64


@operation
def create(request: pb.CreateOptimizerRequest, context: Context) -> pb.CreateOptimizerResponse:
    if request.tensors and not request.HasField("model"):
        optimizer = _over_tensors(request, context)
    elif request.tensors:
        raise InvalidArgumentError("an optimizer trains a model or tensors, not both")
    else:
        model = context.handles.get(request.model, Model)
        trainable = {name: value for name, value in model.parameters.items() if value.requires_grad}
        optimizer = Optimizer([model], trainable, request)
        model.remember_guards()
    return pb.CreateOptimizerResponse(optimizer=context.handles.add(optimizer))


def _over_tensors(request: pb.CreateOptimizerRequest, context: Context) -> Optimizer:
    held = {
        message.name or str(position): context.handles.get(message.handle, TorchTensor)
        for position, message in enumerate(request.tensors)
    }
    if len(set(held.values())) < len(request.tensors):
        raise InvalidArgumentError("a tensor or a name is given twice")
    named = {name: each.tensor for name, each in held.items()}
    for name, tensor in named.items():
        if not (tensor.is_leaf and (tensor.is_floating_point() or tensor.is_complex())):
            raise InvalidArgumentError(f"tensor {name!r} must hold floats, and have no history")
        if tensor.layout != torch.strided:
            raise InvalidArgumentError(f"tensor {name!r} is sparse; call to_dense first")
    optimizer = Optimizer(list(held.values()), named, request)
    for tensor in optimizer.parameters.values():
        tensor.requires_grad_()
    return optimizer


@operation
def get_state(
    request: pb.GetOptimizerStateRequest, context: Context
) -> pb.GetOptimizerStateResponse:
    optimizer = context.handles.get(request.optimizer, Optimizer)
    state = pb.GetOptimizerStateResponse(
        steps=optimizer.steps, batches=optimizer.batches, epochs=optimizer.epochs
    )
    if scale := optimizer.loss_scale:
        state.loss_scale, state.skipped_steps = scale.value, scale.skipped
    for names, group in zip(optimizer.groups, optimizer.native.param_groups, strict=True):
        message = optimizer_options.to_message(optimizer.kind, group)
        state.groups.add(parameters=names, options=message, lr=group["lr"])
    return state


@operation
def assign(request: pb.AssignOptionsRequest, context: Context) -> pb.AssignOptionsResponse:
    optimizer = context.handles.get(request.optimizer, Optimizer)
    optimizer.assign(request.group, request.options)
    context.handles.remeasure(optimizer)
    return pb.AssignOptionsResponse()


@operation
def set_lr(request: pb.SetLearningRateRequest, context: Context) -> pb.SetLearningRateResponse:
    optimizer = context.handles.get(request.optimizer, Optimizer)
    optimizer_options.check_number("lr", request.lr)
    for number in [request.group] if request.HasField("group") else range(len(optimizer.groups)):
        optimizer.group(number)["lr"] = request.lr
    return pb.SetLearningRateResponse()


@operation
def train_batch(request: pb.TrainStepRequest, context: Context) -> pb.TrainStepResponse:
    optimizer = context.handles.get(request.optimizer, Optimizer)
    model = optimizer.model
    target = (
        model.take(request.target, context, "the target") if request.HasField("target") else None
    )
    batch = Batch(model.bind(request.inputs, context), target)
    if target is not None and not request.loss.name:
        request.loss.name = model.default_loss
    step = dry_step if STACK.fake else train_step
    objective = Objective(request.loss, context, model.device)
    objective.refuse_second_softmax(model)
    return step(optimizer, batch, objective)


@operation
def train_stream(request: pb.TrainStreamRequest, context: Context) -> pb.TrainStreamResponse:
    if not request.stream_id:
        return pb.TrainStreamResponse(step=train_batch(request.step, context))
    streams = context.handles.get(request.step.optimizer, Optimizer).streams
    # Taken out and put back, so that the first is the one that has been idle longest.
    replies = streams[request.stream_id] = streams.pop(request.stream_id, {})
    if len(streams) > REMEMBERED_STREAMS:
        del streams[next(iter(streams))]
    if request.index not in replies:
        if request.index != (expected := next(reversed(replies), -1) + 1):
            raise SequenceExpiredError(
                f"batch {request.index} was not applied, because the stream's next is {expected}"
            )
        replies[request.index] = train_batch(request.step, context)
        replies.pop(request.index - REMEMBERED_BATCHES, None)
    return pb.TrainStreamResponse(step=replies[request.index])


@progress_operation
def fit(request: pb.FitRequest, context: Context) -> Iterator[pb.FitResponse]:
    with closing(_prepare_fit(request, context)) as run:
        yield from iter(run.advance, None)


@operation
def start_fit(request: pb.StartFitRequest, context: Context) -> pb.StartFitResponse:
    return pb.StartFitResponse(fit=context.handles.add(_prepare_fit(request.fit, context)))


@operation
def continue_fit(request: pb.ContinueFitRequest, context: Context) -> pb.ContinueFitResponse:
    STACK.refuse_dry_run()
    return pb.ContinueFitResponse(progress=context.handles.get(request.fit, Fit).advance())


def _prepare_fit(request: pb.FitRequest, context: Context) -> Fit:
    STACK.refuse_dry_run()
    return Fit(context.handles.get(request.optimizer, Optimizer), request, context)


@operation
def evaluate_model(request: pb.EvaluateRequest, context: Context) -> pb.EvaluateResponse:
    STACK.refuse_dry_run()
    model = context.handles.get(request.model, Model)
    data = DataSet(model, request.data, request.loss, request.batch_size, context)
    objective = objective_for(model, data, request.loss, context, learning=False)
    return pb.EvaluateResponse(metrics=Evaluation(model, data, objective).run(context).metrics)


@operation
def update(request: pb.StepRequest, context: Context) -> pb.StepResponse:
    STACK.refuse_dry_run()
    optimizer = context.handles.get(request.optimizer, Optimizer)
    earlier = {parameter: parameter.grad for parameter in optimizer.parameters.values()}
    try:
        if request.gradients:
            _set_gradients(dict.fromkeys(earlier) | _pushed(optimizer, request, context))
        norm = optimizer.update()
    except BaseException:
        _set_gradients(earlier)
        raise
    return pb.StepResponse(steps=optimizer.steps, grad_norm=norm)


def _pushed(
    optimizer: Optimizer, request: pb.StepRequest, context: Context
) -> dict[torch.Tensor, torch.Tensor]:
    names, gradients = list(optimizer.parameters), {}
    if not all(each.name for each in request.gradients) and len(request.gradients) != len(names):
        raise InvalidArgumentError(f"gradients with no names must be one for each of {len(names)}")
    for position, message in enumerate(request.gradients):
        name = message.name or names[position]
        parameter = choose(optimizer.parameters, name, "parameter")
        gradient = gradient_for(parameter, message, context, f"the gradient of {name!r}")
        # For SparseAdam, a row of zeros is a row that was not used.
        gradients[parameter] = (
            gradient.to_sparse(1) if optimizer.kind == "sparse_adam" else gradient
        )
    return gradients


def _set_gradients(gradients: Mapping[torch.Tensor, torch.Tensor | None]) -> None:
    for parameter, gradient in gradients.items():
        parameter.grad = gradient


@operation
def zero_grad(request: pb.ZeroGradRequest, context: Context) -> pb.ZeroGradResponse:
    context.handles.get(request.optimizer, Optimizer).zero_grad()
    return pb.ZeroGradResponse()


@operation
def step_scheduler(request: pb.StepSchedulerRequest, context: Context) -> pb.StepSchedulerResponse:
    schedule = context.handles.get(request.optimizer, Optimizer).schedule
    if not schedule:
        raise InvalidArgumentError("this optimizer was made without a scheduler")
    schedule.step(request.metric if request.HasField("metric") else None)
    return pb.StepSchedulerResponse()


@operation
def save(request: pb.SaveCheckpointRequest, context: Context) -> pb.SaveCheckpointResponse:
    stored = checkpoint.save(context.handles.get(request.optimizer, Optimizer))
    return pb.SaveCheckpointResponse(file=context.file_result(stored))


@operation
def load(request: pb.LoadCheckpointRequest, context: Context) -> pb.LoadCheckpointResponse:
    optimizer = context.handles.get(request.optimizer, Optimizer)
    checkpoint.restore(
        optimizer, context.file(request.file, "the checkpoint"), request.keep_options
    )
    context.handles.remeasure(optimizer)
    return pb.LoadCheckpointResponse()
