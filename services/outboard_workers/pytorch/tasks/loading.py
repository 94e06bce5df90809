"""Opens a task model: a Hugging Face folder, a zip archive of one, or a bundle."""

import tempfile
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from outboard.errors import InvalidArgumentError, InvalidModelError
from outboard.pytorch.v1.pytorch_pb2 import LoadModelRequest
from outboard_workers.core.common import pretrained as folders
from outboard_workers.core.common.archives import make_room_for
from outboard_workers.core.runtime.operations import failing_as
from outboard_workers.pytorch.model import formats
from outboard_workers.pytorch.tasks import bundles
from outboard_workers.pytorch.tasks.task import Task

_CANNOT_LOAD = "the model's files cannot be loaded"


def is_bundled(path: Path) -> bool:
    return "task" in formats.manifest_of(path)


def load(path: Path, request: LoadModelRequest, make_room: Callable[[int], None]) -> Task | None:
    """None if the path holds another kind of model."""
    if manifest := formats.manifest_of(path):
        if "task" not in manifest:
            return None
        with (
            failing_as(InvalidModelError, _CANNOT_LOAD),
            zipfile.ZipFile(path) as archive,
            tempfile.TemporaryDirectory() as unpacked,
        ):
            make_room_for(path, archive, make_room)
            archive.extractall(unpacked)
            return _load_bundle(Path(unpacked), manifest["task"], request)
    with folders.opened(path, make_room) as folder, failing_as(InvalidModelError, _CANNOT_LOAD):
        if not folder:
            return None
        make_room(sum(each.stat().st_size for each in folder.glob("*.safetensors")))
        task = _load_pretrained(folder, request.task, request)
        task.source = folders.source_of(folder)
        return task


def _load_pretrained(folder: Path, name: str, request: LoadModelRequest) -> Task:
    from outboard_workers.pytorch.tasks import pretrained

    return pretrained.open_task(folder, name, request.labels, request.lora)


def _load_bundle(folder: Path, entry: Mapping[str, Any], request: LoadModelRequest) -> Task:
    bundles.check(entry)
    if bundles.TASKS[entry["name"]] == "pretrained":
        name = request.task or ("" if request.labels else entry["name"])
        return bundles.restored(_load_pretrained(folder / bundles.FILES, name, request), entry)
    task = bundles.read(folder, entry)
    has_others = request.labels and set(request.labels) != set(task.head.labels)
    if request.task not in ("", task.name) or request.lora or has_others:
        raise InvalidArgumentError(
            f"this is a {task.name} model, which takes no other task, labels or adapters"
        )
    return task
