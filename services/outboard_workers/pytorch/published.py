"""PyTorch and ONNX models, published. See ``core.runtime.servable``."""

import gc
import logging
import tempfile
from functools import partial
from pathlib import Path

import torch

from outboard.errors import (
    InvalidArgumentError,
    InvalidCheckpointError,
    InvalidModelError,
    OutboardError,
    UnsupportedError,
)
from outboard.pytorch.v1.pytorch_pb2 import LoadModelRequest, ModelOptions
from outboard.v1.publish_pb2 import ModelSettings
from outboard.v1.verification_pb2 import VerifyOptions
from outboard.wire.onnx_files import holds_onnx
from outboard_workers.core.common import allocator
from outboard_workers.core.common.pretrained import holds_model
from outboard_workers.core.runtime.handles import LeaseObject
from outboard_workers.core.runtime.operations import failing_as
from outboard_workers.core.runtime.servable import Refine, Servable, only_file
from outboard_workers.pytorch import SPEC, loader
from outboard_workers.pytorch.base import private_api
from outboard_workers.pytorch.base.devices import GPUS, find_device, gpu_name
from outboard_workers.pytorch.engines import AUTO, EAGER, ONNXRUNTIME
from outboard_workers.pytorch.engines.choice import Choice, check_settings, exported_file
from outboard_workers.pytorch.engines.eager import Eager
from outboard_workers.pytorch.engines.tasks import PublishedTask
from outboard_workers.pytorch.model import formats, weights
from outboard_workers.pytorch.model.model import Model
from outboard_workers.pytorch.tasks import loading
from outboard_workers.pytorch.tasks.model import TaskModel, refuse_untrained
from outboard_workers.pytorch.tasks.task import Task
from outboard_workers.pytorch.training import checkpoint

log = logging.getLogger(__name__)

#: Only safetensors can be read. The others are here to be refused, and not passed over.
_WEIGHTS = (".safetensors", ".ckpt", "pytorch_model.bin")
_TRAIN_ONLY = (
    "the model has train mode built in, so its answers would be random or depend on other "
    "requests; export it in eval mode, or write both modes with 'outboard export'"
)
_CUT_SHORT = "the trial of onnxruntime ended its process, or passed load_timeout_seconds"


def open_model(folder: Path, settings: ModelSettings) -> Servable:
    if _is_onnx(file := _model_file(folder, settings)):
        return _open_onnx(file, settings)
    choice = Choice.read(folder) if settings.engine in (AUTO, ONNXRUNTIME) else None
    exported = exported_file(folder) if choice and choice.engine == ONNXRUNTIME else None
    model: PublishedTask | Eager
    if _is_task(file):
        model = PublishedTask(task := _open_task(file, settings), settings)
        if exported:
            from outboard_workers.pytorch.engines import shared_weights

            with shared_weights.restored(exported, task.module) as whole:
                model = PublishedTask(task, settings, whole)
            if whole:
                task.module.to("meta")  # onnxruntime has the weights.
                allocator.trim()
            else:
                choice = Choice(EAGER, "the export no longer fits the weights as they now load")
    elif choice and exported:
        from outboard_workers.pytorch.engines.onnx_session import Export

        device = find_device(settings.device)
        export = Export(exported, _open_eager(file), choice, device, settings.threads)
        gc.collect()  # The module was loaded only for its signature.
        allocator.trim()
        return export
    else:
        model = _open_eager(file, settings.device, settings.threads)
    unchosen = "the settings name it" if settings.engine else "it is the default"
    model.properties["engine_reason"] = choice.reason if choice else unchosen
    return model


