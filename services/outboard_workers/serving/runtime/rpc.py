"""InternalCall: what the front has runtime processes do for published models."""

import importlib
import mmap
import sys
from pathlib import Path
from typing import Any

from outboard.errors import InvalidArgumentError, InvalidModelError, UnsupportedError
from outboard.v1.tensor_pb2 import DATA_TYPE_FLOAT32
from outboard_workers.core.common import allocator, pretrained
from outboard_workers.core.common import internal_pb2 as pb
from outboard_workers.core.runtime.context import Context
from outboard_workers.core.runtime.handles import LeaseObject
from outboard_workers.core.runtime.objects import StoredFile
from outboard_workers.core.runtime.operations import failing_as, operation, serialized_operation
from outboard_workers.serving.runtime.batching import why_not_batched
from outboard_workers.serving.runtime.executor import Executor
from outboard_workers.serving.runtime.renaming import Renamed, renamed
from outboard_workers.serving.runtime.sequences import Sequences
from outboard_workers.serving.runtime.warm_up import refined, warm

#: An instance has one model for all its life.
_executor: Executor


@operation
def save_model(request: pb.SaveModelRequest, context: Context) -> pb.SaveModelResponse:
    held = context.handles.get(request.model, LeaseObject)
    with failing_as(InvalidModelError, "the model cannot be saved for publishing"):
        gpu = _worker(context).save_model(held, Path(request.folder))
    return pb.SaveModelResponse(gpu=gpu)


@operation
def save_files(request: pb.SaveFilesRequest, context: Context) -> pb.Done:
    for path, file in request.files.items():
        if file.HasField("hub"):
            raise InvalidArgumentError("a name on the hub goes in 'pretrained', and not in 'files'")
        if file.HasField("handle"):
            with context.handles.get(file.handle, StoredFile).open() as uploaded:
                Path(path).hardlink_to(uploaded.name)
        else:
            Path(path).write_bytes(file.content)
    return pb.Done()


@operation
def save_pretrained(request: pb.SavePretrainedRequest, context: Context) -> pb.Done:
    archive, folder = context.file(request.archive), Path(request.folder)
    if not pretrained.unpack(archive, folder, context.handles.make_room):
        raise InvalidModelError("the file is not a zip archive of a folder with a config.json")
    return pb.Done()


@operation
def choose_engine(request: pb.ChooseEngineRequest, context: Context) -> pb.Done:
    if not (choose := getattr(_worker(context), "choose_engine", None)):
        raise InvalidArgumentError(
            f"the {context.spec.name} worker has no engines to choose from; leave out the setting"
        )
    with failing_as(InvalidModelError, "the model cannot be opened"):
        choose(
            Path(request.folder),
            request.settings,
            lambda specs: refined(renamed(specs, request.input_positions), request.settings),
        )
    return pb.Done()


@operation
def open_model(request: pb.OpenModelRequest, context: Context) -> pb.OpenModelResponse:
    global _executor
    settings, gpus = request.settings, context.runtime.gpus
    with failing_as(InvalidModelError, "the model cannot be opened"):
        model = _worker(context).open_model(Path(request.folder), settings)
    properties = dict(getattr(model, "properties", {}))
    if settings.device:
        properties["device"] = settings.device
    float_type = getattr(model, "float_type", DATA_TYPE_FLOAT32)
    if batch_size := getattr(model, "batch_size", 0):
        with failing_as(InvalidModelError, "the model failed on its own examples"):
            model.warm_up()
    elif settings.task or settings.max_batch_tokens:
        raise InvalidArgumentError(
            "task and max_batch_tokens are for models that take text, pictures or a table; leave "
            "out the setting"
        )
    if request.input_positions or request.output_positions:
        model = Renamed(model, request.input_positions, request.output_positions)
    signature = warm(model, settings, is_warm=bool(batch_size))
    opened = pb.OpenModelResponse(
        inputs=signature.inputs,
        outputs=signature.outputs,
        stateful=model.stateful,
        properties=properties,
        float_type=float_type,
        batch_size=batch_size,
    )
    if request.check_batching and settings.max_batch_size > 1 and not batch_size:
        with gpus.full_precision():
            opened.why_not_batched = why_not_batched(model, opened.inputs, settings)
    gpus.check()  # The trials above put up with some failures.
    assert context.workspace
    _executor = Executor(model, memoryview(context.workspace), Sequences(settings), gpus)
    return opened


@serialized_operation(pb.Batch)
def infer(batch: memoryview, _: Context) -> bytes:
    return _executor.run(bytes(batch))


@operation
def trim_memory(request: pb.TrimMemoryRequest, context: Context) -> pb.Done:
    assert context.workspace
    if sys.platform == "linux":
        context.workspace.madvise(mmap.MADV_REMOVE)
    _executor.sequences.expire()
    _executor.mappings.clear()
    allocator.trim()
    return pb.Done()


def _worker(context: Context) -> Any:
    if not context.spec.model_suffixes:
        raise UnsupportedError(f"the {context.spec.name} worker does not publish models")
    return importlib.import_module(f"outboard_workers.{context.spec.name}.published")
