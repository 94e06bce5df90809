"""What the front has runtime processes do for published models."""

import importlib
import json
import mmap
import sys
from pathlib import Path
from typing import Any

from google.protobuf import json_format

from outboard.errors import InvalidModelError, UnsupportedError
from outboard.v1.handle_pb2 import Handle
from outboard.v1.publish_pb2 import ModelSettings
from outboard_workers.core.common import allocator
from outboard_workers.core.common.link import Link
from outboard_workers.core.runtime.context import Context
from outboard_workers.core.runtime.handles import LeaseObject
from outboard_workers.core.runtime.operations import failing_as
from outboard_workers.serving import shared_memory
from outboard_workers.serving.runtime.executor import Executor
from outboard_workers.serving.runtime.warm_up import warm

#: An instance has one model for all its life.
_executor: Executor


def save(argument: bytes, context: Context, _: Link) -> bytes:
    """In a lease: write the model that a handle names into the front's folder."""
    handle, folder = json.loads(argument)
    held = context.handles.get(Handle(id=handle), LeaseObject)
    with failing_as(InvalidModelError, "the model cannot be saved for publishing"):
        _worker(context).save_model(held, Path(folder))
    return b""


def load(argument: bytes, context: Context, front: Link) -> bytes:
    """Returns the model's signature."""
    global _executor
    folder, values = json.loads(argument)
    settings = json_format.ParseDict(values, ModelSettings())
    with failing_as(InvalidModelError, "the model cannot be opened"):
        model = _worker(context).open_model(Path(folder), settings.device, settings.threads)
    signature = warm(model, settings)
    assert front.workspace
    _executor = Executor(model, memoryview(front.workspace))
    return signature.SerializeToString()


def infer(argument: bytes, _: Context, __: Link) -> bytes:
    return _executor.run(argument)


def rest(_: bytes, __: Context, front: Link) -> bytes:
    """Give back the memory that requests have used."""
    assert front.workspace
    if sys.platform == "linux":
        front.workspace.madvise(mmap.MADV_REMOVE)
    shared_memory.forget_mappings()
    allocator.trim()
    return b""


def _worker(context: Context) -> Any:
    if not context.spec.model_suffixes:
        raise UnsupportedError(f"the {context.spec.name} worker does not publish models")
    return importlib.import_module(f"outboard_workers.{context.spec.name}.published")
