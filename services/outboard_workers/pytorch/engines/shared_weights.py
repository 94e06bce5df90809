"""Keeps a stored export from repeating the weights that the model's own files hold.

In place of its data, such an initializer has the SHA-256 of that data in its ``doc_string``. The
module's names for it would not do, as they may change with transformers.
"""

import hashlib
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import onnx
import torch

from outboard_workers.pytorch.base.arrays import to_numpy

_PREFIX = "outboard-sha256:"


def remove(exported: Path, module: torch.nn.Module) -> None:
    model = onnx.load(exported)
    held = set(map(_digest, _contents(module, model.graph.initializer)))
    for initializer in model.graph.initializer:
        if (data := initializer.raw_data) and (digest := _digest(data)) in held:
            initializer.ClearField("raw_data")
            initializer.doc_string = digest
    onnx.save(model, exported)


@contextmanager
def restored(exported: Path, module: torch.nn.Module) -> Iterator[Path | None]:
    """A whole copy of the export, or None if the module no longer has the same weights."""
    model = onnx.load(exported)
    lacking = [each for each in model.graph.initializer if each.doc_string.startswith(_PREFIX)]
    for data in _contents(module, lacking):
        digest = _digest(data)
        for initializer in lacking:
            if initializer.doc_string == digest:
                initializer.raw_data = data
    if not all(each.HasField("raw_data") for each in lacking):
        yield None
        return
    with tempfile.NamedTemporaryFile(suffix=".onnx") as whole:
        onnx.save(model, whole.name)
        del model, lacking  # Before onnxruntime makes its own copy.
        yield Path(whole.name)


def _contents(module: torch.nn.Module, like: Sequence[onnx.TensorProto]) -> Iterator[bytes]:
    """The module's tensors of these shapes. An exporter stores a Linear's weight transposed."""
    shapes = {tuple(each.dims) for each in like}
    for tensor in module.state_dict().values():
        for form in (tensor, tensor.T) if tensor.ndim == 2 else (tensor,):
            if tuple(form.shape) in shapes:
                yield to_numpy(form.contiguous()).tobytes()


def _digest(data: bytes) -> str:
    return _PREFIX + hashlib.sha256(data).hexdigest()
