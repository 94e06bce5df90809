"""Opens a model file of any format, for a lease or for publishing."""

from collections.abc import Callable
from pathlib import Path

from outboard.errors import InvalidArgumentError, InvalidModelError
from outboard.pytorch.v1.pytorch_pb2 import LoadModelRequest, LoadModelResponse
from outboard.wire.onnx_files import holds_onnx
from outboard_workers.core.runtime.context import Context
from outboard_workers.core.runtime.verification import Verifier
from outboard_workers.pytorch.base.devices import GPUS, find_device
from outboard_workers.pytorch.model import formats
from outboard_workers.pytorch.model.model import Model
from outboard_workers.pytorch.tasks import loading
from outboard_workers.pytorch.tasks.model import TaskModel


def load(
    path: Path, request: LoadModelRequest, context: Context | None, folder: Path | None = None
) -> tuple[Model, LoadModelResponse]:
    """Without a lease there is no quota. ``folder`` may hold an ONNX file's external data."""
    make_room = context.handles.make_room if context else lambda _: None
    if task := loading.load(path, request, make_room):
        _refuse_onnx_options(request)
        if request.method:
            raise InvalidArgumentError("only TorchScript has methods, and this is a task model")
        model = TaskModel(task, find_device(request.options.device), request.options)
        return model, LoadModelResponse(new_parameters=task.drawn)
    if path.is_dir():
        raise InvalidModelError("the folder has no config.json, so transformers cannot load it")
    if request.task or request.labels or request.lora:
        raise InvalidArgumentError(
            "task, labels and lora are for a Hugging Face model's folder, and this is not one"
        )
    with formats.unwrapped(path, make_room) as file:
        return _load(file, request, context, folder, make_room)


def _refuse_onnx_options(request: LoadModelRequest) -> None:
    if request.onnx.ByteSize() or request.verify.samples or request.verify.HasField("tolerance"):
        raise InvalidArgumentError(
            "outputs, logits, classes and verification are for ONNX files, and this is not one"
        )


def _load(
    path: Path,
    request: LoadModelRequest,
    context: Context | None,
    folder: Path | None,
    make_room: Callable[[int], None],
) -> tuple[Model, LoadModelResponse]:
    device, options = find_device(request.options.device), request.options
    if not holds_onnx(path):
        graphs = formats.load(path, device, bool(options.autocast), request.method, make_room)
        _refuse_onnx_options(request)
        return Model(graphs, device, options), LoadModelResponse()

    from outboard_workers.pytorch.onnx import importer

    if request.method:
        raise InvalidArgumentError("only TorchScript has methods, and this is an ONNX file")
    graph, new, origin = importer.load(path, request.onnx, device, make_room, folder)
    model = Model({True: graph, False: graph}, device, options)
    with GPUS.full_precision():
        verification = graph.verify(Verifier(request.verify, graph.inputs, context), origin)
    return model, LoadModelResponse(
        verification=verification,
        new_parameters=[name for name in new if name in model.parameters],
    )
