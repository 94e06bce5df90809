"""Writes bundles. The one module of the client that imports a framework, and only when called."""

import io
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from outboard._client.files import FilePath
from outboard._client.outputs import replacing
from outboard.errors import InvalidArgumentError, InvalidModelError
from outboard.pytorch import bundle
from outboard.pytorch._formats import exported_format


def export(module: Any, example: Any, path: FilePath, dynamic_shapes: Any) -> None:
    if not isinstance(module, torch.nn.Module):
        raise InvalidArgumentError(f"expected a torch.nn.Module, not a {type(module).__name__}")
    both_modes = exported_format(path) == "bundle"
    by_name = isinstance(example, Mapping)
    values = list(
        example.values() if by_name else example if isinstance(example, tuple) else [example]
    )
    values = [torch.tensor(value) if isinstance(value, np.ndarray) else value for value in values]
    shapes = dynamic_shapes or None
    if dynamic_shapes is None:
        values, shapes = _with_dynamic_batch(values)
    args, kwargs = ((), dict(zip(example, values, strict=True))) if by_name else (tuple(values), {})

    def program(training: bool) -> memoryview:
        traced = _trace(module.train(training), args, kwargs, shapes)
        torch.export.save(traced, saved := io.BytesIO())  # It seeks, and aborts on a full disk.
        return saved.getbuffer()

    modes = {part: part.training for part in module.modules()}
    hook = module.register_forward_hook(lambda _module, _inputs, result: _plain(result))
    try:
        with replacing(path) as file:
            if both_modes:
                bundle.write(file, program)
            else:
                file.write(program(False))
    finally:
        hook.remove()
        for part, training in modes.items():
            part.training = training


def _with_dynamic_batch(values: list[Any]) -> tuple[list[Any], Any]:
    """The batch is the first dimension of the first tensor, and of the others that match it."""
    lengths = [len(value) if torch.is_tensor(value) and value.ndim else None for value in values]
    batch = next((length for length in lengths if length), -1)
    shapes = torch.export.ShapesCollection()
    batched = []
    for value, length in zip(values, lengths, strict=True):
        if length == batch:
            # Export fixes a size of 1. The copy also keeps a view's whole base out of the file.
            value = torch.cat([value.detach()] * (2 if batch == 1 else 1))
            shapes[value] = {0: torch.export.Dim.DYNAMIC}
        batched.append(value)
    return batched, shapes


def _trace(module: torch.nn.Module, args: Any, kwargs: Any, shapes: Any) -> Any:
    try:
        return torch.export.export(module, args, kwargs, dynamic_shapes=shapes)
    except Exception as error:
        cause = " ".join(str(error).split())[:600] or repr(error)
        mode = "train" if module.training else "eval"
        raise InvalidModelError(f"torch.export fails in {mode} mode: {cause}") from error


def _plain(result: Any) -> Any:
    """Hugging Face's output classes, and named tuples, would need their library to load."""
    if hasattr(result, "_asdict"):
        result = result._asdict()
    if isinstance(result, Mapping):
        return {key: _plain(value) for key, value in result.items()}
    return tuple(map(_plain, result)) if isinstance(result, tuple | list) else result