def choose_engine(folder: Path, settings: ModelSettings, refine: Refine) -> None:
    file = _model_file(folder, settings)
    if settings.engine == EAGER or _is_onnx(file) or Choice.read(folder):
        return
    Choice(EAGER, _CUT_SHORT).write(folder)
    from outboard_workers.pytorch.engines import task_trial, trial

    if _is_task(file):
        run_trial = partial(task_trial.run, _open_task(file, settings))
    else:
        eager = _open_eager(file, settings.device, settings.threads)
        run_trial = partial(trial.run, eager, refine(eager.inputs))
    exported = exported_file(folder)
    try:
        with failing_as(UnsupportedError, "its export failed"):
            choice = run_trial(settings, exported)
    except (OutboardError, MemoryError, OSError) as error:
        GPUS.check(error)
        cause = getattr(error, "message", None) or repr(error)
        choice = Choice(EAGER, f"onnxruntime cannot serve the model: {cause}")
        if settings.engine != AUTO:
            raise UnsupportedError(choice.reason) from None
    if choice.engine == EAGER:
        exported.unlink(missing_ok=True)
    choice.write(folder)
    log.info("a model chose the engine %s: %s", choice.engine, choice.reason)


def save_model(held: LeaseObject, folder: Path) -> str:
    if not isinstance(held, Model):
        raise InvalidArgumentError(f"only a model can be published, and this is {held.noun}")
    if not held.eval_graph:
        raise InvalidModelError(_TRAIN_ONLY)
    if isinstance(held, TaskModel):
        refuse_untrained(held.task)
    held.save(folder / f"model.{held.eval_graph.format}")
    return gpu_name(held.device)


def _model_file(folder: Path, settings: ModelSettings) -> Path:
    """A Hugging Face model's is the folder itself."""
    check_settings(settings)
    return folder if holds_model(folder) else only_file(folder, SPEC.model_suffixes)


def _is_task(file: Path) -> bool:
    return file.is_dir() or loading.is_bundled(file)


def _open_task(file: Path, settings: ModelSettings) -> Task:
    if settings.threads:
        torch.set_num_threads(settings.threads)
    request = LoadModelRequest(task=settings.task, options=ModelOptions(device=settings.device))
    model = loader.load(file, request, None)[0] if file.is_dir() else _load(file, request)
    assert isinstance(model, TaskModel)
    refuse_untrained(model.task)
    torch.set_grad_enabled(False)  # The process does nothing else.
    return model.task


def _is_onnx(file: Path) -> bool:
    return holds_onnx(file) or formats.wrapped_name(file) == "model.onnx"


def _open_eager(file: Path, device: str = "", threads: int = 0) -> Eager:
    if threads:
        torch.set_num_threads(threads)
    model = _load(file, LoadModelRequest(options=ModelOptions(device=device)))
    if not model.eval_graph:
        raise InvalidModelError(_TRAIN_ONLY)
    private_api.remember_guards(model.eval_graph.module)
    torch.set_grad_enabled(False)  # The process does nothing else.
    return Eager(model.eval_graph, model.device, model.float_type)


def _open_onnx(file: Path, settings: ModelSettings) -> Servable:
    from outboard_workers.pytorch.engines.onnx_session import open_file

    if settings.engine == EAGER:
        raise InvalidArgumentError("only onnxruntime serves ONNX files; leave out the engine")
    device = find_device(settings.device)
    if not _has_weights(file.parent):
        with formats.unwrapped(file) as onnx:
            return open_file(onnx, device, settings.threads)
    with tempfile.TemporaryDirectory() as folder:  # They are named as on a lease.
        model = _load(file, LoadModelRequest(verify=VerifyOptions(skip=True)))
        model.save(tuned := Path(folder, "model.onnx"))
        return open_file(tuned, device, settings.threads)


def _has_weights(folder: Path) -> bool:
    return any(path.name.lower().endswith(_WEIGHTS) for path in folder.iterdir())


def _load(file: Path, request: LoadModelRequest) -> Model:
    """Weights that lie beside a model are meant to replace its own."""
    model, _ = loader.load(file, request, None, file.parent)
    if _has_weights(file.parent):
        beside = only_file(file.parent, _WEIGHTS)
        targets = model.module.state_dict(keep_vars=True)
        try:
            weights.compare(targets, given := checkpoint.weights_in(*weights.read(beside)))
        except InvalidCheckpointError as error:
            raise InvalidModelError(f"{beside.name} cannot be used: {error.message}") from None
        weights.overwrite(targets, given)
    return model
