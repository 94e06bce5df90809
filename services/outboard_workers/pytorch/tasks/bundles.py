"""A task model in a bundle: the manifest names the task, and ``model/`` has its own files."""

import importlib
import json
import tempfile
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from outboard.errors import InvalidModelError
from outboard.pytorch import bundle
from outboard_workers.pytorch.tasks.task import Task

#: The format of the manifest's "task", and of the files.
VERSION = 1
#: The module of this package that opens each.
TASKS = {
    "embedding": "pretrained",
    "text-classification": "pretrained",
    "image-classification": "pretrained",
    "rerank": "pretrained",
    "table-classification": "table",
    "table-regression": "table",
}
FILES = "model"


def write(task: Task, path: Path) -> None:
    entry = {
        "version": VERSION,
        "name": task.name,
        "source": task.source,
        "untrained": list(task.drawn) if task.is_untrained() else [],
    }
    manifest = {"format": bundle.FORMAT, "version": bundle.VERSION, "task": entry}
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(path, "w") as archive:
        task.save(Path(folder))
        archive.writestr(zipfile.ZipInfo(bundle.MANIFEST), json.dumps(manifest))
        for file in sorted(filter(Path.is_file, Path(folder).rglob("*"))):
            archive.write(file, f"{FILES}/{file.relative_to(folder)}")


def check(entry: Mapping[str, Any]) -> None:
    if entry["version"] != VERSION or entry["name"] not in TASKS:
        raise InvalidModelError(
            f"this worker does not read version {entry['version']} of the task "
            f"{entry['name']!r}; upgrade the worker"
        )


def read(folder: Path, entry: Mapping[str, Any]) -> Task:
    """From an unpacked bundle, and the "task" of its manifest."""
    check(entry)
    opener = importlib.import_module(f"{__package__}.{TASKS[entry['name']]}")
    return restored(opener.open_task(folder / FILES, entry["name"]), entry)


def restored(task: Task, entry: Mapping[str, Any]) -> Task:
    """With what only the manifest records."""
    state = task.module.state_dict()
    task.source = entry["source"]
    task.drawn |= {name: state[name].clone() for name in entry["untrained"] if name in state}
    return task
