"""PyTorchService."""

from collections.abc import Sequence

import torch

from outboard.errors import ExecutionError, InvalidArgumentError, UnsupportedError
from outboard.pytorch.v1 import pytorch_pb2 as pb
from outboard.v1.tensor_pb2 import DATA_TYPE_UNSPECIFIED, Tensor
from outboard.v1.verification_pb2 import VerifyOptions
from outboard.wire.tensors import Array
from outboard_workers.core.common.inputs import listing
from outboard_workers.core.runtime.context import Context
from outboard_workers.core.runtime.objects import StoredFile
from outboard_workers.core.runtime.operations import failing_as, operation
from outboard_workers.core.runtime.verification import Verifier
from outboard_workers.pytorch import loader
from outboard_workers.pytorch.base.arrays import code_of, to_numpy
from outboard_workers.pytorch.base.devices import GPUS, find_device
from outboard_workers.pytorch.base.tensors import keep_outputs, operand
from outboard_workers.pytorch.dispatch.mode_stack import STACK
from outboard_workers.pytorch.model import sequential, weights
from outboard_workers.pytorch.model.model import Model
from outboard_workers.pytorch.tasks.model import TaskModel
from outboard_workers.pytorch.training import checkpoint


@operation
def load_model(request: pb.LoadModelRequest, context: Context) -> pb.LoadModelResponse:
    model, response = loader.load(context.file(request.file), request, context)
    response.info.CopyFrom(_register(model, context))
    return response


@operation
def build_model(request: pb.BuildModelRequest, context: Context) -> pb.BuildModelResponse:
    device = find_device(request.options.device)
    graph = sequential.build(request.input_shape, request.layers, device, context.handles.make_room)
    model = Model({True: graph, False: graph}, device, request.options)
    return pb.BuildModelResponse(info=_register(model, context))


def _register(model: Model, context: Context) -> pb.ModelInfo:
    info = model.describe()
    info.model.CopyFrom(context.handles.add(model))
    return info


@operation
def set_mode(request: pb.SetModelModeRequest, context: Context) -> pb.SetModelModeResponse:
    context.handles.get(request.model, Model).set_mode(request.mode)
    return pb.SetModelModeResponse()


@operation
def freeze(request: pb.FreezeParametersRequest, context: Context) -> pb.FreezeParametersResponse:
    model = context.handles.get(request.model, Model)
    model.freeze(request.patterns, request.unfreeze)
    trainable = [name for name, value in model.parameters.items() if value.requires_grad]
    return pb.FreezeParametersResponse(trainable=trainable)


@operation
def run_model(request: pb.RunModelRequest, context: Context) -> pb.RunModelResponse:
    model = context.handles.get(request.model, Model)
    inputs = model.bind(request.inputs, context)
    with failing_as(ExecutionError, "the model failed"), torch.no_grad(), model.autocast():
        if STACK.fake:
            if request.keep_outputs:
                raise InvalidArgumentError("a dry run has no outputs to keep")
            fakes = model.dry_run(False, lambda: model(inputs, learning=False))
            return pb.RunModelResponse(
                outputs=[
                    Tensor(name=name, dtype=code_of(fake.dtype), shape=fake.shape, shape_only=True)
                    for name, fake in fakes.items()
                ]
            )
        with model.transaction(learning=False):
            outputs = model.run(inputs, learning=False)
            model.check_statistics(learning=False)
    if request.keep_outputs:
        with torch.no_grad():
            return pb.RunModelResponse(outputs=keep_outputs(outputs, context))
    return pb.RunModelResponse(
        outputs=context.results((n, to_numpy(v)) for n, v in outputs.items())
    )


@operation
def get_state_dict(request: pb.GetStateDictRequest, context: Context) -> pb.GetStateDictResponse:
    state = context.handles.get(request.model, Model).module.state_dict()
    return pb.GetStateDictResponse(
        tensors=context.results((n, to_numpy(v)) for n, v in state.items())
    )


@operation
def export_weights(request: pb.ExportWeightsRequest, context: Context) -> pb.ExportWeightsResponse:
    state = context.handles.get(request.model, Model).module.state_dict()
    return pb.ExportWeightsResponse(file=context.file_result(weights.write(state, {})))


@operation
def save_model(request: pb.SaveModelRequest, context: Context) -> pb.SaveModelResponse:
    model = context.handles.get(request.model, Model)
    formats = model.formats()
    if (wanted := request.format or formats[0]) not in formats:
        raise UnsupportedError(
            f"this model cannot be saved as {wanted!r}; its formats are {listing(formats)}"
        )
    if wanted == "safetensors":
        stored = weights.write(model.module.state_dict(), {})
    elif wanted == "onnx" and formats[0] != "onnx":
        return pb.SaveModelResponse(file=_to_onnx(model, VerifyOptions(), context).file)
    else:
        with failing_as(UnsupportedError, "PyTorch cannot save this model"):
            model.save((stored := StoredFile()).path, as_bundle=wanted == "bundle")
    return pb.SaveModelResponse(file=context.file_result(stored))


@operation
def export_to_onnx(request: pb.ExportToOnnxRequest, context: Context) -> pb.ExportToOnnxResponse:
    return _to_onnx(context.handles.get(request.model, Model), request.verify, context)


def _to_onnx(model: Model, verify: VerifyOptions, context: Context) -> pb.ExportToOnnxResponse:
    from outboard_workers.pytorch.onnx import exporter

    if isinstance(model, TaskModel):
        raise UnsupportedError(
            "an ONNX file cannot hold a task model's preprocessing; save it as a bundle, or "
            "publish it with the engine 'auto'"
        )
    if not model.eval_graph:
        raise UnsupportedError(
            "the model has train mode built in, and an ONNX file is for inference; export the "
            "module in eval mode or with 'outboard export', and load these weights into that"
        )
    inputs = model.inputs_for(verify.samples[0].inputs if verify.samples else ())

    def bind(given: Sequence[Tensor]) -> dict[str, Array]:
        """As a run would, which gives TorchScript's untyped floats the model's type."""
        return {name: to_numpy(value) for name, value in model.bind(given, context).items()}

    if verify.samples:
        STACK.refuse_dry_run()
    verifier, stored = Verifier(verify, inputs, context, bind=bind), StoredFile()
    # The export runs the model.
    with model.transaction(learning=False, commit=False), GPUS.full_precision():
        verification = exporter.export(model.eval_graph, model.device, verifier, stored.path)
    return pb.ExportToOnnxResponse(file=context.file_result(stored), verification=verification)


@operation
def import_weights(request: pb.ImportWeightsRequest, context: Context) -> pb.ImportWeightsResponse:
    targets = context.handles.get(request.model, Model).module.state_dict(keep_vars=True)
    given = {}
    for each in request.tensors:
        # Untyped numbers take their weight's type.
        dtype = code_of(targets[each.name].dtype) if each.convert and each.name in targets else None
        given[each.name] = operand(each, context, repr(each.name), dtype or DATA_TYPE_UNSPECIFIED)
    if request.HasField("file"):
        given |= checkpoint.weights_in(*weights.read(context.file(request.file)))
    missing, unexpected = weights.compare(targets, given, request.partial)
    weights.overwrite(targets, given)
    return pb.ImportWeightsResponse(missing=missing, unexpected=unexpected)


@operation
def seed(request: pb.SeedRequest, context: Context) -> pb.SeedResponse:
    torch.manual_seed(request.seed)
    return pb.SeedResponse()
