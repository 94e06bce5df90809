"""A lease's model, as a job's starting point."""

import hashlib
from pathlib import Path

import torch

from outboard.errors import InvalidModelError
from outboard.v1.handle_pb2 import Handle
from outboard_workers.core.runtime.context import Context
from outboard_workers.core.runtime.operations import failing_as
from outboard_workers.pytorch.base.devices import gpu_name
from outboard_workers.pytorch.model.model import Model


def save_base_model(handle: Handle, path: Path, context: Context) -> tuple[str, str]:
    """Returns a digest of the weights, since no two saves give the same bytes, and its GPU."""
    model, digest = context.handles.get(handle, Model), hashlib.sha256()
    with failing_as(InvalidModelError, "the model cannot be saved for a job"):
        model.save(path, as_bundle=True)
        for name, tensor in model.module.state_dict().items():
            digest.update(repr((name, tensor.dtype, tensor.shape)).encode())
            digest.update(
                tensor.to_dense().cpu().contiguous().view(-1).view(torch.uint8).numpy().data
            )
    return f"sha256:{digest.hexdigest()}", gpu_name(model.device)
